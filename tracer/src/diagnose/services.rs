//! Service addresses: no backend, the wrong backend, or a reply that skipped NAT.

use std::net::SocketAddr;

use super::{Case, Diagnosis, Known, firewall};
use crate::node::conntrack::{CONFIRMED, DST_NAT, SEEN_REPLY};
use crate::record::{Kind, Proto};

pub const NO_ENDPOINTS: Known = Known {
    id: "service-no-endpoints",
    meaning: "The Service has no ready endpoint. A sender on the node gets \"operation not permitted\"; a pod gets a refusal or nothing.",
    confirm: "kubectl get endpointslices -l kubernetes.io/service-name=NAME; in IPVS mode, ipvsadm -Ln.",
    remedy: "Get the Service's pods scheduled and ready. Do not edit kube-proxy's rules.",
    recognise: |case| in_ipvs(case).or_else(|| firewall::rejected_service(case)),
};

fn in_ipvs(case: &Case) -> Option<Diagnosis> {
    if !case.may_be_no_rule() {
        return None;
    }
    let (proto, address) = (
        case.event.proto.as_ref()?,
        SocketAddr::new(case.event.dst?, case.event.dport?),
    );
    if case.here.ipvs_servers(proto, address)? > 0 {
        return None;
    }
    let (service, find) = match &case.event.service {
        Some(service) => (
            format!("The Service {service} ({proto} {address})"),
            String::new(),
        ),
        None => (
            format!("The IPVS service {proto} {address}"),
            format!(
                " `kubectl get service -A | grep -F {}` names the Service.",
                address.ip()
            ),
        ),
    };
    let effect = case
        .event
        .errno
        .as_ref()
        .map(|errno| format!(" and {} got {errno}", case.sender()))
        .unwrap_or_default();
    let explanation = format!(
        "{service} has no endpoints, so IPVS dropped the {}{effect}. No firewall rule is involved.",
        case.thing()
    );
    let advice = format!(
        "get the pods behind it scheduled and ready; kube-proxy then adds them by itself.{find}"
    );
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(advice)
            .evidence("ipvs_servers", 0)
            .without_rule(),
    )
}

pub const STALE_CONNTRACK: Known = Known {
    id: "stale-conntrack",
    meaning: "A client that keeps its UDP port keeps its conntrack entry, and so its old backend, after that pod is replaced.",
    confirm: "conntrack -L -p udp --orig-dst SERVICE shows a reply source that is no longer an endpoint.",
    remedy: "Delete the entry. kube-proxy could miss some before 1.32, so upgrade it; or have the client use a new port for each query.",
    recognise: stale_conntrack,
};

fn stale_conntrack(case: &Case) -> Option<Diagnosis> {
    let event = case.event;
    let (client, service, backend) = (
        event.first_source()?,
        event.first_destination()?,
        event.destination()?,
    );
    let is_query = matches!(event.kind, Kind::Drop | Kind::Timeout)
        && event.proto == Some(Proto::Udp)
        && !event.is_dropped_reply();
    // An entry that this very packet made cannot be stale.
    let status = case.signs.conntrack_status;
    if !is_query || service.ip == backend.ip || status.is_some_and(|status| status & CONFIRMED == 0)
    {
        return None;
    }
    let now = case
        .nat
        .destination_nat(case.as_new_flow(case.nat, client, service)?)
        .filter(|now| now.complete)?;
    // With no rule at all, only the entry itself shows that it was netfilter's NAT, not IPVS's or BPF's.
    let by_ipvs = || {
        service
            .port
            .and_then(|port| {
                case.nat
                    .ipvs_servers(&Proto::Udp, SocketAddr::new(service.ip, port))
            })
            .is_some()
    };
    let by_rules =
        !now.targets.is_empty() || status.is_some_and(|status| status & DST_NAT != 0) && !by_ipvs();
    if !by_rules
        || now
            .targets
            .iter()
            .any(|target| target.address == backend.ip)
    {
        return None;
    }
    let targets: Vec<_> = now
        .targets
        .iter()
        .take(8)
        .map(|target| SocketAddr::new(target.address, target.port).to_string())
        .collect();
    let targets = if targets.is_empty() {
        "nowhere".into()
    } else {
        targets.join(", ")
    };
    let explanation = format!(
        "An old conntrack entry in {} still sends what {client} asks of {service} to {backend}; the rules now lead to {targets}.",
        case.nat.label()
    );
    // A new entry, made just before the rules changed, looks the same until it has seen a reply.
    let diagnosis = Diagnosis::judged(
        status.is_some_and(|status| status & SEEN_REPLY != 0),
        explanation,
    );
    let family = if service.ip.is_ipv6() { " -f ipv6" } else { "" };
    let delete = case.nat.shell(format!(
        "conntrack -D{family} -p udp --orig-dst {} --reply-src {}",
        service.ip, backend.ip
    ));
    let advice = "run kube-proxy 1.32 or later, which checks every such entry against the endpoints, or have the client use a new port for each query.";
    Some(
        diagnosis
            .now(delete)
            .lasting(advice)
            .evidence("nat_targets", targets),
    )
}

pub const REPLY_WRONG_SOURCE: Known = Known {
    id: "reply-wrong-source",
    meaning: "The reply came from another address than the one asked, so the client ignored it: it went around the NAT.",
    confirm: "dig says \"reply from unexpected source\"; sysctl net.bridge.bridge-nf-call-iptables is 0 or missing.",
    remedy: "Load br_netfilter and set bridge-nf-call-iptables, or masquerade the queries so that replies come back the same way.",
    recognise: reply_wrong_source,
};

fn reply_wrong_source(case: &Case) -> Option<Diagnosis> {
    let (from, asked) = case.signs.wrong_source?;
    let what = format!(
        "{} asked {asked}, but the reply came from {from} and was ignored",
        case.sender()
    );
    let setting = format!(
        "bridge-nf-call-{}",
        if from.is_ipv4() {
            "iptables"
        } else {
            "ip6tables"
        }
    );
    let value = case.nat.sysctl(&format!("net/bridge/{setting}"));
    let bridge = case
        .nat
        .way_to(from.ip(), 0)
        .map(|(link, _)| link)
        .filter(|link| link.kind == "bridge" && value != Some(1));
    let Some(bridge) = bridge else {
        let advice = "make replies return through the NAT that rewrote the query, for instance by masquerading it; or bind the resolver to each of its addresses.";
        return Some(
            Diagnosis::confirmed(format!("{what}."))
                .lasting(advice)
                .evidence("reply_from", from),
        );
    };
    let explanation = format!(
        "{what}: it crossed the bridge {} in {}, which netfilter does not see, so its NAT was never undone.",
        bridge.name,
        case.nat.label()
    );
    let set = case.nat.shell(format!("sysctl -w net.bridge.{setting}=1"));
    let diagnosis = Diagnosis::confirmed(explanation).now(if value.is_none() {
        format!("modprobe br_netfilter && {set}")
    } else {
        set
    });
    let advice = format!(
        "put br_netfilter in /etc/modules-load.d and net.bridge.{setting}=1 in /etc/sysctl.d."
    );
    Some(
        diagnosis
            .lasting(advice)
            .evidence("reply_from", from)
            .evidence(
                format!("net.bridge.{setting}"),
                value.map_or("absent".into(), |value| value.to_string()),
            ),
    )
}
