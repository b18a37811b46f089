//! Packets that arrived damaged or in part.

use super::facts::quote;
use super::{Case, Diagnosis, Known};
use crate::record::Fate;

pub const BAD_CHECKSUM: Known = Known {
    id: "bad-checksum",
    meaning: "The packet's checksum was wrong. On an overlay's port that is nearly always the sender's checksum offload.",
    confirm: "nstat -az UdpInCsumErrors rises, and tcpdump -vv on the receiver says \"bad udp cksum\".",
    remedy: "On the sender, turn off checksum offload for the overlay device: ethtool -K NAME tx-checksum-ip-generic off.",
    recognise: bad_checksum,
};

fn bad_checksum(case: &Case) -> Option<Diagnosis> {
    let on_reading = [
        "udp_recvmsg",
        "udpv6_recvmsg",
        "first_packet_length",
        "__first_packet_length",
    ];
    let reason = match case.event.reason.as_deref() {
        Some(reason @ ("UDP_CSUM" | "TCP_CSUM" | "IP_CSUM" | "ICMP_CSUM")) => reason,
        _ if case.silently_freed_in(&on_reading) => "UDP_CSUM",
        _ => return None,
    };
    let (src, _) = case.routed()?;
    let what = format!(
        "from {src} reached {} with a wrong {} checksum",
        case.here.label(),
        reason.trim_end_matches("_CSUM")
    );
    let Some(port) = case.signs.overlay_port else {
        let advice = format!(
            "on {src}, try `ethtool -K INTERFACE tx off`; if that cures it, update its driver. Otherwise suspect what rewrites packets on the way."
        );
        return Some(Diagnosis::confirmed(format!("The {} {what}.", case.thing())).lasting(advice));
    };
    // Both ends of an overlay usually give its device the same name.
    let device = case
        .here
        .links()
        .iter()
        .find(|link| ["vxlan", "geneve"].contains(&link.kind.as_str()));
    let device = device.map_or("OVERLAY_DEVICE".into(), |link| quote(&link.name));
    let explanation = format!(
        "An overlay packet to UDP port {port} {what}, which points to checksum offload on that node."
    );
    let advice = format!(
        "on {src}, turn checksum offload off with `ethtool -K {device} tx-checksum-ip-generic off`, and keep that in a udev rule."
    );
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(advice)
            .evidence("overlay_port", port),
    )
}

pub const FRAGMENT_LOST: Known = Known {
    id: "fragment-lost",
    meaning: "Only some fragments of a packet arrived. Large DNS replies meet this at firewalls that pass only the first.",
    confirm: "nstat -az IpReasmFails rises, and dig +bufsize=1232 works where a larger size does not.",
    remedy: "Keep EDNS's buffer size at 1232 so that large replies use TCP, or let fragments through.",
    recognise: fragment_lost,
};

fn fragment_lost(case: &Case) -> Option<Diagnosis> {
    let expired = case.reason_is(&["FRAG_REASM_TIMEOUT"])
        || case.silently_freed_in(&[
            "ip_expire",
            "ip6_frag_expire",
            "nf_ct_frag6_expire",
            "ip6frag_expire_frag_queue",
        ]);
    let waiting = case.signs.packet.is_fragment
        && matches!(case.fate(), Some(Fate::Delivered | Fate::InNode));
    if !expired && !waiting {
        return None;
    }
    let explanation = format!(
        "Only part of the fragmented {} from {} reached {}; the rest was lost on the way.",
        case.thing(),
        case.routed()?.0,
        case.here.label()
    );
    let advice = "let fragments through the firewalls on the way; for DNS, set the EDNS buffer size to 1232 (CoreDNS: `bufsize 1232`) so that large replies use TCP.";
    Some(Diagnosis::judged(expired, explanation).lasting(advice))
}
