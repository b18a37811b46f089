//! What the hooks cost, for the user side to keep within a budget.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use tracer_common::{Meter, Metered, TIMED_ONE_IN};

use crate::output::now;

/// A run that seems longer was interrupted.
const LONGEST_NS: u64 = 50_000;

#[map]
static METERS: PerCpuArray<Meter> = PerCpuArray::with_max_entries(Metered::COUNT, 0);

#[inline(always)]
fn meter(which: Metered) -> Option<&'static mut Meter> {
    if matches!(which, Metered::Following) && !enabled!(budget) {
        return None;
    }
    // SAFETY: the memory is this CPU's, and a run that interrupts another spoils only one timing.
    METERS
        .get_ptr_mut(which as u32)
        .map(|meter| unsafe { &mut *meter })
}

/// Counts a run of `work`, and times a few.
#[inline(always)]
pub fn run(which: Metered, work: impl FnOnce()) -> i32 {
    if let Some(meter) = meter(which) {
        meter.runs += 1;
        if meter.runs >= meter.next_timed {
            (meter.next_timed, meter.started) = (meter.runs + TIMED_ONE_IN, now());
        }
    }
    work();
    if let Some(meter) = meter(which)
        && meter.started != 0
    {
        meter.timed_ns += (now() - meter.started).min(LONGEST_NS);
        meter.started = 0;
    }
    0
}
