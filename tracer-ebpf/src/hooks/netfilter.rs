//! Function probes on netfilter. They are attached only while armed; `kernel/probes` says to what.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{kprobe, kretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use tracer_common::actor;

use crate::fields::{ProbeRegs, peek};
use crate::probed;

macro_rules! entries {
    ($($program:ident: $actor:ident, skb in $argument:ident;)+) => {$(
        #[kprobe]
        pub fn $program(context: ProbeContext) -> u32 {
            probed::enter(actor::$actor, ProbeRegs::new(context.as_ptr()).$argument(), 0);
            0
        }
    )+};
}

entries! {
    enter_legacy: LEGACY, skb in second;
    enter_conntrack: CONNTRACK, skb in first;
    enter_confirm: CONFIRM, skb in first;
    enter_nat: NAT, skb in second;
    enter_ipvs: IPVS, skb in second;
}

/// `nft_do_chain(pkt, chain)`. A `struct nft_pktinfo` begins with its `sk_buff`.
#[kprobe]
pub fn enter_nftables(context: ProbeContext) -> u32 {
    let regs = ProbeRegs::new(context.as_ptr());
    probed::enter(actor::NFTABLES, peek(regs.first(), 0), regs.second());
    0
}

#[kretprobe]
pub fn leave_hook(context: RetProbeContext) -> u32 {
    probed::leave(ProbeRegs::new(context.as_ptr()).result() as u32);
    0
}

/// `eval(expr, regs, pkt)` of an expression that can set a verdict.
#[kprobe]
pub fn enter_verdict(context: ProbeContext) -> u32 {
    let regs = ProbeRegs::new(context.as_ptr());
    probed::enter_expression(regs.first(), regs.second());
    0
}

#[kretprobe]
pub fn leave_verdict(_: RetProbeContext) -> u32 {
    probed::leave_expression();
    0
}
