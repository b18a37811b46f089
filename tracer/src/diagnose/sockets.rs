//! Failures at a socket: refused before sending, nobody listening, or nobody reading.

use super::{Case, Diagnosis, IcmpError, Known};
use crate::node::cgroups::SocketHook;
use crate::record::{Kind, Proto};

pub const CGROUP_BPF: Known = Known {
    id: "cgroup-bpf",
    meaning: "A BPF program on the sender's cgroup refused the call. A socket load balancer does so for a Service with no backend.",
    confirm: "bpftool cgroup show CGROUP effective; on Cilium, cilium-dbg service list.",
    remedy: "Give the Service a ready backend, or change the policy of the program that attached it (systemd's IPAddressDeny is one).",
    recognise: cgroup_bpf,
};

impl SocketHook {
    /// The hook that can fail a socket error's call.
    pub(super) fn for_call(case: &Case) -> Option<Self> {
        Some(
            match (
                case.event.syscall.as_deref()? == "connect",
                case.event.dst?.is_ipv4(),
            ) {
                (true, true) => Self::Connect4,
                (true, false) => Self::Connect6,
                (false, true) => Self::Sendmsg4,
                (false, false) => Self::Sendmsg6,
            },
        )
    }
}

pub(super) fn programs(case: &Case, hook: SocketHook) -> Option<Vec<String>> {
    let on = |hook| {
        case.here
            .cgroup_programs(case.signs.cgroup.as_deref()?, hook)
    };
    // An IPv6 socket connects to a mapped IPv4 address through the IPv6 hook.
    on(hook).and_then(|found| {
        if found.is_empty() && hook == SocketHook::Connect4 {
            on(SocketHook::Connect6)
        } else {
            Some(found)
        }
    })
}

fn cgroup_bpf(case: &Case) -> Option<Diagnosis> {
    let said = case.reason_is(&["BPF_CGROUP_EGRESS"]);
    let hook = match (case.event.kind, case.event.errno.as_deref()) {
        _ if said => SocketHook::Egress,
        (Kind::SocketError, Some("EPERM")) => SocketHook::for_call(case)?,
        // Cilium gives this errno for a Service with no backend, where a route would not.
        (Kind::SocketError, Some("EHOSTUNREACH"))
            if case.event.proto == Some(Proto::Udp)
                && case.here.way_to(case.event.dst?, 0).is_some() =>
        {
            SocketHook::for_call(case)?
        }
        _ => return None,
    };
    let names = programs(case, hook);
    // With no program there, a security module did it.
    if !said
        && names
            .as_ref()
            .map_or(case.event.errno.as_deref() != Some("EPERM"), Vec::is_empty)
    {
        return None;
    }
    let names = names
        .filter(|names| !names.is_empty())
        .map(|names| names.join(", "));
    let (hook, which) = (
        format!("{hook:?}").to_lowercase(),
        names
            .as_ref()
            .map(|names| format!(" {names}"))
            .unwrap_or_default(),
    );
    let effect = if said {
        "dropped its packet"
    } else {
        "refused its call, before any packet existed,"
    };
    let explanation = format!(
        "The {hook} BPF program{which} on the cgroup of {} {effect} to {}.",
        case.sender(),
        case.destination()
    );
    let advice = "if a socket load balancer such as Cilium's attached it, give this Service a ready backend; otherwise change the policy of whatever did (`bpftool cgroup tree`).";
    let diagnosis = Diagnosis::judged(said || names.is_some(), explanation).lasting(advice);
    Some(
        diagnosis
            .evidence_if("programs", names)
            .evidence_if("cgroup", case.signs.cgroup.as_ref()),
    )
}

pub const NO_LISTENER: Known = Known {
    id: "no-listener",
    meaning: "The packet reached its destination, but no socket was bound to that address and port.",
    confirm: "ss -lnup or ss -lntp, inside that namespace.",
    remedy: "Start the server or bind it to that address, or point the client at the right one.",
    recognise: no_listener,
};

fn no_listener(case: &Case) -> Option<Diagnosis> {
    let (proto, dst, port) = match &case.event.tunnel {
        Some(tunnel) if case.event.kind == Kind::Drop => (&Proto::Udp, tunnel.dst, tunnel.dport?),
        _ => (
            case.event.proto.as_ref()?,
            case.event.dst?,
            case.event.dport?,
        ),
    };
    let address = std::net::SocketAddr::new(dst, port);
    let advice = format!(
        "start the server, or make it listen on {address}. If it has moved, point {} at its new address.",
        case.sender()
    );
    if let Some(IcmpError::NoPort(host)) = case.signs.icmp {
        let explanation = format!(
            "{host}, beyond this node, answered \"port unreachable\": most likely nothing listens on {proto} {address}, though a firewall's reject looks the same."
        );
        return Some(
            Diagnosis::likely(explanation)
                .lasting(advice)
                .evidence("icmp_from", host),
        );
    }
    let said = case.reason_is(&["NO_SOCKET"]);
    let at_input = case.event.reason.is_none()
        && case.freed_in(&[
            "__udp4_lib_rcv",
            "__udp6_lib_rcv",
            "tcp_v4_rcv",
            "tcp_v6_rcv",
        ]);
    if !(said || at_input) || case.event.is_dropped_reply() {
        return None;
    }
    let listeners = case.here.listeners(proto, port).unwrap_or_default();
    let (fitting, elsewhere): (Vec<&_>, Vec<&_>) = listeners
        .iter()
        .partition(|found| found.address.ip() == dst || found.address.ip().is_unspecified());
    if !said && !fitting.is_empty() {
        return None;
    }
    let elsewhere: Vec<_> = elsewhere
        .iter()
        .take(4)
        .map(|found| found.address.to_string())
        .collect();
    let hint = if elsewhere.is_empty() {
        String::new()
    } else {
        format!(" That port is bound only on {}.", elsewhere.join(", "))
    };
    Some(
        Diagnosis::judged(
            said,
            format!(
                "Nothing listens on {proto} {address} in {}.{hint}",
                case.here.label()
            ),
        )
        .lasting(advice),
    )
}

pub const BUFFER_FULL: Known = Known {
    id: "socket-buffer-full",
    meaning: "The receiving socket's queue was full: its program is not reading, or not fast enough.",
    confirm: "ss -ulnm shows a full Recv-Q and a rising d count; nstat -az UdpRcvbufErrors.",
    remedy: "Find why the program stalls (often a CPU limit), or add replicas. A larger buffer helps only with bursts.",
    recognise: buffer_full,
};

fn buffer_full(case: &Case) -> Option<Diagnosis> {
    let said = case.reason_is(&[
        "SOCKET_RCVBUFF",
        "SOCKET_BACKLOG",
        "PROTO_MEM",
        "TCP_LISTEN_OVERFLOW",
    ]);
    if !said
        && !case.silently_freed_in(&[
            "udp_queue_rcv_one_skb",
            "udpv6_queue_rcv_one_skb",
            "__udp_queue_rcv_skb",
        ])
    {
        return None;
    }
    let proto = case.event.proto.as_ref()?;
    let queued = case
        .here
        .listeners(proto, case.event.dport?)
        .into_iter()
        .flatten()
        .map(|found| found.queued)
        .max()
        .filter(|&queued| queued > 0);
    let waiting = queued
        .filter(|_| *proto == Proto::Udp)
        .map(|queued| format!(", with {queued} bytes waiting"))
        .unwrap_or_default();
    if !said && queued.is_none() {
        return None;
    }
    let explanation = format!(
        "The socket on {proto} {} in {} is full{waiting}: its program is not reading fast enough.",
        case.destination(),
        case.here.label()
    );
    let advice = "find why that program stalls (a CPU limit is the usual reason), or add replicas. For bursts alone, raise net.core.rmem_default and restart it.";
    Some(
        Diagnosis::judged(said, explanation)
            .lasting(advice)
            .evidence_if("receive_queue", queued),
    )
}
