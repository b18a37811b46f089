//! Following queries and TCP handshakes from interface to interface.

mod query;
mod reply;

use crate::fields::{Device, Skb};
use crate::output::Context;
use crate::parse::Role;
use crate::scope::{is_traced, is_watched};
use crate::scratch::Scratch;

/// The longest TCP segment that is taken for a query whose port NAT has changed.
const SHORT_SEGMENT: u32 = 512;

/// How a packet meets an interface.
#[derive(Clone, Copy, PartialEq)]
#[repr(u64)]
pub enum Way {
    Leaving,
    Arriving,
    /// It waits for its next hop's link address.
    Queued,
}

/// Looks at a packet whose IP header is at `start`. Most are of no interest, and end here.
#[inline(always)]
pub fn sighting(
    context: Context,
    scratch: &mut Scratch,
    skb: Skb,
    device: Device,
    start: u64,
    way: Way,
) {
    scratch.packet.payload.set(skb, start);
    if scratch.packet.parse(0) && scratch.packet.role != Role::Other {
        examine(context, scratch, skb, device, way);
    }
}

#[inline(always)]
fn examine(context: Context, scratch: &mut Scratch, skb: Skb, device: Device, way: Way) {
    let packet = &scratch.packet;
    let is_query = match packet.role {
        Role::Query | Role::Syn => true,
        Role::Reply | Role::SynReply | Role::IcmpError => false,
        Role::TcpData if is_watched(packet.flow.dport) => true,
        Role::TcpData if is_watched(packet.flow.sport) => false,
        Role::TcpData if packet.data_len <= SHORT_SEGMENT => true,
        _ => return,
    };
    let Some(net) = device.net() else { return };
    // The new entry's `home` holds the place for both.
    let place = &mut scratch.pending.lookup.home;
    device.locate(net, place);
    if !is_traced(place, &mut scratch.traced) {
        return;
    }
    if is_query {
        query::seen(scratch, skb, way);
    } else if way == Way::Queued {
        // A reply counts once it moves.
    } else if scratch.packet.role != Role::IcmpError {
        reply::seen(context, scratch, device, way);
    } else if way == Way::Arriving {
        reply::icmp_error(&mut scratch.packet);
    }
}
