//! The table of lookups that await a reply.
//!
//! A lookup is keyed by its client's address and port and its DNS id. The server is left out, so
//! the key survives DNAT and matches a reply from the wrong address. SNAT gives it further keys.

use aya_ebpf::bindings::{BPF_EXIST, BPF_NOEXIST};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, LruHashMap};
use tracer_common::{Addr, Flow, Pending, TCP};

use crate::fold::mix;
use crate::parse::{Packet, Role};

/// The user side sets the real sizes. Whoever deletes an entry reports its outcome: a reply, a
/// drop, or the user side's sweep for timeouts.
#[map]
static PENDING: HashMap<u64, Pending> = HashMap::with_max_entries(1, 0);

/// To a lookup's key, from its key after SNAT or from that of its fragments. Entries are left to age out.
#[map]
static ALIASES: LruHashMap<u64, u64> = LruHashMap::with_max_entries(1, 0);

/// What tells apart the lookups of one client port.
#[derive(Clone, Copy)]
pub struct Id(pub u64);

impl Id {
    #[inline(always)]
    pub fn of(packet: &Packet) -> Self {
        match packet.role {
            Role::Syn | Role::SynAck | Role::Reset => Self::new(TCP, 1 << 16),
            _ => Self::new(packet.flow.proto, packet.dns.id.into()),
        }
    }

    /// Stands for all the lookups of a TCP connection.
    pub const CONNECTION: Self = Self::new(TCP, 2 << 16);

    #[inline(always)]
    pub const fn new(proto: u8, id: u32) -> Self {
        Self((proto as u64) << 32 | id as u64)
    }

    #[inline(always)]
    fn key(self, client: &Addr, port: u16) -> u64 {
        mix(
            mix(mix(config!(seed), client.0[0]), client.0[1]),
            self.0 << 16 | u64::from(port),
        ) | 1
    }

    #[inline(always)]
    pub fn query_key(self, flow: &Flow) -> u64 {
        self.key(&flow.src, flow.sport)
    }

    #[inline(always)]
    pub fn reply_key(self, flow: &Flow) -> u64 {
        self.key(&flow.dst, flow.dport)
    }
}

#[inline(always)]
pub fn get(key: u64) -> Option<&'static mut Pending> {
    // SAFETY: entries are preallocated, so one that is deleted meanwhile is still valid memory.
    PENDING
        .get_ptr_mut(key)
        .map(|pending| unsafe { &mut *pending })
}

#[inline(always)]
pub fn find(key: u64) -> Option<&'static mut Pending> {
    // SAFETY: the value is copied at once.
    get(key).or_else(|| get(*unsafe { ALIASES.get(key) }?))
}

#[inline(always)]
pub fn insert(pending: &Pending) -> bool {
    PENDING
        .insert(&pending.lookup.key, pending, BPF_NOEXIST.into())
        .is_ok()
}

/// False if there was nothing to replace.
#[inline(always)]
pub fn replace(pending: &Pending) -> bool {
    PENDING
        .insert(&pending.lookup.key, pending, BPF_EXIST.into())
        .is_ok()
}

#[inline(always)]
pub fn alias(key: u64, lookup: u64) {
    if key != lookup {
        let _ = ALIASES.insert(key, lookup, 0);
    }
}

/// Takes a lookup out. False if someone else was first.
#[inline(always)]
pub fn claim(key: u64) -> bool {
    PENDING.remove(key).is_ok()
}
