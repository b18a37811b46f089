//! A packet's conntrack entry.

use tracer_common::{ABSENT, Addr, Conntrack, Flow};

use crate::fields::{Skb, peek};

const INFO_MASK: u64 = 7;
const IP_CT_IS_REPLY: u64 = 3;
const IPS_NAT_MASK: u32 = 0x30;
/// A template only carries settings from the raw table; it has no addresses.
const IPS_TEMPLATE: u32 = 1 << 11;
const AF_INET: u16 = 2;

/// `struct nf_conntrack_tuple`, unchanged since 2.6.
#[repr(C)]
#[derive(Clone, Copy)]
struct Tuple {
    src: [u32; 4],
    sport: u16,
    family: u16,
    dst: [u32; 4],
    dport: u16,
    proto: u8,
    direction: u8,
}

/// The entry's address and status bits.
#[inline(always)]
fn entry(nfct: u64) -> Option<(u64, u32)> {
    let entry = nfct & !INFO_MASK;
    if entry == 0 || offset!(ct_status) == ABSENT {
        return None;
    }
    let status = peek(entry, offset!(ct_status));
    (status & IPS_TEMPLATE == 0).then_some((entry, status))
}

#[inline(never)]
fn read_tuple(entry: u64, direction: u32, flow: &mut Flow) {
    let tuple: Tuple = peek(
        entry,
        offset!(ct_tuples) + direction * offset!(ct_tuple_stride) + offset!(ct_tuple),
    );
    let address = |words: [u32; 4]| match tuple.family {
        AF_INET => Addr::v4(words[0]),
        _ => Addr([0, 2].map(|i| u64::from(words[i]) | u64::from(words[i + 1]) << 32)),
    };
    flow.src = address(tuple.src);
    flow.dst = address(tuple.dst);
    flow.sport = u16::from_be(tuple.sport);
    flow.dport = u16::from_be(tuple.dport);
    flow.proto = tuple.proto;
}

/// Overwrites `flow` with the packet's addresses before NAT in this namespace, if there was any.
#[inline(always)]
pub fn undo_nat(skb: Skb, flow: &mut Flow) -> bool {
    let nfct = skb.nfct();
    match entry(nfct) {
        Some((entry, status)) if status & IPS_NAT_MASK != 0 => {
            read_tuple(entry, (nfct & INFO_MASK >= IP_CT_IS_REPLY).into(), flow);
            true
        }
        _ => false,
    }
}

#[inline(always)]
pub fn describe(skb: Skb, conntrack: &mut Conntrack) {
    let nfct = skb.nfct();
    conntrack.info = (nfct & INFO_MASK) as u32;
    conntrack.present = 0;
    let Some((entry, status)) = entry(nfct) else {
        return;
    };
    conntrack.present = 1;
    conntrack.status = status;
    conntrack.mark = if offset!(ct_mark) == ABSENT {
        0
    } else {
        peek(entry, offset!(ct_mark))
    };
    read_tuple(entry, 0, &mut conntrack.original);
    read_tuple(entry, 1, &mut conntrack.reply);
}
