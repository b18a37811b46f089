//! What a diagnosis is given, and what it gives.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};

use super::Facts;
use crate::lookups::{Ending, Reach, Upstream};
use crate::netfilter::{NewFlow, Outcome, Tuple, Verdict};
use crate::packet::Packet;
use crate::record::{Confidence, End, Event, Fate, Kind, Proto, Severity};
use crate::text::safe;

pub struct Case<'a> {
    pub event: &'a Event,
    pub signs: &'a Signs,
    /// What the ruleset says, for a drop in netfilter whose rules could be read.
    pub verdict: Option<&'a Verdict>,
    /// Where it died or was last seen.
    pub here: &'a dyn Facts,
    /// Where it was first seen.
    pub home: &'a dyn Facts,
    /// Where the query, if it was followed, was last seen.
    pub resolver: &'a dyn Facts,
    /// Where its destination was rewritten.
    pub nat: &'a dyn Facts,
}

/// What the kernel showed that has no field in the record. A cause copies what it uses to `evidence`.
#[derive(Clone, Debug, Default)]
pub struct Signs {
    pub packet: Packet,
    pub mark: u32,
    /// It came in by an interface, rather than from a local socket.
    pub arrived: bool,
    /// The interface that held it when it died: on a bridge, the port, where the route names the bridge.
    pub device: Option<String>,
    /// The errno of the route that it was given, if that only refuses.
    pub route_error: Option<i32>,
    pub route_mtu: Option<u32>,
    /// The `IPS_*` bits of its conntrack entry.
    pub conntrack_status: Option<u32>,
    /// It is, or is inside, an overlay's packet to this UDP port.
    pub overlay_port: Option<u16>,
    pub wireguard_refused: bool,
    /// The sender's cgroup v2 path.
    pub cgroup: Option<String>,
    /// For a socket error: its process had just had a lookup answered.
    pub follows_answer: bool,
    /// For a socket error: others have sent lookups to this address.
    pub known_resolver: bool,
    pub ending: Option<Ending>,
    /// A reply reached the client from the first address, though it had asked the second.
    pub wrong_source: Option<(SocketAddr, SocketAddr)>,
    pub resent: bool,
    /// It never got further than waiting for its next hop's link address.
    pub queued: bool,
    /// A reply was seen that never reached the client.
    pub reply_seen: bool,
    pub icmp: Option<IcmpError>,
    pub upstream: Option<Upstream>,
    pub reach: Reach,
    /// Who asks most, and how many queries that is.
    pub top_asker: Option<(String, u64)>,
    pub timeout_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IcmpError {
    NoRoute(IpAddr),
    NoHost(IpAddr),
    NoPort(IpAddr),
    Prohibited(IpAddr),
    TooBig(IpAddr),
    TimeExceeded(IpAddr),
}

impl IcmpError {
    pub fn new(from: IpAddr, kind: u8, code: u8) -> Option<Self> {
        Some(match (from.is_ipv4(), kind, code) {
            (true, 3, 0 | 6) | (false, 1, 0) => Self::NoRoute(from),
            (true, 3, 1 | 7) | (false, 1, 3) => Self::NoHost(from),
            (true, 3, 3) | (false, 1, 4) => Self::NoPort(from),
            (true, 3, 9 | 10 | 13) | (false, 1, 1 | 5 | 6) => Self::Prohibited(from),
            (true, 3, 4) | (false, 2, _) => Self::TooBig(from),
            (true, 11, 0) | (false, 3, 0) => Self::TimeExceeded(from),
            _ => return None,
        })
    }
}

fn show(end: Option<End>) -> String {
    end.map_or_else(|| "an unknown address".into(), |end| end.to_string())
}

impl Case<'_> {
    pub fn reason_is(&self, reasons: &[&str]) -> bool {
        self.event
            .reason
            .as_deref()
            .is_some_and(|reason| reasons.contains(&reason))
    }

    pub fn freed_in(&self, functions: &[&str]) -> bool {
        self.event
            .location
            .as_deref()
            .is_some_and(|location| functions.contains(&location))
    }

    /// Whether it was freed in one of these with no reason given, as on older kernels.
    pub fn silently_freed_in(&self, functions: &[&str]) -> bool {
        (self.event.reason.is_none() || self.reason_is(&["NOT_SPECIFIED"]))
            && self.freed_in(functions)
    }

    /// Whether netfilter dropped it, and that need not have been a rule.
    pub fn may_be_no_rule(&self) -> bool {
        (self.reason_is(&["NETFILTER_DROP"]) && !self.freed_in(&["nft_do_chain"])
            || self.silently_freed_in(&["nf_hook_slow"]))
            && self
                .verdict
                .is_none_or(|verdict| verdict.outcome == Outcome::NoRule || verdict.could_pass)
    }

    /// For a timeout.
    pub fn fate(&self) -> Option<&Fate> {
        self.event
            .lookup
            .as_ref()
            .filter(|_| self.event.kind == Kind::Timeout)
            .map(|lookup| &lookup.fate)
    }

    /// `query`, `reply`, `connection attempt` or `packet`.
    pub fn thing(&self) -> &'static str {
        match (&self.event.dns, &self.event.tcp) {
            _ if self.event.is_dropped_reply() => "reply",
            (Some(_), _) => "query",
            (None, Some(tcp)) if tcp.flags == "SYN" => "connection attempt",
            _ => "packet",
        }
    }

    pub fn source(&self) -> String {
        show(self.event.source())
    }

    pub fn destination(&self) -> String {
        show(self.event.destination())
    }

    /// The destination before NAT.
    pub fn asked(&self) -> String {
        show(self.event.first_destination())
    }

    /// The process, else the pod, else the address that sent it.
    pub fn sender(&self) -> String {
        match (
            &self.event.process,
            &self.event.src_pod,
            self.event.first_source(),
        ) {
            (Some(process), Some(pod), _) => format!("{} in {pod}", process.name),
            (Some(process), None, _) => process.name.clone(),
            (None, Some(pod), _) => pod.to_string(),
            (None, None, source) => {
                source.map_or_else(|| "the client".into(), |source| source.ip.to_string())
            }
        }
    }

    pub fn name(&self) -> &str {
        self.event.qname().unwrap_or("the name")
    }

    /// The interface that it came in by or was last seen on.
    pub fn interface(&self) -> &str {
        self.event
            .interface
            .as_deref()
            .or(self.event.out_interface.as_deref())
            .unwrap_or("its interface")
    }

    /// The interface that it was to leave by.
    pub fn exit(&self) -> &str {
        self.event
            .out_interface
            .as_deref()
            .unwrap_or(self.interface())
    }

    /// The addresses that routing saw: the outer ones of an encapsulated packet.
    pub fn routed(&self) -> Option<(IpAddr, IpAddr)> {
        match &self.event.tunnel {
            Some(tunnel)
                if self.event.kind == Kind::Drop || self.fate() == Some(&Fate::LeftNode) =>
            {
                Some((tunnel.src, tunnel.dst))
            }
            _ => Some((self.event.src?, self.event.dst?)),
        }
    }

    /// The same packet as the first of a new connection through the namespace of `facts`.
    pub fn as_new_flow(&self, facts: &dyn Facts, source: End, destination: End) -> Option<NewFlow> {
        let protocol = match self.event.proto.as_ref()? {
            Proto::Udp => tracer_common::UDP,
            Proto::Tcp => tracer_common::TCP,
            _ => return None,
        };
        let tuple = Tuple {
            src: source.ip,
            sport: source.port?,
            dst: destination.ip,
            dport: destination.port?,
        };
        Some(NewFlow {
            protocol,
            tuple,
            local: facts.has_address(source.ip),
            arrived_on: None,
            local_addresses: Vec::new(),
        })
    }
}

/// Every text is made safe here, so no name can forge a line of a fix.
#[derive(Clone, Debug, PartialEq)]
pub struct Diagnosis {
    pub confidence: Confidence,
    pub explanation: String,
    pub fix: Vec<String>,
    pub evidence: BTreeMap<String, String>,
    pub severity: Severity,
    /// The cause is no rule, whatever the ruleset allowed for.
    pub clears_rule: bool,
}

impl Diagnosis {
    pub fn confirmed(explanation: impl AsRef<str>) -> Self {
        Self {
            confidence: Confidence::Confirmed,
            explanation: safe(explanation.as_ref()).into_owned(),
            fix: Vec::new(),
            evidence: BTreeMap::new(),
            severity: Severity::Error,
            clears_rule: false,
        }
    }

    /// The sentence must say so too.
    pub fn likely(explanation: impl AsRef<str>) -> Self {
        Self {
            confidence: Confidence::Likely,
            ..Self::confirmed(explanation)
        }
    }

    /// Confirmed if `certain`; if not, the sentence is marked as a guess.
    pub fn judged(certain: bool, explanation: impl AsRef<str>) -> Self {
        if certain {
            Self::confirmed(explanation)
        } else {
            Self::likely(format!("Probably: {}", explanation.as_ref()))
        }
    }

    /// A command that can be pasted on the node as it is.
    pub fn now(mut self, command: impl AsRef<str>) -> Self {
        self.fix.push(format!("Now: {}", safe(command.as_ref())));
        self
    }

    pub fn lasting(mut self, advice: impl AsRef<str>) -> Self {
        self.fix.push(format!("Lasting: {}", safe(advice.as_ref())));
        self
    }

    pub fn evidence(mut self, name: impl Into<String>, value: impl Display) -> Self {
        self.evidence.insert(name.into(), value.to_string());
        self
    }

    /// The same, if the fact could be read.
    pub fn evidence_if(self, name: impl Into<String>, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.evidence(name, value),
            None => self,
        }
    }

    pub fn severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    pub fn without_rule(self) -> Self {
        Self {
            clears_rule: true,
            ..self
        }
    }
}
