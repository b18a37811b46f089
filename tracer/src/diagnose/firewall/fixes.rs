//! How to let a dropped packet through. A rule that a program generates is never edited: the
//! program would put it back.

use std::net::IpAddr;

use super::owner;
use crate::diagnose::{Command, Diagnosis, command};
use crate::journey::Journey;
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
    fn of(journey: &Journey) -> Option<Self> {
        let event = &journey.event;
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

    fn iptables(&self) -> Command {
        let port = self.port.map(|(end, port)| command!("--{} {}", end, port));
        command!("-s {} -d {} -p {}", self.src, self.dst, self.protocol).with(port)
    }

    fn nft(&self) -> Command {
        let ip = if self.dst.is_ipv6() { "ip6" } else { "ip" };
        let rest = match self.port {
            Some((end, port)) => command!("{} {} {}", self.protocol, end, port),
            None => command!("meta l4proto {}", self.protocol),
        };
        command!("{} saddr {} {} daddr {}", ip, self.src, ip, self.dst).with([rest])
    }
}

pub fn add(diagnosis: Diagnosis, journey: &Journey, verdict: &Verdict) -> Diagnosis {
    let at = &verdict.netfilter.at;
    let Some(traffic) = Traffic::of(journey) else {
        return diagnosis;
    };
    let now = |diagnosis: Diagnosis, commands: Option<Vec<Command>>| {
        let inside = commands
            .into_iter()
            .flatten()
            .map(|command| command.inside(journey.here()));
        diagnosis.now(inside.reduce(Command::and))
    };
    let rule = at.rule.as_deref().unwrap_or_default();
    match owner(at) {
        None if verdict.outcome == Outcome::Queue => diagnosis.lasting("see that the program behind the queue is running, and why it refuses this."),
        None => now(diagnosis, accept(journey, verdict, &traffic, None))
            .lasting("put that, as wide as you need it, where this firewall is loaded from; or remove the rule if it is a mistake."),
        Some(Owner::Docker) if at.backend != Some(Backend::Nftables) && at.hook == Some(Hook::Forward) => {
            now(diagnosis, accept(journey, verdict, &traffic, Some("DOCKER-USER")))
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
    journey: &Journey,
    verdict: &Verdict,
    traffic: &Traffic,
    instead: Option<&str>,
) -> Option<Vec<Command>> {
    let at = &verdict.netfilter.at;
    let (table, chain) = (at.table.as_deref()?, instead.or(at.chain.as_deref())?);
    let native = at.backend? == Backend::Nftables;
    let by_policy = verdict.outcome == Outcome::Policy;
    let routes = at.hook == Some(Hook::Forward) && verdict.family != Some("bridge");
    // A gateway is there to forward all that its VPN's clients send.
    let is_vpn = |name| {
        journey
            .here()
            .link_named(name)
            .is_some_and(|link| link.vpn().is_some())
    };
    let vpn = journey
        .event
        .interface
        .as_deref()
        .filter(|name| by_policy && routes && is_vpn(name) && is_plain(name));
    let established = match native {
        true => command!("ct state established,related"),
        false => command!("-m conntrack --ctstate RELATED,ESTABLISHED"),
    };
    let ip = if traffic.src.is_ipv6() { "ip6" } else { "ip" };
    let (there, back) = match (vpn, native) {
        (Some(name), true) => (command!("iifname {}", name), command!("oifname {}", name)),
        (Some(name), false) => (command!("-i {}", name), command!("-o {}", name)),
        (None, true) => (traffic.nft(), command!("{} daddr {}", ip, traffic.src)),
        (None, false) => (traffic.iptables(), command!("-d {}", traffic.src)),
    };
    let mut matches = vec![there, back.with([established])];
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
        let family = verdict
            .family
            .filter(|_| is_plain(table) && is_plain(chain))?;
        match at.handle {
            Some(handle) => command!(
                "nft insert rule {} {} {} position {}",
                family,
                table,
                chain,
                handle
            ),
            None => command!("nft add rule {} {} {}", family, table, chain),
        }
    } else {
        let program = at.backend?.as_str().replace(
            "iptables",
            if traffic.dst.is_ipv6() {
                "ip6tables"
            } else {
                "iptables"
            },
        );
        let table = (table != "filter").then(|| command!("-t {}", table));
        let place = match verdict.position.filter(|_| instead.is_none()) {
            Some(position) => command!("-I {} {}", chain, position),
            None if instead.is_some() => command!("-I {}", chain),
            None => command!("-A {}", chain),
        };
        command!("{}", program).with(table).with([place])
    };
    let accept = if native {
        command!("accept")
    } else {
        command!("-j ACCEPT")
    };
    Some(
        matches
            .into_iter()
            .map(|matches| command.clone().with([matches, accept.clone()]))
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

fn ufw(traffic: &Traffic, hook: Option<Hook>) -> Option<Vec<Command>> {
    let verb = match hook? {
        Hook::Input => command!("ufw prepend allow in"),
        Hook::Output => command!("ufw prepend allow out"),
        _ => command!("ufw route prepend allow"),
    };
    let port = |wanted| {
        traffic
            .port
            .filter(|(end, _)| *end == wanted)
            .map(|(_, port)| command!("port {}", port))
    };
    let protocol = traffic.port.map(|_| command!("proto {}", traffic.protocol));
    let from = command!("from {}", traffic.src).with(port("sport"));
    let to = command!("to {}", traffic.dst).with(port("dport"));
    Some(vec![verb.with(protocol).with([from, to])])
}

/// Opens the port to this source in the zone whose chain refused it.
fn firewalld(traffic: &Traffic, verdict: &Verdict) -> Option<Command> {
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
    Some(command!(
        "firewall-cmd --zone={} --add-rich-rule={}",
        zone,
        rule
    ))
}
