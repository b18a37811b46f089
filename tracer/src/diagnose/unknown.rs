//! Failures that no cause explains still get a plain description.

use super::{Case, Diagnosis, Known, kernel_reasons, routes};
use crate::record::{Kind, Severity};

pub const UNKNOWN: Known = Known {
    id: "unknown",
    meaning: "The evidence supports no known cause. The record has the kernel's reason, function and stack.",
    confirm: "dnsdrop explain REASON, and dnsdrop trace --stack.",
    remedy: "Start from the function that freed the packet.",
    recognise: |case| Some(describe(case)),
};

fn describe(case: &Case) -> Diagnosis {
    let (event, place) = (case.event, case.here.label());
    match event.kind {
        Kind::SocketError => {
            let (call, errno) = (
                event.syscall.as_deref().unwrap_or("call"),
                event.errno.as_deref().unwrap_or("an error"),
            );
            let what = format!(
                "The {call} of {} to {} failed with {errno}",
                case.sender(),
                case.destination()
            );
            if errno == "EPERM" {
                Diagnosis::likely(format!(
                    "{what}, and no packet was dropped. A security module or a seccomp filter may have refused it."
                ))
            } else if errno == "EINVAL" {
                let is_probe = event
                    .dst
                    .is_some_and(|dst| routes::is_address_probe(case, dst));
                Diagnosis::likely(format!("{what}, though no blackhole route covers it. A link-local address with no interface fails so."))
                    .severity(if is_probe { Severity::Info } else { Severity::Error })
            } else {
                let or = if errno == "EACCES" {
                    ", or a security module refused it"
                } else {
                    ""
                };
                Diagnosis::likely(format!("{what} though there is a route: it passes on an ICMP error about an earlier packet{or}.")).severity(Severity::Info)
            }
        }
        Kind::Drop if is_late_reply(case) => Diagnosis::likely(
            "The reply found its socket closed: the client already had an answer, or had given up.",
        )
        .severity(Severity::Info),
        Kind::Drop => {
            let function = event
                .location
                .as_ref()
                .map(|location| format!(" in {location}"))
                .unwrap_or_default();
            let why = event
                .reason
                .as_deref()
                .and_then(kernel_reasons::describe)
                .unwrap_or("It gave no reason that dnsdrop knows.");
            let flaw = event
                .malformed
                .as_ref()
                .map(|flaw| format!(" The packet is malformed: {flaw}."))
                .unwrap_or_default();
            Diagnosis::likely(format!(
                "The kernel discarded the {}{function}, in {place}. {why}{flaw}",
                case.thing()
            ))
        }
        _ => Diagnosis::likely(format!(
            "The {} to {} was last seen arriving on {} in {place}, and was neither dropped nor answered. A BPF program or a proxy may have taken it.",
            case.thing(),
            case.destination(),
            case.interface()
        )),
    }
}

fn is_late_reply(case: &Case) -> bool {
    case.event.is_dropped_reply()
        && (case.reason_is(&["NO_SOCKET"])
            || case.event.reason.is_none() && case.freed_in(&["__udp4_lib_rcv", "__udp6_lib_rcv"]))
}
