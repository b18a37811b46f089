//! Follows a packet into netfilter's functions, to tell the drop hook which of them refused it.
//!
//! The functions nest: NAT calls nftables, and a reject sends its own packet through the hooks
//! before it returns. So each CPU has a small stack. It is a ring, which rights itself after a
//! missed return. A task that is preempted or moved loses its report, and never gets another's.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray};
use tracer_common::{Failure, NftGeneration, ProbeReport, ProbeState, UNKNOWN_RULE, actor};

use crate::fields::{Device, Net, Skb, peek};
use crate::output::now;

const DEPTH: u32 = 8;
/// A refused packet is freed at once. Any older refusal was of another packet at the same address.
const FRESH_NS: u64 = 100_000_000;
const NF_DROP: u32 = 0;
const NF_VERDICT_MASK: u32 = 0xff;

#[repr(C)]
#[derive(Clone, Copy)]
struct Call {
    skb: u64,
    task: u64,
    actor: u64,
    /// For nftables: the base chain, the expression being run and its registers, and the handle of
    /// the rule that dropped.
    chain: u64,
    expression: u64,
    registers: u64,
    rule: u64,
}

#[repr(C)]
struct Calls {
    depth: u64,
    refused_at: u64,
    refused: Call,
}

#[map]
static NF_CALLS: PerCpuArray<Calls> = PerCpuArray::with_max_entries(1, 0);

#[map]
static NF_STACK: PerCpuArray<Call> = PerCpuArray::with_max_entries(DEPTH, 0);

#[map]
static PROBE_STATE: Array<ProbeState> = Array::with_max_entries(1, 0);

#[inline(always)]
fn calls() -> Option<&'static mut Calls> {
    // SAFETY: the memory is this CPU's, and what interrupts leaves the depth as it found it.
    NF_CALLS.get_ptr_mut(0).map(|calls| unsafe { &mut *calls })
}

#[inline(always)]
fn top(calls: &Calls) -> Option<&'static mut Call> {
    // SAFETY: as above.
    NF_STACK
        .get_ptr_mut(calls.depth as u32 % DEPTH)
        .map(|call| unsafe { &mut *call })
}

/// The innermost call, if it is this task's.
#[inline(always)]
fn current(calls: &Calls) -> Option<&'static mut Call> {
    top(calls).filter(|call| call.skb != 0 && call.task == bpf_get_current_pid_tgid())
}

#[inline(always)]
pub fn enter(actor: u32, skb: u64, chain: u64) -> Option<()> {
    let calls = calls()?;
    calls.depth += 1;
    let task = bpf_get_current_pid_tgid();
    *top(calls)? = Call {
        skb,
        task,
        actor: actor.into(),
        chain,
        expression: 0,
        registers: 0,
        rule: 0,
    };
    Some(())
}

#[inline(always)]
pub fn leave(verdict: u32) -> Option<()> {
    let calls = calls()?;
    let call = current(calls)?;
    // NAT passes on the verdict of its chain, which says more.
    let passed_on = call.actor == u64::from(actor::NAT) && calls.refused.skb == call.skb;
    if verdict & NF_VERDICT_MASK == NF_DROP && !passed_on {
        (calls.refused, calls.refused_at) = (*call, now());
    }
    call.skb = 0;
    calls.depth -= 1;
    Some(())
}

#[inline(always)]
pub fn enter_expression(expression: u64, registers: u64) -> Option<()> {
    let call = current(calls()?)?;
    (call.expression, call.registers) = (expression, registers);
    Some(())
}

#[inline(always)]
pub fn leave_expression() -> Option<()> {
    let call = current(calls()?)?;
    // The verdict is the first register. nftables' own codes are small negative numbers.
    if call.registers != 0 && peek::<u32>(call.registers, 0) & NF_VERDICT_MASK == NF_DROP {
        call.rule = handle_of(call.expression, PROBE_STATE.get(0)?);
    }
    call.registers = 0;
    Some(())
}

/// The handle of the rule that ends with this expression. An expression has no pointer to its rule,
/// so this looks back for the rule's header: a word with the length from there to here, followed by
/// the first expression's pointer to its operations.
#[inline(always)]
fn handle_of(expression: u64, layout: &ProbeState) -> u64 {
    const MAX_LENGTH: u64 = 0xfff;
    const HANDLE_MASK: u64 = (1 << 42) - 1;
    let size = u64::from(peek::<u32>(peek(expression, 0), layout.ops_size));
    let mut following: u64 = peek(expression, 0);
    for words in 0..=MAX_LENGTH / 8 {
        let word: u64 = peek(expression - 8 - words * 8, 0);
        let length = word >> (layout.rule_length_bit & 63) & MAX_LENGTH;
        if (length ^ (words * 8 + size)) | word >> 57 | !following >> 56 == 0 {
            return word >> (layout.rule_handle_bit & 63) & HANDLE_MASK;
        }
        following = word;
    }
    UNKNOWN_RULE
}

/// Says which rules were in force for a packet that is being freed, and who refused it.
#[inline(never)]
pub fn describe(skb: Skb, failure: &mut Failure) {
    // A packet in a hook has a device or a route.
    let net = match (skb.device(), skb.dst()) {
        (Some((_, net)), _) => net.address(),
        (None, dst) => dst.map_or(0, |dst| Device::net_at(dst.device())),
    };
    failure.nft_generation = if net == 0 {
        NftGeneration::default()
    } else {
        Net::nft_generation_at(net)
    };
    failure.probed.actor = actor::NONE;
    if enabled!(probes) {
        report(skb.address(), &mut failure.probed);
    }
}

/// A refusal outlives its packet, whose address is soon another's. So a packet that is freed
/// unreported must take its refusal with it.
#[inline(always)]
pub fn forget(skb: Skb) {
    if enabled!(probes)
        && armed().is_some()
        && let Some(calls) = calls()
        && calls.refused.skb == skb.address()
    {
        calls.refused.skb = 0;
    }
}

#[inline(always)]
fn armed() -> Option<&'static ProbeState> {
    PROBE_STATE.get(0).filter(|state| state.armed != 0)
}

#[inline(always)]
fn report(skb: u64, into: &mut ProbeReport) {
    let (Some(layout), Some(calls)) = (armed(), calls()) else {
        return;
    };
    let call = if calls.refused.skb == skb {
        into.returned = 1;
        (now() - calls.refused_at < FRESH_NS).then_some(&mut calls.refused)
    } else {
        into.returned = 0;
        current(calls).filter(|call| call.skb == skb)
    };
    let Some(call) = call else { return };
    (into.actor, into.rule) = (call.actor as u32, call.rule);
    if into.actor == actor::NFTABLES {
        into.chain = peek(call.chain, layout.chain_handle);
        into.table = peek(peek(call.chain, layout.chain_table), layout.table_handle);
    }
}
