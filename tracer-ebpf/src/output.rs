//! The way to the user side.

use core::ffi::c_void;

use aya_ebpf::bindings::BPF_F_CURRENT_CPU;
use aya_ebpf::helpers::generated::{bpf_ktime_get_ns, bpf_perf_event_output, bpf_ringbuf_output};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{PerfEventByteArray, RingBuf};

/// The user side sets the real size.
#[map]
static RING: RingBuf = RingBuf::with_byte_size(4096, 0);

#[map]
static PERF: PerfEventByteArray = PerfEventByteArray::new(0);

/// A program's context, which the perf and stack helpers need.
pub type Context = *mut c_void;

/// Sends the first `len` bytes of `event`. False if there was no room.
///
/// aya's wrapper for perf output drops the result, which exact loss counts need.
#[inline(always)]
pub fn send<T>(context: Context, event: &T, len: usize) -> bool {
    let data = (&raw const *event).cast_mut().cast();
    // SAFETY: each static is its map's definition, and the verifier checks `len` against `event`.
    let result = unsafe {
        if enabled!(perf) {
            let map = (&raw const PERF).cast_mut().cast();
            bpf_perf_event_output(context, map, BPF_F_CURRENT_CPU, data, len as u64)
        } else {
            bpf_ringbuf_output((&raw const RING).cast_mut().cast(), data, len as u64, 0)
        }
    };
    result == 0
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_ktime_get_ns() }
}
