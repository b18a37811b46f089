//! Learns, once, how to get from a `struct page` to the bytes that it describes.
//!
//! No helper reads paged packet data in a tracing program, and the two base addresses that the
//! kernel uses are randomised and often not exported. But both are aligned to a gigabyte. So the
//! user side fills a Unix socket's pages with a known word and closes it, and this program looks
//! for that word at the one possible place in each gigabyte around the buffer.

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use tracer_common::control;

use crate::fields::{Skb, Typed, peek};
use crate::settings::CONTROL;

const GIGABYTE: u64 = 1 << 30;

#[btf_tracepoint(function = "kfree_skb")]
pub fn calibrate(context: BtfTracePointContext) -> i32 {
    let word = config!(seed);
    let Some(skb) = Typed::new(context.arg(0)).map(Skb) else {
        return 0;
    };
    if skb.paged_len() == 0 || peek::<u64>(skb.data(), 0) != word {
        return 0;
    }
    let Some(frag) = Skb::frag(skb.shared_info(), 0) else {
        return 0;
    };
    let shifted = (frag.page << config!(page_shift)).wrapping_add(frag.offset.into());
    let nearest = skb.data().wrapping_sub(shifted) & !(GIGABYTE - 1);
    for step in 0..u64::from(config!(calibration_steps)) {
        let distance = step.div_ceil(2) * GIGABYTE;
        let base = if step % 2 == 1 {
            nearest.wrapping_add(distance)
        } else {
            nearest.wrapping_sub(distance)
        };
        if peek::<u64>(shifted.wrapping_add(base), 0) == word {
            let _ = CONTROL.set(control::PAGE_BASE, base, 0);
            break;
        }
    }
    0
}
