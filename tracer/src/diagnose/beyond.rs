//! Lookups that left the node and got nothing back.

use super::facts::quote;
use super::{Case, Diagnosis, Facts, IcmpError, Known};
use crate::lookups::Tally;
use crate::record::{Fate, Tunnel};

pub const MISSING_MASQUERADE: Known = Known {
    id: "missing-masquerade",
    meaning: "A VPN gateway passed a client's packet on with its tunnel address, to which the far side has no route.",
    confirm: "iptables -t nat -vL POSTROUTING: the MASQUERADE rule's counter stays still, or it names another interface.",
    remedy: "Masquerade the VPN's network on the interface that it really leaves by, or route that network to the gateway.",
    recognise: |case| {
        missing_masquerade(case, case.here).or_else(|| missing_masquerade(case, case.home))
    },
};

fn missing_masquerade(case: &Case, gateway: &dyn Facts) -> Option<Diagnosis> {
    let (source, destination) = (case.event.source()?, case.event.destination()?);
    if case.fate() != Some(&Fate::LeftNode) || case.signs.icmp.is_some() || case.signs.reply_seen {
        return None;
    }
    let (vpn, _) = gateway
        .way_to(source.ip, 0)
        .filter(|(link, _)| link.vpn().is_some())?;
    let (exit, _) = gateway
        .way_to(destination.ip, 0)
        .filter(|(link, _)| link.vpn().is_none())?;
    let rules = gateway.source_nat(case.as_new_flow(gateway, source, destination)?)?;
    let misnamed = rules.iter().find(|nat| {
        nat.fits
            && nat
                .out_interface
                .as_ref()
                .is_some_and(|named| *named != exit.name)
    });
    let what = format!(
        "The {} from the VPN client {} on {} left {} by {} with its tunnel address, and nothing came back",
        case.thing(),
        source.ip,
        vpn.name,
        gateway.label(),
        exit.name
    );
    let iptables = if source.ip.is_ipv4() {
        "iptables"
    } else {
        "ip6tables"
    };
    let add = gateway.shell(format!(
        "{iptables} -t nat -A POSTROUTING -s {} -o {} -j MASQUERADE",
        source.ip,
        quote(&exit.name)
    ));
    let diagnosis = match misnamed {
        Some(nat) => {
            let (named, rule) = (nat.out_interface.as_deref()?, nat.rule.rule.as_deref());
            Diagnosis::confirmed(format!("{what}: the masquerade rule names {named} instead."))
                .now(add)
                .lasting(format!("change {named} to {} where that rule is made, such as the VPN's start-up script or PostUp line.", exit.name))
                .evidence_if("nat_rule", rule)
        }
        // Routing a VPN's network without NAT is a fair design too.
        None => Diagnosis::likely(format!("{what}. No rule masquerades it, so the far side probably has no route back."))
            .now(add)
            .lasting("masquerade the VPN's whole network in its start-up script, or route that network to this gateway.")
            .evidence("nat_rule", "none"),
    };
    Some(diagnosis)
}

pub const LOST: Known = Known {
    id: "lost-beyond-node",
    meaning: "The query or SYN left this node and nothing came back. Nothing on this node dropped it.",
    confirm: "Trace the destination's node at the same time, and give both captures to dnsdrop report.",
    remedy: "If nothing is ever answered, open the port in the firewalls and security groups between; for an overlay, its outer port.",
    recognise: lost,
};

fn lost(case: &Case) -> Option<Diagnosis> {
    if case.signs.reply_seen && case.fate().is_some() {
        let explanation = format!(
            "{} answered, but the reply left the traced namespaces and never reached {}.",
            case.destination(),
            case.sender()
        );
        return Some(
            Diagnosis::confirmed(explanation)
                .lasting("check the return route, and the firewalls on the way back."),
        );
    }
    if case.fate() != Some(&Fate::LeftNode) {
        return None;
    }
    let left = format!(
        "The {} to {} left {} by {}",
        case.thing(),
        case.destination(),
        case.here.label(),
        case.exit()
    );
    if let Some(IcmpError::Prohibited(router)) = case.signs.icmp {
        let diagnosis = Diagnosis::confirmed(format!(
            "{left}, and a firewall at {router} answered that it is prohibited."
        ));
        return Some(
            diagnosis
                .lasting(format!(
                    "allow {} {} on {router}.",
                    case.event.proto.as_ref()?,
                    case.destination()
                ))
                .evidence("icmp_from", router),
        );
    }
    if let Some(tunnel) = case
        .event
        .tunnel
        .as_ref()
        .filter(|tunnel| !case.here.has_address(tunnel.dst))
    {
        return Some(in_overlay(case, tunnel, &left));
    }
    let (tally, dst) = (case.signs.reach.server, case.event.dst?);
    let next = trace_next(case, &dst.to_string());
    let advice = match tally.answered {
        0 => format!(
            "look at the firewalls outside this node: security groups, network ACLs and the far host's own must allow {} {}. {next}",
            case.event.proto.as_ref()?,
            case.destination()
        ),
        _ => format!("look for overload or loss at {dst} or on the way to it. {next}"),
    };
    Some(
        Diagnosis::confirmed(format!(
            "{left}, and nothing came back. {}",
            score(tally, "It")
        ))
        .lasting(advice),
    )
}

fn in_overlay(case: &Case, tunnel: &Tunnel, left: &str) -> Diagnosis {
    let (reach, peer) = (case.signs.reach, tunnel.dst);
    let port = tunnel.dport.map_or_else(
        || format!("{} packets", tunnel.kind),
        |port| format!("UDP port {port}"),
    );
    let others = match reach.other_peers {
        Tally { answered: 0, .. } => String::new(),
        Tally { answered, sent } => format!(" Other peers do answer: {answered} of {sent}."),
    };
    let explanation = format!(
        "{left} inside {} to the node {peer} ({port}), and nothing came back. {}{others}",
        tunnel.kind,
        score(reach.peer, "That node")
    );
    let next = trace_next(case, &peer.to_string());
    let advice = match reach.peer.answered {
        0 => format!(
            "open {port} both ways between {} and {peer}, in every firewall, security group and VPN between them. {next}",
            tunnel.src
        ),
        _ => format!("the overlay to that node works, so look there. {next}"),
    };
    Diagnosis::confirmed(explanation)
        .lasting(advice)
        .evidence("peer_answered", reach.peer.answered)
        .evidence("peer_sent", reach.peer.sent)
        .evidence("other_peers_answered", reach.other_peers.answered)
}

fn score(tally: Tally, who: &str) -> String {
    format!(
        "{who} has answered {} of the last {} sent.",
        tally.answered,
        tally.sent.max(1)
    )
}

fn trace_next(case: &Case, address: &str) -> String {
    match &case.event.dst_node {
        Some(node) => format!("Next, run dnsdrop trace on {node}."),
        None => format!("Next, run dnsdrop trace on {address}, if it is yours."),
    }
}
