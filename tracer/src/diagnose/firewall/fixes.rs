//! How to let a dropped packet through. A rule that a program generates is never edited: the
//! program would put it back.

use std::net::IpAddr;

use super::owner;
use crate::diagnose::{Case, Diagnosis, quote};
use crate::netfilter::{Outcome, Owner, Verdict};
use crate::record::{Backend, Hook, TunnelKind};

/// The traffic to accept: this client's to this service, as the rule saw it.
struct Traffic {
    src: IpAddr,
    dst: IpAddr,
    protocol: String,
    /// `dport`, or `sport` for a reply, and its number.
    port: Option<(&'static str, u16)>,
}

impl Traffic {
    fn of(case: &Case) -> Option<Self> {
        let event = case.event;
        if let Some(tunnel) = &event.tunnel {
            let protocol = match tunnel.kind {
                TunnelKind::Gre => "gre",
                TunnelKind::Ipip if event.dst?.is_ipv6() => "41",
                TunnelKind::Ipip => "4",
                _ => "udp",
            };
            return Some(Self {
                src: tunnel.src,
                dst: tunnel.dst,
                protocol: protocol.into(),
                port: tunnel.dport.map(|port| ("dport", port)),
            });
        }
        let is_reply = event.is_dropped_reply();
        let port = if is_reply {
            event.sport.map(|port| ("sport", port))
        } else {
            event.dport.map(|port| ("dport", port))
        };
        Some(Self {
            src: event.src?,
            dst: event.dst?,
            protocol: event.proto.as_ref()?.to_string(),
            port,
        })
    }

    fn iptables(&self) -> String {
        let port = self
            .port
            .map(|(end, port)| format!(" --{end} {port}"))
            .unwrap_or_default();
        format!("-s {} -d {} -p {}{port}", self.src, self.dst, self.protocol)
    }

    fn nft(&self) -> String {
        let (ip, protocol) = (
            if self.dst.is_ipv6() { "ip6" } else { "ip" },
            &self.protocol,
        );
        let rest = self.port.map_or_else(
            || format!("meta l4proto {protocol}"),
            |(end, port)| format!("{protocol} {end} {port}"),
        );
        format!("{ip} saddr {} {ip} daddr {} {rest}", self.src, self.dst)
    }
}

pub fn add(diagnosis: Diagnosis, case: &Case, verdict: &Verdict) -> Diagnosis {
    let at = &verdict.netfilter.at;
    let Some(traffic) = Traffic::of(case) else {
        return diagnosis;
    };
    let now = |diagnosis: Diagnosis, commands: Option<Vec<String>>| match commands {
        Some(commands) => diagnosis.now(
            commands
                .iter()
                .map(|command| case.here.shell(command))
                .collect::<Vec<_>>()
                .join(" && "),
        ),
        None => diagnosis,
    };
    let rule = at.rule.as_deref().unwrap_or_default();
    match owner(at) {
        None if verdict.outcome == Outcome::Queue => diagnosis.lasting("see that the program behind the queue is running, and why it refuses this."),
        None => now(diagnosis, accept(case, verdict, &traffic, None))
            .lasting("put that, as wide as you need it, where this firewall is loaded from; or remove the rule if it is a mistake."),
        Some(Owner::Docker) if at.backend != Some(Backend::Nftables) && at.hook == Some(Hook::Forward) => {
            now(diagnosis, accept(case, verdict, &traffic, Some("DOCKER-USER")))
                .lasting("add that to DOCKER-USER at boot: Docker leaves that chain alone. From Docker 28, \"ip-forward-no-drop\" in daemon.json keeps the policy open.")
        }
        Some(Owner::Ufw) if verdict.path.iter().any(|chain| chain.contains("-before-")) && !verdict.path.iter().any(|chain| chain.contains("-user-")) => {
            diagnosis.lasting("this comes before ufw's user rules; change it in /etc/ufw/before.rules (before6.rules for IPv6), then run `ufw reload`.")
        }
        Some(Owner::Ufw) => now(diagnosis, ufw(&traffic, at.hook)).lasting("ufw keeps that; `ufw status numbered` lists its rules."),
        Some(Owner::Firewalld) if rule.starts_with("fib ") || rule.contains(" fib ") => {
            diagnosis.lasting("make the route back to the source use the same interface, or relax IPv6_rpfilter in /etc/firewalld/firewalld.conf.")
        }
        Some(Owner::Firewalld) => match firewalld(&traffic, verdict) {
            Some(command) => now(diagnosis, Some(vec![command])).lasting("run `firewall-cmd --runtime-to-permanent`."),
            None => diagnosis.lasting("allow it with firewall-cmd: between zones that takes a policy (--new-policy), within one --add-forward."),
        },
        Some(owner) => diagnosis.lasting(format!("{owner} generates this rule and would put it back; {}.", advice(owner, rule))),
    }
}

fn advice(owner: Owner, rule: &str) -> &'static str {
    match owner {
        _ if rule.contains("INVALID") || rule.contains("state invalid") => {
            "conntrack found the packet invalid, so look for an asymmetric route, or set net.netfilter.nf_conntrack_tcp_be_liberal=1"
        }
        Owner::KubeProxy => "check the Service's ports and its loadBalancerSourceRanges",
        Owner::Kubelet => "it guards 127.0.0.0/8, so use an address of the node",
        Owner::Calico => {
            "check this workload's endpoint and address (calicoctl get workloadendpoint), and the FelixConfiguration"
        }
        Owner::Tailscale => {
            "it admits 100.64.0.0/10 only from the tailnet, so renumber, or use `tailscale set --netfilter-mode=nodivert`"
        }
        Owner::WgQuick => {
            "the tunnel's address is reachable only through the tunnel, so use another address, or set Table = off and route by hand"
        }
        Owner::Fail2ban => "unban the address with `fail2ban-client unban`, and add it to ignoreip",
        Owner::Libvirt => "change the virtual network's forward mode with `virsh net-edit`",
        Owner::Docker | Owner::Podman => "publish the port, or put both containers on one network",
        _ => "change its configuration",
    }
}

/// Commands that accept the traffic just before the rule, or last in the chain for a policy.
fn accept(
    case: &Case,
    verdict: &Verdict,
    traffic: &Traffic,
    instead: Option<&str>,
) -> Option<Vec<String>> {
    let at = &verdict.netfilter.at;
    let (table, chain) = (at.table.as_deref()?, instead.or(at.chain.as_deref())?);
    let native = at.backend? == Backend::Nftables;
    let by_policy = verdict.outcome == Outcome::Policy;
    let routes = at.hook == Some(Hook::Forward) && verdict.family != Some("bridge");
    // A gateway is there to forward all that its VPN's clients send.
    let is_vpn = |name| {
        case.here
            .link_named(Some(name))
            .is_some_and(|link| link.vpn().is_some())
    };
    let vpn = case
        .event
        .interface
        .as_deref()
        .filter(|name| by_policy && routes && is_vpn(name) && is_plain(name));
    let (traffic_src, established) = (
        traffic.src,
        if native {
            "ct state established,related"
        } else {
            "-m conntrack --ctstate RELATED,ESTABLISHED"
        },
    );
    let mut matches = match (vpn, native) {
        (Some(name), true) => vec![
            format!("iifname {name}"),
            format!("oifname {name} {established}"),
        ],
        (Some(name), false) => vec![format!("-i {name}"), format!("-o {name} {established}")],
        (None, true) => vec![
            traffic.nft(),
            format!(
                "{} daddr {traffic_src} {established}",
                if traffic_src.is_ipv6() { "ip6" } else { "ip" }
            ),
        ],
        (None, false) => vec![
            traffic.iptables(),
            format!("-d {traffic_src} {established}"),
        ],
    };
    // Only in the forward hook do the replies meet the same rules.
    matches.truncate(
        if routes && traffic.port.is_none_or(|(end, _)| end == "dport") {
            2
        } else {
            1
        },
    );

    let command = if native {
        // nft joins its arguments and parses them again, so no quoting would keep a name a name.
        let place = format!(
            "{} {table} {chain}",
            verdict
                .family
                .filter(|_| is_plain(table) && is_plain(chain))?
        );
        at.handle.map_or_else(
            || format!("nft add rule {place}"),
            |handle| format!("nft insert rule {place} position {handle}"),
        )
    } else {
        let program = at.backend?.as_str().replace(
            "iptables",
            if traffic.dst.is_ipv6() {
                "ip6tables"
            } else {
                "iptables"
            },
        );
        let table = if table == "filter" {
            String::new()
        } else {
            format!(" -t {}", quote(table))
        };
        match verdict.position.filter(|_| instead.is_none()) {
            Some(position) => format!("{program}{table} -I {} {position}", quote(chain)),
            None => format!(
                "{program}{table} {} {}",
                if instead.is_some() { "-I" } else { "-A" },
                quote(chain)
            ),
        }
    };
    Some(
        matches
            .iter()
            .map(|matches| {
                format!(
                    "{command} {matches} {}",
                    if native { "accept" } else { "-j ACCEPT" }
                )
            })
            .collect(),
    )
}

/// Whether a name means only itself, to a shell, to nft and to iptables.
fn is_plain(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

fn ufw(traffic: &Traffic, hook: Option<Hook>) -> Option<Vec<String>> {
    let verb = match hook? {
        Hook::Input => "prepend allow in",
        Hook::Output => "prepend allow out",
        _ => "route prepend allow",
    };
    let port = |wanted| {
        traffic
            .port
            .filter(|(end, _)| *end == wanted)
            .map(|(_, port)| format!(" port {port}"))
            .unwrap_or_default()
    };
    let protocol = traffic
        .port
        .map(|_| format!(" proto {}", traffic.protocol))
        .unwrap_or_default();
    Some(vec![format!(
        "ufw {verb}{protocol} from {}{} to {}{}",
        traffic.src,
        port("sport"),
        traffic.dst,
        port("dport")
    )])
}

/// Opens the port to this source in the zone whose chain refused it.
fn firewalld(traffic: &Traffic, verdict: &Verdict) -> Option<String> {
    let zone = verdict.path.iter().find_map(|chain| {
        chain
            .strip_prefix("filter_IN_")
            .filter(|zone| !zone.starts_with("policy_"))
    })?;
    let (end, port) = traffic.port?;
    let rule = format!(
        "rule priority=-100 family={} source address={} {} port={port} protocol={} accept",
        if traffic.src.is_ipv6() {
            "ipv6"
        } else {
            "ipv4"
        },
        traffic.src,
        if end == "dport" {
            "port"
        } else {
            "source-port"
        },
        traffic.protocol
    );
    Some(format!(
        "firewall-cmd --zone={} --add-rich-rule={}",
        quote(zone),
        quote(&rule)
    ))
}
