//! `consume_skb`: WireGuard frees a packet whose source AllowedIPs refuses as if it were delivered.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use tracer_common::{Slot, failure_flag};

use super::drop::dropped;
use crate::fields::{Skb, Typed};
use crate::scope::ARPHRD_NONE;
use crate::scratch;

const WIREGUARD: u32 = u32::from_le_bytes(*b"wire");

#[btf_tracepoint(function = "consume_skb")]
pub fn on_consume(context: BtfTracePointContext) -> i32 {
    let Some(skb) = Typed::new(context.arg(0)).map(Skb) else {
        return 0;
    };
    // Decryption clears the input interface and vouches for the checksum. Had the packet gone on
    // into the stack, the input interface would be set again.
    if skb.iif() != 0 || !skb.checksum_is_unnecessary() || !skb.is_ip() || skb.dst().is_some() {
        return 0;
    }
    let Some((device, _)) = skb.device() else {
        return 0;
    };
    if device.hardware() != ARPHRD_NONE {
        return 0;
    }
    if device.kind_begins() == WIREGUARD {
        scratch::with(Slot::Consume, |scratch| {
            let failure = &mut scratch.failure;
            (failure.location, failure.reason, failure.flags) =
                (0, 0, failure_flag::WIREGUARD_REFUSED);
            dropped(context.as_ptr(), scratch, skb, 0);
        });
    }
    0
}
