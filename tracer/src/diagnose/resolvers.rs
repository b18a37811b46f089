//! Resolvers that take a query and do not answer it.

use super::answers::upstream;
use super::{Case, Diagnosis, Known};
use crate::lookups::Ending;
use crate::record::{Fate, Kind};

pub const LOOP: Known = Known {
    id: "resolver-loop",
    meaning: "A resolver forwards questions to itself, usually because it inherited a resolv.conf that names 127.0.0.53 or its own Service.",
    confirm: "CoreDNS's loop plug-in says \"Loop detected\"; read the resolv.conf that the resolver forwards to.",
    remedy: "Give it real upstream servers. On systemd-resolved hosts, set the kubelet's resolvConf to /run/systemd/resolve/resolv.conf.",
    recognise: forwarding_loop,
};

fn forwarding_loop(case: &Case) -> Option<Diagnosis> {
    let failed = matches!(case.signs.ending?, Ending::TimedOut | Ending::Refused);
    let upstream = case
        .signs
        .upstream
        .filter(|upstream| failed && upstream.came_back)?;
    // Another client in the resolver's namespace would look the same, but for this.
    let listeners = case
        .resolver
        .listeners(case.event.proto.as_ref()?, upstream.server.port())?;
    listeners
        .iter()
        .find(|listener| case.resolver.holds_socket(upstream.pid, listener.inode))?;
    let explanation = format!(
        "The resolver in {} forwards the question for {} to {}, which is itself, so it never gets an answer.",
        case.resolver.label(),
        case.name(),
        upstream.server
    );
    let advice = "give it real upstream servers in its `forward` setting. On a node with systemd-resolved, set the kubelet's resolvConf to /run/systemd/resolve/resolv.conf.";
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(advice)
            .evidence("upstream", upstream.server)
            .evidence("resolver_pid", upstream.pid),
    )
}

pub const RATE_LIMITED: Known = Known {
    id: "resolver-rate-limited",
    meaning: "Replies level off while queries rise. AWS's resolver takes 1,024 packets a second from each network interface.",
    confirm: "On AWS, ethtool -S eth0 shows linklocal_allowance_exceeded rising.",
    remedy: "Cache on each node, lower ndots, spread the resolver's pods over nodes, and calm the client that asks most.",
    recognise: rate_limited,
};

fn rate_limited(case: &Case) -> Option<Diagnosis> {
    let plateau = case
        .signs
        .reach
        .plateau
        .filter(|_| case.event.kind == Kind::Timeout && case.event.dns.is_some())?;
    let (level, load) = (plateau.replies_a_second, plateau.most_queries_a_second);
    let busiest = case.signs.top_asker.as_ref();
    let who = busiest
        .map(|(who, queries)| format!(" {who} asks most, with {queries} queries."))
        .unwrap_or_default();
    let explanation = format!(
        "Replies from {} level off at about {level} a second while queries reach {load}, which suggests a rate limit.{who}",
        case.destination()
    );
    let advice = "cache on each node (NodeLocal DNSCache), lower ndots in the busiest pod's dnsConfig, and spread the cluster's resolver pods over more nodes.";
    let diagnosis = Diagnosis::likely(explanation)
        .lasting(advice)
        .evidence("replies_a_second", level)
        .evidence("queries_a_second", load);
    Some(diagnosis.evidence_if("asks_most", busiest.map(|(who, _)| who)))
}

pub const SILENT: Known = Known {
    id: "resolver-silent",
    meaning: "The query reached a resolver on this node, nothing dropped it, and no reply came.",
    confirm: "ss -ulnp inside its namespace: a growing Recv-Q means that it is not reading.",
    remedy: "Read its log, check its upstream servers and its CPU limit, and restart it if it hangs.",
    recognise: silent,
};

fn silent(case: &Case) -> Option<Diagnosis> {
    if case.fate() != Some(&Fate::Delivered) || case.signs.reply_seen {
        return None;
    }
    case.event.dns.as_ref()?;
    let listeners = case
        .here
        .listeners(case.event.proto.as_ref()?, case.event.dport?)
        .unwrap_or_default();
    let unread = listeners
        .iter()
        .map(|listener| listener.queued)
        .max()
        .filter(|&queued| queued > 0);
    let state = unread.map_or_else(
        || upstream(case),
        |_| " It is not reading its socket.".into(),
    );
    let explanation = format!(
        "The query for {} reached the resolver at {} in {}, which did not answer within {} s.{state}",
        case.name(),
        case.destination(),
        case.here.label(),
        case.signs.timeout_seconds
    );
    let diagnosis = Diagnosis::confirmed(explanation).lasting("read the resolver's log, check its upstream servers and its CPU limit, and restart it if it hangs.");
    Some(diagnosis.evidence_if("receive_queue", unread).evidence_if(
        "upstream",
        case.signs.upstream.map(|upstream| upstream.server),
    ))
}
