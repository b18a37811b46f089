//! One state of a namespace's rules. Chains and sets are read when a packet first reaches them: a
//! busy node changes its tens of thousands of rules often, and a packet crosses few chains.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use rustc_hash::FxHashMap;

use super::netlink::Netlink;
use super::{ipset, legacy, nft, routing};
use crate::netfilter::eval::{IpsetKey, Link, Routed, Ruleset};
use crate::netfilter::model::*;
use crate::netfilter::parse::{self, nft::SetHeaders};

/// About how many bytes a parsed rule and a set's element take.
const RULE_WEIGHT: usize = 800;
const ELEMENT_WEIGHT: usize = 160;

/// The sockets of one question, and the answers that hold only for its duration. An open socket
/// keeps its namespace alive, so none outlives the question.
pub struct Kernel {
    netfilter: Netlink,
    routing: Netlink,
    links: FxHashMap<u32, Option<Link>>,
    routes: FxHashMap<(IpAddr, u32), Option<Routed>>,
}

#[derive(Clone)]
pub struct Snapshot {
    /// These rules were in force from the first time to the second, at least.
    pub first_seen: Instant,
    pub last_seen: Instant,
    pub generation: Option<u32>,
    legacy: Vec<legacy::Copy>,
    tables: Vec<Contents>,
}

/// A table, and as much of it as has been read.
#[derive(Clone)]
struct Contents {
    table: Arc<Table>,
    legacy: Option<legacy::Copy>,
    /// Each with the time that its counters were read.
    chains: FxHashMap<String, (Arc<Chain>, Instant)>,
    set_headers: Option<Arc<SetHeaders>>,
    sets: FxHashMap<String, Arc<Set>>,
}

impl Default for Kernel {
    fn default() -> Self {
        Self {
            netfilter: Netlink::new(netlink_sys::protocols::NETLINK_NETFILTER),
            routing: Netlink::new(netlink_sys::protocols::NETLINK_ROUTE),
            links: FxHashMap::default(),
            routes: FxHashMap::default(),
        }
    }
}

impl Kernel {
    pub fn generation(&mut self) -> Result<Option<u32>> {
        nft::generation(&mut self.netfilter)
    }
}

impl Contents {
    fn new(table: Table, legacy: Option<legacy::Copy>) -> Self {
        Self {
            table: Arc::new(table),
            legacy,
            chains: FxHashMap::default(),
            set_headers: None,
            sets: FxHashMap::default(),
        }
    }

    fn set_headers(&mut self, kernel: &mut Kernel) -> Result<Arc<SetHeaders>> {
        let headers = match self.set_headers.take() {
            Some(headers) => headers,
            None => Arc::new(nft::set_headers(&mut kernel.netfilter, &self.table)?),
        };
        Ok(Arc::clone(self.set_headers.insert(headers)))
    }
}

impl Snapshot {
    /// Reads the present state. `None` means that it is still `known`, which is told so.
    pub fn read(kernel: &mut Kernel, ipv6: bool, known: Option<&mut Self>) -> Result<Option<Self>> {
        let started = Instant::now();
        let generation = kernel.generation()?;
        let legacy = legacy::tables(ipv6, known.as_ref().map_or(&[], |known| &known.legacy))?;
        let same_table = |a: &legacy::Copy, b: &legacy::Copy| Arc::ptr_eq(&a.table, &b.table);
        let known = match known {
            Some(known)
                if known.generation == generation
                    && known.legacy.len() == legacy.len()
                    && known
                        .legacy
                        .iter()
                        .zip(&legacy)
                        .all(|(a, b)| same_table(a, b)) =>
            {
                (known.last_seen, known.legacy) = (started, legacy);
                return Ok(None);
            }
            other => other.map(|known| &*known),
        };

        let kept = || known.iter().flat_map(|known| &known.tables);
        let mut tables: Vec<_> = match generation {
            None => Vec::new(),
            _ if known.is_some_and(|known| known.generation == generation) => {
                kept().filter(|old| old.legacy.is_none()).cloned().collect()
            }
            _ => nft::tables(&mut kernel.netfilter, ipv6)?
                .into_iter()
                .map(|table| Contents::new(table, None))
                .collect(),
        };
        tables.extend(legacy.iter().map(|copy| {
            let unchanged =
                kept().find(|old| old.legacy.as_ref().is_some_and(|old| same_table(old, copy)));
            unchanged
                .cloned()
                .unwrap_or_else(|| Contents::new(copy.table.table.clone(), Some(copy.clone())))
        }));
        let now = Instant::now();
        Ok(Some(Self {
            first_seen: now,
            last_seen: now,
            generation,
            legacy,
            tables,
        }))
    }

    pub fn has_legacy_tables(&self) -> bool {
        !self.legacy.is_empty()
    }

    /// About how many bytes it holds.
    pub fn weight(&self) -> usize {
        let weigh = |contents: &Contents| {
            let rules: usize = contents
                .chains
                .values()
                .map(|(chain, _)| chain.rules.len() + 1)
                .sum();
            let elements: usize = contents.sets.values().map(|set| set.size()).sum();
            let headers = contents
                .set_headers
                .as_ref()
                .map_or(0, |headers| headers.len());
            rules * RULE_WEIGHT
                + (elements + headers) * ELEMENT_WEIGHT
                + contents.legacy.as_ref().map_or(0, |copy| copy.table.size())
        };
        self.tables.iter().map(weigh).sum()
    }

    /// Forgets what was read from nftables, when some of it may belong to a later generation.
    pub fn forget_nftables(&mut self) {
        for contents in self
            .tables
            .iter_mut()
            .filter(|contents| contents.legacy.is_none())
        {
            *contents = Contents::new(Table::clone(&contents.table), None);
        }
    }

    fn contents(&mut self, table: &Table) -> Result<&mut Contents> {
        let found = self
            .tables
            .iter_mut()
            .find(|contents| std::ptr::eq(&*contents.table, table));
        found.with_context(|| format!("table {} is not in this ruleset", table.name))
    }
}

/// A snapshot being asked a question.
pub struct Reader<'a> {
    snapshot: &'a mut Snapshot,
    kernel: &'a mut Kernel,
    /// What a past snapshot has not read by now is gone.
    is_past: bool,
    /// Whether anything was read from nftables.
    pub fetched: bool,
}

impl<'a> Reader<'a> {
    pub fn present(snapshot: &'a mut Snapshot, kernel: &'a mut Kernel) -> Self {
        Self {
            snapshot,
            kernel,
            is_past: false,
            fetched: false,
        }
    }

    pub fn past(snapshot: &'a mut Snapshot, kernel: &'a mut Kernel) -> Self {
        Self {
            is_past: true,
            ..Self::present(snapshot, kernel)
        }
    }

    /// When a chain's counters were read.
    pub fn counted_at(&mut self, table: &Table, chain: &str) -> Option<Instant> {
        self.snapshot
            .contents(table)
            .ok()?
            .chains
            .get(chain)
            .map(|(_, time)| *time)
    }
}

impl Ruleset for Reader<'_> {
    fn tables(&self) -> Vec<Arc<Table>> {
        self.snapshot
            .tables
            .iter()
            .map(|contents| Arc::clone(&contents.table))
            .collect()
    }

    fn chain(&mut self, table: &Table, name: &str) -> Result<Arc<Chain>> {
        let contents = self.snapshot.contents(table)?;
        if let Some((chain, _)) = contents.chains.get(name) {
            return Ok(Arc::clone(chain));
        }
        let mut names = FxHashMap::default();
        let ipsets = &mut |index| {
            names
                .entry(index)
                .or_insert_with(|| ipset::name(index))
                .clone()
        };
        let (chain, time) = match &contents.legacy {
            Some(copy) => (copy.table.chain(name, ipsets)?, copy.read),
            None if self.is_past => bail!("chain {name} was not read in time"),
            None => {
                self.fetched = true;
                let (sets, time, mut rules) = (
                    contents.set_headers(self.kernel)?,
                    Instant::now(),
                    Vec::new(),
                );
                nft::rules(&mut self.kernel.netfilter, table, Some(name), |rule| {
                    rules.push(parse::nft::rule(table.family, rule, &sets, ipsets))
                })?;
                (Chain::new(name.to_owned(), rules), time)
            }
        };
        let chain = Arc::new(chain);
        contents
            .chains
            .insert(name.to_owned(), (Arc::clone(&chain), time));
        Ok(chain)
    }

    fn set(&mut self, table: &Table, name: &str) -> Result<Arc<Set>> {
        let contents = self.snapshot.contents(table)?;
        if let Some(set) = contents.sets.get(name) {
            return Ok(Arc::clone(set));
        }
        if self.is_past {
            bail!("set {name} was not read in time");
        }
        self.fetched = true;
        let header = contents
            .set_headers(self.kernel)?
            .get(name)
            .with_context(|| format!("set {name} is gone"))?
            .clone();
        let set = Arc::new(Set::new(
            header,
            nft::elements(&mut self.kernel.netfilter, table, name)?,
        ));
        contents.sets.insert(name.to_owned(), Arc::clone(&set));
        Ok(set)
    }

    fn ipset_holds(&mut self, name: &str, ends: &[End], key: &IpsetKey) -> Option<bool> {
        ipset::holds(&mut self.kernel.netfilter, name, ends, key)
    }

    fn link(&mut self, index: u32) -> Option<Link> {
        self.kernel
            .links
            .entry(index)
            .or_insert_with(|| routing::link(&mut self.kernel.routing, index))
            .clone()
    }

    fn route(&mut self, to: IpAddr, mark: u32) -> Option<Routed> {
        *self
            .kernel
            .routes
            .entry((to, mark))
            .or_insert_with(|| routing::route(&mut self.kernel.routing, to, mark))
    }
}
