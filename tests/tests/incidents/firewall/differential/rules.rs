//! Random rulesets. Every rule and policy that drops has a counter and a name of its own.

use fastrand::Rng;

use super::super::Backend;

const HOOKS: [&str; 5] = ["prerouting", "input", "forward", "output", "postrouting"];
/// Packets to this port meet a rule of their own before any other.
pub const SENTINEL_PORT: u16 = 9;
pub const PORTS: [u16; 3] = [53, 80, 5353];

/// Network 1 is the client's, 2 the server's, and 9 exists only as a DNAT address.
pub fn address(ipv6: bool, net: u8, last: u8) -> String {
    if ipv6 {
        format!("fd00:{net}::{last}")
    } else {
        format!("10.{net}.0.{last}")
    }
}

pub struct Generator<'a> {
    pub rng: &'a mut Rng,
    pub ipv6: bool,
    /// Whether rules may depend on chance.
    pub chancy: bool,
    pub names: u32,
}

/// Where a chain is, which limits what it may hold.
#[derive(Clone, Copy)]
struct Site {
    backend: Backend,
    hook: &'static str,
    table: &'static str,
}

/// Chains, each after those that it jumps to, with their rules.
type Chains = Vec<(String, Vec<String>)>;

impl Generator<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    fn ip(&self) -> &'static str {
        if self.ipv6 { "ip6" } else { "ip" }
    }

    pub fn iptables(&mut self, backend: Backend) -> String {
        let tables: [(_, &[&str]); 4] = [
            ("raw", &["prerouting", "output"]),
            ("mangle", &HOOKS),
            ("nat", &["prerouting", "output", "postrouting"]),
            ("filter", &HOOKS[1..4]),
        ];
        let icmp = if self.ipv6 { "ipv6-icmp" } else { "icmp" };
        let (mut file, mut chains) = (String::new(), Chains::new());
        for (table, hooks) in tables {
            file += &format!("*{table}\n");
            let mut base_rules = Vec::new();
            for &hook in hooks {
                let chain = hook.to_uppercase();
                let drops = table == "filter" && self.rng.u8(..5) == 0;
                file += &format!(":{chain} {} [0:0]\n", if drops { "DROP" } else { "ACCEPT" });
                base_rules.push(format!("-A {chain} -p {icmp} -j ACCEPT"));
                if table == "filter" || self.rng.bool() {
                    let rules = self.rules(
                        Site {
                            backend,
                            hook,
                            table,
                        },
                        0,
                        &mut chains,
                    );
                    base_rules.extend(rules.iter().map(|rule| format!("-A {chain} {rule}")));
                }
            }
            for (chain, rules) in chains.drain(..) {
                file += &format!(":{chain} -\n");
                file.extend(rules.iter().map(|rule| format!("-A {chain} {rule}\n")));
            }
            file += &(base_rules.join("\n") + "\nCOMMIT\n");
        }
        file
    }

    pub fn nftables(&mut self) -> String {
        let mut chains = Chains::new();
        for hook in HOOKS {
            // Not those of iptables: the order of equal priorities cannot be read.
            let mut priorities = [-350, -250, -170, -120, -50, 20, 120];
            self.rng.shuffle(&mut priorities);
            let kinds = ["filter", "filter", "nat"].into_iter().zip(priorities);
            for (kind, priority) in
                kinds.filter(|(kind, _)| *kind != "nat" || !["input", "forward"].contains(&hook))
            {
                if self.rng.u8(..3) == 0 {
                    continue;
                }
                let drops = kind == "filter" && self.rng.u8(..12) == 0;
                let (name, policy) = (self.name("base"), if drops { "drop" } else { "accept" });
                let priority = if kind == "nat" { -90 } else { priority };
                let mut rules = vec![
                    format!("type {kind} hook {hook} priority {priority}; policy {policy}"),
                    "meta l4proto { icmp, ipv6-icmp } accept".into(),
                ];
                rules.extend(self.rules(
                    Site {
                        backend: Backend::Nftables,
                        hook,
                        table: kind,
                    },
                    0,
                    &mut chains,
                ));
                if drops {
                    rules.push(format!("counter comment \"policy-of-{name}\""));
                }
                chains.push((name, rules));
            }
        }
        let chains: String = chains
            .iter()
            .map(|(name, rules)| format!("chain {name} {{\n{}\n}}\n", rules.join("\n")))
            .collect();
        let family = if self.rng.bool() { "inet" } else { self.ip() };
        let (kind, members) = (
            if self.ipv6 { "ipv6_addr" } else { "ipv4_addr" },
            [(1, 2), (2, 3)].map(|(net, last)| address(self.ipv6, net, last)),
        );
        format!(
            "table {family} dice {{\nset hosts {{ type {kind}; elements = {{ {} }}; }}\n{chains}}}\n",
            members.join(", ")
        )
    }

    fn rules(&mut self, site: Site, depth: u8, chains: &mut Chains) -> Vec<String> {
        (0..self.rng.u8(1..5))
            .map(|_| self.rule(site, depth, chains))
            .collect()
    }

    fn rule(&mut self, site: Site, depth: u8, chains: &mut Chains) -> String {
        let native = site.backend == Backend::Nftables;
        let protocol = self.pick(&["udp", "udp", "tcp"]);
        let mut kinds: Vec<_> = (0..Self::MATCHES).collect();
        self.rng.shuffle(&mut kinds);
        let count = self.rng.usize(1..4);
        let tests: Vec<_> = kinds
            .iter()
            .filter_map(|&kind| self.test(kind, site, protocol))
            .take(count)
            .collect();
        let (nft, iptables) = self.action(site, protocol, depth, chains);
        let (name, protocol_test) = (
            self.name("rule"),
            tests.iter().any(|(_, text)| text.contains("port")) || iptables.contains("DNAT"),
        );
        if native {
            let tests: Vec<_> = tests.into_iter().map(|(nft, _)| nft).collect();
            format!("{} {nft} comment \"{name}\"", tests.join(" "))
        } else {
            let tests: Vec<_> = tests.into_iter().map(|(_, iptables)| iptables).collect();
            let protocol = if protocol_test {
                format!("-p {protocol} ")
            } else {
                String::new()
            };
            format!(
                "{protocol}{} -m comment --comment {name} {iptables}",
                tests.join(" ")
            )
        }
    }

    const MATCHES: u8 = 20;

    /// A test in both syntaxes, if it is allowed there.
    fn test(&mut self, kind: u8, site: Site, protocol: &str) -> Option<(String, String)> {
        let (ne, not) = if self.rng.u8(..5) == 0 {
            ("!= ", "! ")
        } else {
            ("", "")
        };
        let (ip, port, bit) = (self.ip(), self.pick(&PORTS), self.pick(&[1, 2, 4, 3]));
        let (net, last) = (self.pick(&[1, 2, 2, 9]), self.pick(&[1, 2, 3]));
        let host = address(self.ipv6, net, last);
        let network = match self.rng.u8(..3) {
            0 => host.clone(),
            1 => format!(
                "{}/{}",
                address(self.ipv6, net, 2),
                if self.ipv6 { 127 } else { 31 }
            ),
            _ => format!(
                "{}/{}",
                address(self.ipv6, net, 0),
                if self.ipv6 { 64 } else { 24 }
            ),
        };
        let (interface, (end, side)) = (
            self.pick(&["lan0", "wan0"]),
            self.pick(&[("saddr", "src"), ("daddr", "dst")]),
        );
        let equals = if ne.is_empty() { "== " } else { ne };
        let value = bit & self.rng.u8(..);
        Some(match kind {
            0 => (
                format!("{ip} saddr {ne}{network}"),
                format!("{not}-s {network}"),
            ),
            1 => (
                format!("{ip} daddr {ne}{network}"),
                format!("{not}-d {network}"),
            ),
            2 => (
                format!("{protocol} dport {ne}{port}"),
                format!("-m {protocol} {not}--dport {port}"),
            ),
            3 => (
                format!("{protocol} sport {ne}{{ 50-60, 5353 }}"),
                format!("-m multiport {not}--sports 50:60,5353"),
            ),
            4 if HOOKS[..3].contains(&site.hook) => (
                format!("iifname {ne}\"{interface}\""),
                format!("{not}-i {interface}"),
            ),
            5 if HOOKS[2..].contains(&site.hook) => (
                format!("oifname {ne}\"{interface}\""),
                format!("{not}-o {interface}"),
            ),
            // iptables cannot parse a `connmark` between two `mark` matches.
            7 if site.backend != Backend::Nftables => return None,
            6 | 7 => (
                format!("meta mark & {bit} {equals}{value}"),
                format!("-m mark {not}--mark {value}/{bit}"),
            ),
            8 => (
                format!("ct mark & {bit} {equals}{value}"),
                format!("-m connmark {not}--mark {value}/{bit}"),
            ),
            9 => {
                let state = self.pick(&["new", "established,related", "invalid", "untracked"]);
                (
                    format!("ct state {state}"),
                    format!("-m conntrack {not}--ctstate {}", state.to_uppercase()),
                )
            }
            10 => {
                let nat = self.pick(&["snat", "dnat"]);
                (
                    format!("ct status {nat}"),
                    format!("-m conntrack {not}--ctstate {}", nat.to_uppercase()),
                )
            }
            11 => (
                format!("ct original {ip} daddr {ne}{host}"),
                format!("-m conntrack {not}--ctorigdst {host}"),
            ),
            12 => {
                let set = if self.ipv6 { "hosts6" } else { "hosts4" };
                (
                    format!("{ip} {end} {ne}@hosts"),
                    format!("-m set {not}--match-set {set} {side}"),
                )
            }
            13 => (
                format!("fib {end} type {ne}local"),
                format!("-m addrtype {not}--{side}-type LOCAL"),
            ),
            14 if HOOKS[3..].contains(&site.hook) => (
                format!("meta skuid {ne}1000"),
                format!("-m owner {not}--uid-owner 1000"),
            ),
            15 => (
                format!("{ip} daddr . {protocol} dport {ne}{{ {network} . {port} }}"),
                format!("-m length {not}--length 50:70"),
            ),
            16.. if self.chancy => (
                "numgen random mod 2 0".into(),
                "-m statistic --mode random --probability 0.5".into(),
            ),
            _ => return None,
        })
    }

    /// An action in both syntaxes.
    fn action(
        &mut self,
        site: Site,
        protocol: &str,
        depth: u8,
        chains: &mut Chains,
    ) -> (String, String) {
        let both = |nft: &str, iptables: &str| (nft.to_owned(), iptables.to_owned());
        let (ip, bit, native) = (
            self.ip(),
            self.pick(&[1, 2, 4]),
            site.backend == Backend::Nftables,
        );
        // These would take a packet past the counter that stands for a native policy.
        let may_return = depth > 0 || !native;
        match self.rng.u8(..20) {
            0..4 if depth < 2 => {
                let (name, rules) = (self.name("chain"), self.rules(site, depth + 1, chains));
                chains.push((name.clone(), rules));
                match self.rng.u8(..4) {
                    0 if may_return => (format!("goto {name}"), format!("-g {name}")),
                    1 => (
                        format!("{protocol} dport vmap {{ 53 : jump {name}, 80 : accept }}"),
                        format!("-j {name}"),
                    ),
                    _ => (format!("jump {name}"), format!("-j {name}")),
                }
            }
            4 if may_return => both("return", "-j RETURN"),
            5 => both("accept", "-j ACCEPT"),
            6 | 7 => (
                format!("meta mark set meta mark | {bit}"),
                format!("-j MARK --or-mark {bit}"),
            ),
            8 => (
                format!("meta mark set meta mark ^ {bit}"),
                format!("-j MARK --xor-mark {bit}"),
            ),
            9 => (
                format!("meta mark set {bit}"),
                format!("-j MARK --set-mark {bit}"),
            ),
            10 => both("ct mark set meta mark", "-j CONNMARK --save-mark --mask 3"),
            11 => both(
                "meta mark set ct mark",
                "-j CONNMARK --restore-mark --mask 6",
            ),
            12 if site.table == "raw" => both("", "-j NOTRACK"),
            _ if site.table == "nat" && site.hook == "postrouting" => {
                both("masquerade", "-j MASQUERADE")
            }
            _ if site.table == "nat" => {
                let (last, port) = (self.pick(&[2, 3]), self.pick(&PORTS));
                let to = address(self.ipv6, 2, last);
                let to = if self.ipv6 {
                    format!("[{to}]:{port}")
                } else {
                    format!("{to}:{port}")
                };
                (
                    format!("meta l4proto {protocol} dnat {ip} to {to}"),
                    format!("-j DNAT --to-destination {to}"),
                )
            }
            13 | 14 if site.table == "filter" && HOOKS[1..4].contains(&site.hook) => {
                both("counter reject", "-j REJECT")
            }
            15..18 if site.hook == "prerouting" => both("accept", "-j ACCEPT"),
            _ => both("counter drop", "-j DROP"),
        }
    }
}
