//! Journeys that no trace showed: those of a run without root, and of a client on another machine.

use std::net::{IpAddr, SocketAddr};

use super::exchange::{Heard, Probe, What};
use crate::describe::{Describer, Supposed, SupposedEnd};
use crate::journey::{IcmpError, Journey, Passage, Sign, Silence};
use crate::lookups::Ending;
use crate::node::routes::Target;

use crate::record::{Basis, Step};

/// The journey of a probe, from what its sender heard.
pub fn heard(
    describer: &mut Describer,
    mut supposed: Supposed,
    probe: &Probe,
    heard: &Heard,
) -> Journey {
    (supposed.source, supposed.server, supposed.over_tcp) =
        (heard.source, probe.to, probe.over_tcp);
    (supposed.question, supposed.id) = (probe.question.clone().unwrap_or_default(), probe.id);
    let reply = |ending, rcode| SupposedEnd::Replied {
        ending,
        rcode,
        after: heard.after,
    };
    supposed.end = match (&heard.what, heard.what.ending()) {
        (What::Reply { rcode, .. }, Some(ending)) => reply(ending, Some(rcode.clone())),
        (What::Failed(libc::ECONNREFUSED | libc::ECONNRESET), _) if probe.over_tcp => {
            reply(Ending::Reset, None)
        }
        (What::Failed(libc::ECONNREFUSED), _) => {
            SupposedEnd::Silence(Silence::Icmp(IcmpError::NoPort(probe.to.ip())))
        }
        (What::Failed(errno), _) => SupposedEnd::CallFailed(*errno),
        _ => SupposedEnd::Silence(Silence::LeftNode),
    };
    let journey = describer.suppose(&supposed);
    supposed.end = match (journey.silence(), &journey.server) {
        (Some(Silence::Icmp(_)), Some(_)) => SupposedEnd::Dropped("NO_SOCKET"),
        (Some(_), Some(_)) => SupposedEnd::Silence(Silence::Delivered),
        (Some(Silence::LeftNode), _) if journey.routing.next_hop_answers == Some(false) => {
            SupposedEnd::Silence(Silence::AwaitingNeighbour)
        }
        _ => return journey,
    };
    describer.suppose(&supposed)
}

/// What this node would do with a query from `client`. Returns its journey, and whether it would fail.
pub fn from_afar(
    describer: &mut Describer,
    mut supposed: Supposed,
    client: IpAddr,
) -> (Journey, bool) {
    supposed.source = Some(SocketAddr::new(client, 49152));
    supposed.end = SupposedEnd::Dropped("NOT_SPECIFIED");
    let facts = describer.suppose(&supposed);
    let target = facts.last.route.as_ref().map(|route| route.target);
    let allowed = facts
        .tunnel_if(Passage::CameOut)
        .and_then(|tunnel| tunnel.allowed_ips.as_ref());
    let is_forwarded = facts.server.is_none();
    supposed.end = match () {
        () if allowed.is_some_and(|allowed| allowed.owner.is_none()) => {
            SupposedEnd::RefusedByWireguard
        }
        () if is_forwarded && facts.routing.forwards == Some(false) => {
            SupposedEnd::Dropped("IP_INADDRERRORS")
        }
        () if matches!(target, Some(Target::Missing | Target::Refusing(_))) => {
            SupposedEnd::Dropped("IP_INNOROUTES")
        }
        () if facts.filter.verdict.is_some() => SupposedEnd::Dropped("NETFILTER_DROP"),
        () if facts
            .server
            .as_ref()
            .is_some_and(|server| server.listening().next().is_none()) =>
        {
            SupposedEnd::Dropped("NO_SOCKET")
        }
        () if is_forwarded => SupposedEnd::Silence(Silence::LeftNode),
        () => SupposedEnd::Silence(Silence::Delivered),
    };
    let mut journey = describer.suppose(&supposed);
    let masquerades = |left: &crate::journey::Unmasqueraded| {
        left.rules.iter().any(|nat| {
            nat.fits
                && nat
                    .out_interface
                    .as_ref()
                    .is_none_or(|named| left.to.name.starts_with(named.trim_end_matches('+')))
        })
    };
    journey.nat.unmasqueraded.take_if(|left| masquerades(left));
    let fails = matches!(journey.sign, Sign::Dropped(_)) || journey.nat.unmasqueraded.is_some();
    (journey, fails)
}

/// No step of such a path was seen by the kernel's hooks.
pub fn mark(path: &mut [Step]) {
    for step in path
        .iter_mut()
        .filter(|step| step.evidence == Basis::Observed)
    {
        step.evidence = Basis::Evaluated;
    }
}
