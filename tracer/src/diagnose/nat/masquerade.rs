//! Packets that left with a source address that the far side cannot route back.

use crate::diagnose::{Diagnosis, command};
use crate::journey::{Journey, SiteKind};
use crate::packet::is_public;
use crate::record::{Confidence, Trial, Variation};

pub fn missing(journey: &Journey) -> Option<Diagnosis> {
    let left = journey
        .nat
        .unmasqueraded
        .as_ref()
        .filter(|_| journey.context.reach.server.answered == 0)?;
    let (source, destination) = (journey.event.src?, journey.event.dst?);
    let (exit, is_vpn) = (&left.to.name, left.from.vpn().is_some());
    let from_node = journey.tried(|tried| matches!(tried, Variation::FromNode(_)));
    if is_public(source) || from_node == Some(Trial::NoReply) {
        return None;
    }
    let (who, address, network) = match is_vpn {
        true => (
            format!("the VPN client {source} on {}", left.from.name),
            "tunnel address".into(),
            "the VPN's",
        ),
        false => (journey.sender(), format!("own address, {source}"), "that"),
    };
    let what = format!(
        "The {} from {who} to {destination} left {} by {exit} with its {address}, and nothing came back",
        journey.thing(),
        left.site.label
    );
    let misnamed = left.rules.iter().find_map(|nat| {
        let named = nat
            .out_interface
            .as_ref()
            .filter(|named| nat.fits && *named != exit)?;
        Some((named, &nat.rule.rule)).filter(|_| {
            !named
                .strip_suffix('+')
                .is_some_and(|start| exit.starts_with(start))
        })
    });
    // Between pods there is no masquerade, by design.
    let is_for_pod = journey.nat.to.is_some() || journey.event.dst_pod.is_some();
    let is_chosen_resolver = journey.client.is_resolver || journey.client.conf.is_some();
    let diagnosis = match (misnamed, &left.exempting) {
        (Some((named, rule)), _) if is_vpn || !is_for_pod => Diagnosis::judged(is_vpn, format!("{what}: the masquerade rule names {named} instead."))
            .lasting(format!("change {named} to {exit} where that rule is made, such as the VPN's start-up script or PostUp line."))
            .evidence_if("nat_rule", rule.as_ref()),
        (_, Some(exempting)) if !is_vpn && !is_for_pod && is_chosen_resolver => Diagnosis::likely(format!(
            "{what}. The rule `{}` masquerades its other traffic but spares {destination}, as if that were inside the pod or container network. The two ranges probably overlap, and that server has no route back.",
            exempting.rule.rule.as_deref().unwrap_or("MASQUERADE")
        ))
        .lasting(format!("choose a pod or container range that leaves out {destination} and the rest of the site's network."))
        .evidence_if("nat_rule", exempting.rule.rule.as_ref()),
        // Routing such a network without NAT is a fair design too, and for pods a common one.
        _ if is_vpn || journey.home().kind == SiteKind::Container || is_public(destination) || from_node.is_some_and(Trial::is_reply) => {
            Diagnosis::likely(format!("{what}. No rule masquerades it, so the far side probably has no route back."))
                .lasting(format!("masquerade {network} whole network where it is set up, or give {destination} a route to it through this machine."))
                .evidence("nat_rule", "none")
        }
        _ => return None,
    };
    let iptables = if source.is_ipv4() {
        command!("iptables")
    } else {
        command!("ip6tables")
    };
    let only = (!is_vpn).then(|| command!("-d {}", destination));
    let add = iptables
        .with([command!("-t nat -I POSTROUTING -s {}", source)])
        .with(only);
    let diagnosis = diagnosis.now(
        add.with([command!("-o {} -j MASQUERADE", exit)])
            .inside(&left.site),
    );
    Some(match from_node.is_some_and(Trial::is_reply) {
        true => diagnosis
            .and("The same query from the node's own address is answered.".to_owned())
            .confidence(Confidence::Confirmed),
        false => diagnosis,
    })
}
