//! A reply, or an ICMP error, crosses an interface.

use core::mem::offset_of;

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use tracer_common::lookup_flag::*;
use tracer_common::{Flow, Lookup, PACKET_BYTES, Pending, QUERY_BYTES, Reply, kind};

use super::Way;
use crate::fields::{Device, at_most};
use crate::output::{self, Context, now};
use crate::parse::{Packet, Role};
use crate::pending::{self, Id};
use crate::scratch::{self, Scratch};
use crate::words;

const NETKIT: u32 = u32::from_le_bytes(*b"netk");
const DNS_REPLY: u16 = 0x8000;

#[inline(always)]
pub fn seen(context: Context, scratch: &mut Scratch, device: Device, way: Way) {
    let packet = &mut scratch.packet;
    let key = Id::of(packet).reply_key(&packet.flow);
    let Some(pending) = pending::find(key) else {
        return;
    };
    let lookup = &mut pending.lookup;
    let is_message = match packet.role {
        Role::TcpData => packet.read_tcp_dns() == Role::Reply,
        role => role == Role::Reply,
    };
    (lookup.reply_header, lookup.reply_answers) = if is_message {
        (packet.dns.flags, packet.dns.answers)
    } else {
        (DNS_REPLY, 1)
    };
    (lookup.replied, lookup.reply_len) = (now(), packet.data_len);

    let arriving = way == Way::Arriving;
    let home = scratch.pending.lookup.home.netns == lookup.home.netns
        && arriving != lookup.has(FROM_OUTSIDE);
    if !home {
        // A netkit device can redirect a packet while sending it.
        let taken = arriving || device.kind_begins() == NETKIT;
        lookup.flags =
            lookup.flags & !REPLY_TAKEN | REPLY_SEEN | if taken { REPLY_TAKEN } else { 0 };
    } else if !is_from_server(&packet.flow, lookup) {
        lookup.flags = lookup.flags & !REPLY_TAKEN | WRONG_SOURCE;
        (lookup.reply_from, lookup.reply_port) = (packet.flow.src, packet.flow.sport);
    } else {
        let has_question = is_message && packet.dns.questions == 1;
        settle(context, scratch, pending, key, has_question);
    }
}

#[inline(always)]
fn is_from_server(reply: &Flow, lookup: &Lookup) -> bool {
    reply.src == lookup.asked.dst || reply.src == lookup.first_dst || lookup.has(MANY_SERVERS)
}

#[inline(never)]
fn settle(
    context: Context,
    scratch: &mut Scratch,
    pending: &Pending,
    key: u64,
    has_question: bool,
) {
    let (reply, packet) = (&mut scratch.reply, &scratch.packet);
    reply.kind = kind::REPLY;
    words::copy(&mut reply.lookup, &pending.lookup);
    if reply.lookup.has(MANY_SERVERS) {
        words::copy(&mut reply.lookup.asked.dst, &packet.flow.src);
    }
    let into = reply.packet.as_mut_ptr();
    // SAFETY: `packet` has the size of either, and more of the scratch memory follows it.
    unsafe {
        if has_question {
            reply.lookup.captured = packet.payload.copy::<PACKET_BYTES>(packet.at, into);
        } else {
            bpf_probe_read_kernel(
                into.cast(),
                QUERY_BYTES as u32,
                pending.query.as_ptr().cast(),
            );
        }
    }
    if !pending::claim(reply.lookup.key) {
        return;
    }
    scratch.settled_by = key;
    let len = offset_of!(Reply, packet) + at_most::<PACKET_BYTES>(reply.lookup.captured.into());
    if !output::send(context, reply, len) {
        scratch::count(scratch.slot, |counters| counters.replies_lost += 1);
    }
}

/// Notes an error on the lookup whose query it quotes.
#[inline(never)]
pub fn icmp_error(packet: &mut Packet) {
    let (from, icmp_type, icmp_code) = (packet.flow.src, packet.icmp_type, packet.icmp_code);
    if !packet.parse(packet.data_at) || !matches!(packet.role, Role::Query | Role::Syn) {
        return;
    }
    let Some(Pending { lookup, .. }) = pending::find(Id::of(packet).query_key(&packet.flow)) else {
        return;
    };
    // NAT rewrites the error on its way back; the first sighting is the truest.
    if !lookup.has(ICMP_ERROR | WRONG_SOURCE) {
        lookup.flags |= ICMP_ERROR;
        (lookup.reply_from, lookup.icmp_type, lookup.icmp_code) = (from, icmp_type, icmp_code);
    }
}
