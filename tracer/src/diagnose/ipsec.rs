//! IPsec policies.

use super::{Case, Diagnosis, Known};
use crate::node::cgroups::SocketHook;
use crate::record::Kind;

pub const POLICY: Known = Known {
    id: "ipsec-policy",
    meaning: "An IPsec policy blocks the packet, or wants it encrypted and it was not.",
    confirm: "ip xfrm policy, and the counters in /proc/net/xfrm_stat.",
    remedy: "Make both ends' traffic selectors agree, or add a pass-through policy, in the IKE daemon's configuration.",
    recognise: policy,
};

fn policy(case: &Case) -> Option<Diagnosis> {
    let advice = format!(
        "make both ends' traffic selectors agree, or add a pass-through for this traffic, in the IKE daemon's configuration; `{}` lists the policies.",
        case.here.shell("ip xfrm policy")
    );
    if case.reason_is(&["XFRM_POLICY"]) {
        let explanation = format!(
            "An IPsec policy in {} refused the {} from {} to {}: it blocks that traffic, or wants it encrypted.",
            case.here.label(),
            case.thing(),
            case.source(),
            case.destination()
        );
        return Some(Diagnosis::confirmed(explanation).lasting(advice));
    }
    // A blocking policy fails the route lookup with EPERM, before there is a packet.
    if case.event.kind != Kind::SocketError || case.event.errno.as_deref() != Some("EPERM") {
        return None;
    }
    let blocked = case
        .here
        .xfrm_counter("XfrmOutPolBlock")
        .filter(|&blocked| blocked > 0)?;
    if super::sockets::programs(case, SocketHook::for_call(case)?)
        .is_some_and(|programs| !programs.is_empty())
    {
        return None;
    }
    let explanation = format!(
        "An IPsec policy in {} blocks traffic to {}, so {} got EPERM.",
        case.here.label(),
        case.destination(),
        case.sender()
    );
    Some(
        Diagnosis::judged(false, explanation)
            .lasting(advice)
            .evidence("XfrmOutPolBlock", blocked),
    )
}
