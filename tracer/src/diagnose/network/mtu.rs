//! Packets that were too big for the next link, and could not be fragmented.

use crate::diagnose::Diagnosis;
use crate::diagnose::route::forwarding::FORWARD;
use crate::journey::{IcmpError, Journey};
use crate::node::routes::Target;

pub fn exceeded(journey: &Journey) -> Option<Diagnosis> {
    let (_, dst) = journey.routed()?;
    let size = journey.event.length?;
    if let Some(IcmpError::TooBig(router)) = journey.icmp() {
        let explanation = format!(
            "{router} reports that the {size}-byte {} to {dst} is too big for its next link.",
            journey.thing()
        );
        return Some(
            Diagnosis::confirmed(explanation)
                .lasting(format!(
                    "lower the sender's MTU to what `tracepath {dst}` finds."
                ))
                .evidence("icmp_from", router),
        );
    }
    let may_be = journey.silently_freed_in(&FORWARD) && journey.packet.dont_fragment;
    if !may_be && !journey.reason_is(&["PKT_TOO_BIG"]) {
        return None;
    }
    let of_route = match journey.last.route.as_ref().map(|route| route.target) {
        Some(Target::Via { mtu, .. }) => mtu,
        _ => None,
    };
    let mtu = of_route
        .into_iter()
        .chain(journey.dropped()?.route_mtu)
        .min()
        .filter(|&mtu| mtu < size);
    let limit = match mtu {
        Some(mtu) => format!("{} carries at most {mtu}", journey.exit_name()),
        None if journey.reason_is(&["PKT_TOO_BIG"]) => {
            format!(
                "that is too big for the path through {}",
                journey.exit_name()
            )
        }
        None => return None,
    };
    let fit = mtu.map_or("that of the path".into(), |mtu| mtu.to_string());
    let explanation = format!(
        "The {} to {dst} is {size} bytes and may not be fragmented, but {} {limit}.",
        journey.thing(),
        journey.here().at()
    );
    let advice = format!(
        "set the sender's MTU to {fit} (for pods, in the CNI's configuration), and clamp TCP with `-j TCPMSS --clamp-mss-to-pmtu` here."
    );
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(advice)
            .evidence_if("mtu", mtu),
    )
}
