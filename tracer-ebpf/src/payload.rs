//! Reading a packet's bytes, whether they are linear or in pages.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use tracer_common::control;

use crate::fields::{Skb, at_most};
use crate::settings::controlled;

/// How many page fragments are read. A DNS message that is scattered further is cut short.
const FRAGS: u32 = 2;

/// A packet from its outermost IP header on.
#[repr(C)]
pub struct Payload {
    start: u64,
    linear: u64,
    shared_info: u64,
    pub len: u64,
}

/// Room for `N` bytes, and as many again: the verifier cannot tell that a variable offset and a
/// variable length stay within `N` together.
#[repr(C, align(8))]
pub struct Padded<const N: usize> {
    pub bytes: [u8; N],
    _slack: [u8; N],
}

impl Payload {
    #[inline(always)]
    pub fn set(&mut self, skb: Skb, start: u64) {
        let paged = skb.paged_len();
        self.start = start;
        self.linear = skb.tail().saturating_sub(start);
        self.len = self.linear + u64::from(paged);
        self.shared_info = if paged == 0 { 0 } else { skb.shared_info() };
    }

    /// Fills `into` from offset `at`. What lies past the packet's end is left-over memory.
    #[inline(always)]
    pub fn window<const N: usize>(&self, at: u32, into: &mut Padded<N>) {
        if self.shared_info == 0 || u64::from(at) + N as u64 <= self.linear {
            self.linear_window(at, into);
        } else {
            // SAFETY: `Padded` has the slack.
            unsafe { self.copy::<N>(at, (&raw mut *into).cast()) };
        }
    }

    #[inline(always)]
    pub fn linear_window<const N: usize>(&self, at: u32, into: &mut Padded<N>) {
        // SAFETY: the destination holds `N` bytes.
        unsafe { read(into.bytes.as_mut_ptr(), N, self.start + u64::from(at)) };
    }

    /// # Safety
    /// `len` bytes at `into` must be writable.
    #[inline(always)]
    pub unsafe fn copy_linear(&self, at: u32, len: usize, into: *mut u8) {
        // SAFETY: the caller's promise holds.
        unsafe { read(into, len, self.start + u64::from(at)) };
    }

    /// Copies up to `N` bytes from offset `at`, and returns how many.
    ///
    /// # Safety
    /// `N` bytes at `into` must be writable, and `N` more must lie in the same map value.
    #[inline(always)]
    pub unsafe fn copy<const N: usize>(&self, at: u32, into: *mut u8) -> u32 {
        let at = u64::from(at);
        let done = at_most::<N>(self.linear.saturating_sub(at));
        // SAFETY: `done` is at most `N`.
        unsafe { read(into, done, self.start + at) };
        if self.shared_info == 0 {
            return done as u32;
        }
        // SAFETY: the caller's promise holds.
        unsafe { self.copy_pages::<N>(at, into, done) }
    }

    /// Goes on after `done` linear bytes.
    #[inline(never)]
    unsafe fn copy_pages<const N: usize>(&self, at: u64, into: *mut u8, mut done: usize) -> u32 {
        let page_base = controlled(control::PAGE_BASE);
        let mut skip = at.saturating_sub(self.linear);
        for index in 0..FRAGS {
            let Some(frag) = Skb::frag(self.shared_info, index) else {
                break;
            };
            // The low bit marks device memory, which the CPU cannot read.
            if page_base == 0 || frag.page & 1 != 0 {
                break;
            }
            let data =
                (frag.page << config!(page_shift)).wrapping_add(page_base) + u64::from(frag.offset);
            let len = at_most::<N>(
                u64::from(frag.len)
                    .saturating_sub(skip)
                    .min((N - done) as u64),
            );
            // SAFETY: `done + len` is at most `N`.
            unsafe { read(into.add(done), len, data + skip) };
            done = at_most::<N>((done + len) as u64);
            skip = skip.saturating_sub(frag.len.into());
        }
        done as u32
    }
}

#[inline(always)]
unsafe fn read(into: *mut u8, len: usize, from: u64) {
    // SAFETY: the caller vouches for the destination; the helper survives a bad source.
    unsafe { bpf_probe_read_kernel(into.cast(), len as u32, from as _) };
}
