//! What is known of a drop in netfilter: what the probes saw, and which rules were in force.

use bytemuck::{Pod, Zeroable};

/// The values of [`ProbeReport::actor`].
pub mod actor {
    pub const NONE: u32 = 0;
    pub const NFTABLES: u32 = 1;
    pub const LEGACY: u32 = 2;
    pub const CONNTRACK: u32 = 3;
    pub const CONFIRM: u32 = 4;
    pub const NAT: u32 = 5;
    pub const IPVS: u32 = 6;
}

/// A rule dropped the packet, but its handle could not be found.
pub const UNKNOWN_RULE: u64 = u64::MAX;

/// The part of netfilter that dropped a packet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ProbeReport {
    pub actor: u32,
    /// Whether its function returned `NF_DROP`. If not, it was still running when the packet was freed.
    pub returned: u32,
    /// For nftables, handles: of the table, the base chain, and the rule or zero.
    pub table: u64,
    pub chain: u64,
    pub rule: u64,
}

/// Whether the probes are armed, and where nftables keeps things. It is a map's value, not a
/// constant: nftables may be a module that is loaded after tracing has begun.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ProbeState {
    /// Set only while all are attached: some of them alone would tell half the story.
    pub armed: u32,
    pub chain_table: u32,
    pub chain_handle: u32,
    pub table_handle: u32,
    pub ops_size: u32,
    /// Bit positions in the word that comes just before a rule's expressions.
    pub rule_length_bit: u32,
    pub rule_handle_bit: u32,
}

/// Which of a namespace's nftables rulesets was in force. A field that the kernel lacks is zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct NftGeneration {
    /// `base_seq`, which starts at 1.
    pub number: u32,
    /// One more than `gencursor`.
    pub cursor: u32,
}
