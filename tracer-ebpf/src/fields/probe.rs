//! The registers that a function probe is given.

use core::ffi::c_void;

use super::peek;

/// Read through a helper: the verifier allows no computed offset into a program's context.
#[derive(Clone, Copy)]
pub struct ProbeRegs(u64);

impl ProbeRegs {
    #[inline(always)]
    pub fn new(context: *mut c_void) -> Self {
        Self(context as u64)
    }

    #[inline(always)]
    pub fn first(self) -> u64 {
        peek(self.0, offset!(probe_arg0))
    }

    #[inline(always)]
    pub fn second(self) -> u64 {
        peek(self.0, offset!(regs_arg1))
    }

    #[inline(always)]
    pub fn result(self) -> u64 {
        peek(self.0, offset!(probe_result))
    }
}
