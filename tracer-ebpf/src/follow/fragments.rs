//! Datagrams in fragments. Only the first has ports and a DNS header.

use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;

use crate::fold::{digest, mix};
use crate::parse::Packet;

#[repr(C)]
#[derive(Clone, Copy)]
struct Progress {
    passed: u32,
    /// Zero until the last fragment has passed, which need not be the last to pass.
    whole: u32,
}

/// By datagram and interface.
#[map]
static FRAGMENTS: LruHashMap<u64, Progress> = LruHashMap::with_max_entries(1024, 0);

/// The alias by which the fragments of a reply find its lookup.
#[inline(always)]
pub fn reply_key(packet: &Packet) -> u64 {
    let ends = mix(config!(seed) ^ digest(&packet.flow.src), 0) ^ digest(&packet.flow.dst);
    mix(ends, packet.fragment.id.into()) | 3
}

#[inline(always)]
pub fn query_key(packet: &Packet) -> u64 {
    reply_key(packet) ^ 2
}

/// Counts a fragment at `crossing`, and says whether all of its datagram has now passed there.
#[inline(never)]
pub fn completes(packet: &Packet, crossing: u64) -> bool {
    let (key, fragment) = (mix(reply_key(packet), crossing), &packet.fragment);
    // SAFETY: the value is copied at once.
    let earlier = unsafe { FRAGMENTS.get(key) }.copied();
    let (passed, whole) = earlier.map_or((0, 0), |earlier| (earlier.passed, earlier.whole));
    let progress = Progress {
        passed: passed + fragment.len(),
        whole: if fragment.is_last() {
            fragment.offset() + fragment.len()
        } else {
            whole
        },
    };
    let is_complete = progress.whole != 0 && progress.passed >= progress.whole;
    if is_complete {
        let _ = FRAGMENTS.remove(key);
    } else {
        let _ = FRAGMENTS.insert(key, progress, 0);
    }
    is_complete
}
