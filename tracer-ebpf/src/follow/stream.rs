//! What befalls a whole TCP connection. The user side's sweep applies it to the queries that wait.

use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use tracer_common::lookup_flag::FROM_OUTSIDE;
use tracer_common::{Flow, Lookup, Stream};

use crate::output::now;
use crate::pending::Id;

/// By the client's address and port as first seen. Entries are left to age out.
#[map]
static STREAMS: LruHashMap<u64, Stream> = LruHashMap::with_max_entries(4096, 0);

#[inline(always)]
fn get(key: u64) -> Option<&'static mut Stream> {
    // SAFETY: entries are preallocated, so one that is evicted meanwhile is still valid memory.
    STREAMS
        .get_ptr_mut(key)
        .map(|stream| unsafe { &mut *stream })
}

#[inline(never)]
pub fn open(lookup: &Lookup) {
    let (netns, from_outside) = (lookup.home.netns, lookup.has(FROM_OUTSIDE).into());
    if let Some(stream) = get(lookup.stream) {
        (stream.netns, stream.from_outside) = (netns, from_outside);
    } else {
        let stream = Stream {
            reset: 0,
            unread: 0,
            netns,
            from_outside,
        };
        let _ = STREAMS.insert(lookup.stream, &stream, 0);
    }
}

#[inline(always)]
pub fn key_of_reply(flow: &Flow) -> u64 {
    Id::CONNECTION.reply_key(flow)
}

/// A server's reset crosses an interface in `netns`.
#[inline(never)]
pub fn reset(flow: &Flow, netns: u32, arriving: bool) {
    if let Some(stream) = get(key_of_reply(flow))
        && stream.netns == netns
        && arriving != (stream.from_outside != 0)
    {
        stream.reset = now();
    }
}

/// Data passed or died that may have held a message.
#[inline(never)]
pub fn note_unread(key: u64) {
    if let Some(stream) = get(key) {
        stream.unread = now();
    }
}
