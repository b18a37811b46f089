//! The NetworkPolicies behind a CNI's drop.

use super::{add_evidence, add_sentence, kubectl, some_of};
use crate::pods::cluster::{Direction, View};
use crate::record::Event;

pub fn name_policies(event: &mut Event, cluster: &View) -> Option<()> {
    let isolations = cluster.isolation(event)?;
    let Some(first) = isolations.first() else {
        add_sentence(
            event,
            "No Kubernetes NetworkPolicy forbids this, so look at the CNI's own kinds of policy, or whether its agent is behind.",
        );
        add_evidence(event, "network_policies", "none".to_owned());
        return Some(());
    };

    let (client, server, port) = if event.is_dropped_reply() {
        (&event.dst_pod, &event.src_pod, event.sport)
    } else {
        (&event.src_pod, &event.dst_pod, event.dport)
    };
    let (client_ip, server_ip) = match (event.first_source()?.ip, event.dst?) {
        (src, dst) if event.is_dropped_reply() => (dst, src),
        ends => ends,
    };
    let client = client
        .as_ref()
        .map_or(client_ip.to_string(), ToString::to_string);
    let server = server
        .as_ref()
        .map_or(server_ip.to_string(), ToString::to_string);
    let proto = event.proto.as_ref()?.as_str().to_uppercase();
    let traffic = port.map_or(proto.clone(), |port| format!("{proto} port {port}"));

    let (mut names, mut remedies) = (Vec::new(), Vec::new());
    for isolation in &isolations {
        let (pod, namespace) = (&isolation.pod, isolation.pod.namespace.as_deref()?);
        let (way, peer) = match isolation.direction {
            Direction::Egress => ("egress", format!("to {server}")),
            Direction::Ingress => ("ingress", format!("from {client}")),
        };
        let policies = some_of(&isolation.policies);
        add_sentence(
            event,
            &match isolation.policies.len() {
                1 => format!(
                    "NetworkPolicy {policies} isolates {pod} for {way}, and does not admit {traffic} {peer}."
                ),
                _ => format!(
                    "NetworkPolicies {policies} isolate {pod} for {way}, and none admits {traffic} {peer}."
                ),
            },
        );
        names.extend(
            isolation
                .policies
                .iter()
                .map(|name| format!("{namespace}/{name}")),
        );
        remedies.push(format!(
            "in {namespace}, add a NetworkPolicy {way} rule that admits {traffic} {peer}"
        ));
    }
    names.dedup();
    add_evidence(event, "network_policies", names.join(", "));

    let mut show = vec!["describe", "networkpolicy"];
    show.extend(first.policies.iter().map(String::as_str));
    let now = kubectl(first.pod.namespace.as_deref()?, &show);
    event.fix = Some(format!("Now: {now}\nLasting: {}.", remedies.join("; and ")));
    Some(())
}
