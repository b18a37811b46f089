//! Replies that came, but were of no use.

use super::facts::quote;
use super::{Case, Diagnosis, Known};
use crate::lookups::Ending;
use crate::record::{Rcode, Severity};

/// What a resolver on this node was itself waiting for.
pub(super) fn upstream(case: &Case) -> String {
    case.signs
        .upstream
        .map(|upstream| {
            format!(
                " It had forwarded the question to {}, so look there first.",
                upstream.server
            )
        })
        .unwrap_or_default()
}

/// A command that asks the same resolver the same question.
fn dig(case: &Case, options: &str) -> Option<String> {
    let (resolver, qtype) = (
        case.event.first_destination()?,
        case.event.dns.as_ref()?.qtype.as_deref().unwrap_or("A"),
    );
    let port = resolver
        .port
        .filter(|&port| port != 53)
        .map(|port| format!(" -p {port}"))
        .unwrap_or_default();
    Some(case.home.shell(format!(
        "dig @{}{port} -q {} -t {qtype}{options}",
        resolver.ip,
        quote(case.name())
    )))
}

pub const NAME_NOT_FOUND: Known = Known {
    id: "name-not-found",
    meaning: "The resolver answered that the name does not exist. Nothing was dropped: the network is fine.",
    confirm: "dig @RESOLVER NAME says NXDOMAIN.",
    remedy: "Correct the name, create its record, or ask a resolver that knows its zone, such as the VPN's or the cluster's.",
    recognise: name_not_found,
};

fn name_not_found(case: &Case) -> Option<Diagnosis> {
    if case.signs.ending != Some(Ending::Missing) {
        return None;
    }
    let name = case.name().to_ascii_lowercase();
    let (note, advice) = if name.ends_with(".k8s.local") {
        (
            " A .k8s.local name is a kOps gossip name, which is not in DNS.",
            "put the API's real address in the kubeconfig: `kops export kubeconfig --admin` writes that of its load balancer.",
        )
    } else if name.ends_with(".cluster.local") {
        (
            "",
            "check the Service's name and namespace with `kubectl get service -A`, and that this resolver is the cluster's (a host-network pod needs dnsPolicy: ClusterFirstWithHostNet).",
        )
    } else {
        (
            "",
            "correct the name, create its record, or use a resolver that knows its zone, such as the VPN's.",
        )
    };
    let explanation = format!(
        "The resolver {} told {} that {} does not exist. The network is fine.{note}",
        case.asked(),
        case.sender(),
        case.name()
    );
    Some(Diagnosis::confirmed(explanation).lasting(advice))
}

pub const ERROR: Known = Known {
    id: "resolver-error",
    meaning: "The resolver answered with an error: SERVFAIL when it could not find out, REFUSED when it would not.",
    confirm: "dig @RESOLVER NAME shows the status; if +cd cures a SERVFAIL, it is DNSSEC.",
    remedy: "For SERVFAIL read the resolver's log and check its upstreams. For REFUSED check its access list and recursion setting.",
    recognise: error,
};

fn error(case: &Case) -> Option<Diagnosis> {
    let rcode = case
        .event
        .dns
        .as_ref()?
        .rcode
        .as_ref()
        .filter(|_| case.signs.ending == Some(Ending::Refused))?;
    let (meaning, advice) = match rcode {
        Rcode::ServFail => ("it could not get an answer itself", format!("read the resolver's log and check its upstream servers. If `{}` works, DNSSEC validation fails.", dig(case, " +cd")?)),
        Rcode::Refused => ("it will not serve this client or this name", "give the resolver an upstream or a zone for this name, and allow this client's address to use it.".into()),
        _ => ("it did not accept the question", format!("update the resolver or the client. If `{}` works, the resolver lacks EDNS.", dig(case, " +noedns")?)),
    };
    let explanation = format!(
        "The resolver {} answered {rcode} when {} asked for {}: {meaning}.{}",
        case.asked(),
        case.sender(),
        case.name(),
        upstream(case)
    );
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(advice)
            .evidence_if(
                "upstream",
                case.signs.upstream.map(|upstream| upstream.server),
            ),
    )
}

pub const SLOW: Known = Known {
    id: "resolver-slow",
    meaning: "The reply took more than a second. Many clients have given up or asked again by then.",
    confirm: "dig @RESOLVER NAME shows the query time.",
    remedy: "Check the resolver's CPU limit and its upstream servers, and cache close to the clients.",
    recognise: slow,
};

fn slow(case: &Case) -> Option<Diagnosis> {
    let latency = case
        .event
        .dns
        .as_ref()?
        .latency_ms
        .filter(|_| case.signs.ending == Some(Ending::Slow))?;
    let what = format!(
        "The resolver {} took {latency:.0} ms to answer {} for {}.",
        case.asked(),
        case.sender(),
        case.name()
    );
    let diagnosis = if case.signs.resent {
        Diagnosis::likely(format!(
            "{what} The client had asked again meanwhile, so the first query or its reply may have been lost instead."
        ))
    } else {
        Diagnosis::confirmed(what + &upstream(case))
    };
    let advice = "check the resolver's CPU limit and its upstream servers, and cache close to the clients (NodeLocal DNSCache).";
    Some(diagnosis.lasting(advice).severity(Severity::Warning))
}

pub const TRUNCATED: Known = Known {
    id: "truncated-not-retried",
    meaning: "The answer did not fit in UDP, and the client did not ask again over TCP. musl before 1.2.4 never does.",
    confirm: "dig +noedns +ignore @RESOLVER NAME shows the tc flag.",
    remedy: "Use a client that retries over TCP (Alpine 3.18 or later), enable EDNS, or make the answer smaller.",
    recognise: truncated,
};

fn truncated(case: &Case) -> Option<Diagnosis> {
    if case.signs.ending != Some(Ending::Truncated) {
        return None;
    }
    let explanation = format!(
        "The reply from {} for {} was truncated, and {} did not ask again over TCP, so it has part of the answer or none.",
        case.asked(),
        case.name(),
        case.sender()
    );
    let advice = "use a client that retries over TCP (musl 1.2.4, in Alpine 3.18, or later), add `options edns0` to resolv.conf, or make the answer smaller.";
    Some(Diagnosis::confirmed(explanation).lasting(advice))
}
