//! A query or SYN crosses an interface.

use tracer_common::lookup_flag::*;
use tracer_common::{Lookup, QUERY_BYTES, tunnel};

use super::Way;
use crate::fields::Skb;
use crate::output::now;
use crate::parse::Role;
use crate::pending::{self, Id};
use crate::scope::is_watched;
use crate::scratch::{self, Scratch};
use crate::words;
use crate::{conntrack, sender};

/// A copy that passes the first interface again sooner than this is no retry by the client.
const RESEND_NS: u64 = 100_000_000;

#[inline(always)]
pub fn seen(scratch: &mut Scratch, skb: Skb, way: Way) {
    let id = Id::of(&scratch.packet);
    let key = id.query_key(&scratch.packet.flow);
    let same_skb = scratch.recent_skb == skb.address() && scratch.recent_id == id.0;
    // What leaves straight from a socket has no alias, or has a conntrack entry to stand for it.
    let is_fresh = way != Way::Arriving
        && !same_skb
        && skb.iif() == 0
        && scratch.packet.outer.tunnel == tunnel::NONE;
    let lookup = match if is_fresh {
        pending::get(key)
    } else {
        pending::find(key)
    } {
        Some(pending) => Some(&mut pending.lookup),
        None => after_snat(scratch, skb, key, same_skb && way == Way::Leaving),
    };
    let followed = match lookup {
        Some(lookup) => {
            advance(scratch, lookup, skb, way);
            lookup.key
        }
        None if is_new_lookup(scratch) => {
            begin(scratch, skb, way, key, same_skb && way == Way::Arriving)
        }
        None => {
            // Buffers are reused at once, and all SYNs have the same id.
            scratch.recent_skb = 0;
            return;
        }
    };
    (scratch.recent_skb, scratch.recent_id, scratch.recent_lookup) =
        (skb.address(), id.0, followed);
}

/// Finds the lookup of a query whose source has just been rewritten. Either way, leaves its
/// addresses before NAT in the new entry's `asked`.
#[inline(always)]
fn after_snat(
    scratch: &mut Scratch,
    skb: Skb,
    key: u64,
    same_skb: bool,
) -> Option<&'static mut Lookup> {
    let asked = &mut scratch.pending.lookup.asked;
    words::copy(asked, &scratch.packet.flow);
    // In a tunnel, the conntrack entry is the outer packet's.
    let pending = if scratch.packet.outer.tunnel == tunnel::NONE && conntrack::undo_nat(skb, asked)
    {
        pending::find(Id::of(&scratch.packet).query_key(asked))
    } else if same_skb && skb.iif() != 0 {
        // NAT by a BPF program leaves no entry, but forwards the same buffer on the same CPU.
        pending::get(scratch.recent_lookup)
    } else {
        None
    }?;
    pending::alias(key, pending.lookup.key);
    Some(&mut pending.lookup)
}

#[inline(always)]
fn is_new_lookup(scratch: &mut Scratch) -> bool {
    let packet = &mut scratch.packet;
    (is_watched(packet.flow.dport) | is_watched(scratch.pending.lookup.asked.dport))
        && !packet.flow.dst.is_group()
        && (packet.role != Role::TcpData || packet.read_tcp_dns() == Role::Query)
}

#[inline(always)]
fn advance(scratch: &Scratch, lookup: &mut Lookup, skb: Skb, way: Way) {
    let (place, packet) = (&scratch.pending.lookup.home, &scratch.packet);
    let arriving = way == Way::Arriving;
    // A bridge floods frames to hosts that they are not for: such a copy has arrived nowhere.
    if way == Way::Queued || arriving && skb.pkt_type() == Skb::PACKET_OTHERHOST && skb.is_cloned()
    {
        return;
    }
    if place.netns == lookup.home.netns && arriving == lookup.has(FROM_OUTSIDE) {
        if packet.flow.dst != lookup.first_dst {
            lookup.flags |= MANY_SERVERS;
        }
        if place.ifindex == lookup.home.ifindex
            && !lookup.has(QUEUED)
            && now() - lookup.started > RESEND_NS
        {
            lookup.flags |= RESENT;
        }
    }
    lookup.flags = lookup.flags & !(ARRIVED | QUEUED) | if arriving { ARRIVED } else { 0 };
    if packet.flow.dst != lookup.latest.dst && !lookup.has(MANY_SERVERS) {
        words::copy(&mut lookup.translated_in, &lookup.last);
    }
    lookup.mark = skb.mark();
    words::copy(&mut lookup.last, place);
    words::copy(&mut lookup.latest, &packet.flow);
    // Once unwrapped on this node, it keeps the outer packet that brought it.
    if packet.outer.tunnel != tunnel::NONE {
        words::copy(&mut lookup.outer, &packet.outer);
    }
}

/// Starts following, and returns the lookup's key, or zero if there is no room.
#[inline(always)]
fn begin(scratch: &mut Scratch, skb: Skb, way: Way, wire_key: u64, counted: bool) -> u64 {
    let (lookup, packet) = (&mut scratch.pending.lookup, &scratch.packet);
    lookup.key = Id::of(packet).query_key(&lookup.asked);
    (lookup.started, lookup.mark) = (now(), skb.mark());
    words::copy(&mut lookup.last, &lookup.home);
    words::copy(&mut lookup.translated_in, &lookup.home);
    words::copy(&mut lookup.latest, &packet.flow);
    words::copy(&mut lookup.outer, &packet.outer);
    lookup.first_dst = packet.flow.dst;
    lookup.flags = match way {
        Way::Leaving => 0,
        Way::Arriving => FROM_OUTSIDE | ARRIVED,
        Way::Queued => QUEUED,
    } | if packet.role == Role::Syn {
        HANDSHAKE
    } else {
        0
    };
    if way != Way::Arriving && sender::is_current(skb) {
        sender::describe_current(
            &mut lookup.sender,
            &mut scratch.named_cgroups,
            &mut scratch.cgroup,
        );
    } else {
        words::clear(&mut lookup.sender);
    }
    // SAFETY: `query` has that size, and more of the scratch memory follows it.
    lookup.captured = unsafe {
        packet
            .payload
            .copy::<QUERY_BYTES>(packet.at, scratch.pending.query.as_mut_ptr())
    };
    if pending::insert(&scratch.pending) {
        pending::alias(wire_key, scratch.pending.lookup.key);
        return scratch.pending.lookup.key;
    }
    // The same query turns up at each interface on its way; count it at the first only.
    if !counted && (way != Way::Leaving || skb.iif() == 0) {
        scratch::count(scratch.slot, |counters| counters.not_followed += 1);
    }
    0
}
