//! IPsec policies.

use crate::diagnose::{Diagnosis, command};
use crate::journey::Journey;
use crate::record::{Errno, Kind};

pub fn policy(journey: &Journey) -> Option<Diagnosis> {
    let advice = format!(
        "make both ends' traffic selectors agree, or add a pass-through for this traffic, in the IKE daemon's configuration; `{}` lists the policies.",
        command!("ip xfrm policy").inside(journey.here())
    );
    if journey.reason_is(&["XFRM_POLICY"]) {
        let explanation = format!(
            "An IPsec policy {} refused the {} from {} to {}: it blocks that traffic, or wants it encrypted.",
            journey.here().at(),
            journey.thing(),
            journey.source(),
            journey.destination()
        );
        return Some(Diagnosis::confirmed(explanation).lasting(advice));
    }
    // A blocking policy fails the route lookup with EPERM, before there is a packet.
    if journey.event.kind != Kind::SocketError || journey.event.errno != Some(Errno::NotPermitted) {
        return None;
    }
    let blocked = journey.filter.ipsec_blocks.filter(|&blocked| blocked > 0)?;
    let explanation = format!(
        "An IPsec policy {} blocks traffic to {}, so {} got EPERM.",
        journey.here().at(),
        journey.destination(),
        journey.sender()
    );
    Some(
        Diagnosis::judged(false, explanation)
            .lasting(advice)
            .evidence("XfrmOutPolBlock", blocked),
    )
}
