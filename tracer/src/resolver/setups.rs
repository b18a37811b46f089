//! Each client's `resolv.conf` and library. They are read when its lookup first looks troubled, and
//! remembered, since a program that fails is often gone before it can be asked.

use std::io::ErrorKind;
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;
use tracer_common::Sender;

use super::{Library, ResolvConf};
use crate::kernel::clock;
use crate::node::processes;

const SECOND: u64 = 1_000_000_000;
const LONGEST_FILE: u64 = 16 << 10;
const MOST_REMEMBERED: usize = 512;

/// How one program looks names up.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setup {
    pub conf: Option<Arc<ResolvConf>>,
    pub library: Option<Library>,
}

impl Setup {
    pub fn of_process(pid: u32) -> Self {
        let by_name = processes::name(pid).and_then(|name| Library::of_program(&name));
        Self {
            conf: read_conf(pid),
            library: by_name.or_else(|| Library::of_process(pid)),
        }
    }
}

fn read_conf(pid: u32) -> Option<Arc<ResolvConf>> {
    let text = match processes::file(pid, "etc/resolv.conf", LONGEST_FILE) {
        Ok(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned()),
        // A process that has ended gives the same error as a missing file.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            processes::mount_namespace(pid)?;
            None
        }
        Err(_) => return None,
    };
    Some(Arc::new(ResolvConf::parse(text.as_deref())))
}

/// Mount namespaces' inodes are soon reused, so the cgroup is part of the key.
type Key = (u32, [u64; 2], [u64; 2]);

#[derive(Default)]
struct Memory {
    /// With when it was last read, or tried.
    known: FxHashMap<Key, (Setup, u64)>,
    /// A process of each mount namespace, and when they were listed.
    residents: (FxHashMap<u32, u32>, u64),
    /// A process that asks in another's name, and the other's setup.
    stand_in: Option<(u32, Setup)>,
}

/// Shared by the thread that captures and the one that describes.
#[derive(Clone, Default)]
pub struct Setups(Arc<Mutex<Memory>>);

impl Setups {
    /// From now on, the process `pid` counts as having this setup.
    pub fn stand_in(&self, pid: u32, setup: Setup) {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .stand_in = Some((pid, setup));
    }

    /// Reads at most once a second for each program.
    pub fn of(&self, sender: &Sender) -> Setup {
        if sender.global_pid == 0 {
            return Setup::default();
        }
        let mut memory = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, setup)) = memory
            .stand_in
            .as_ref()
            .filter(|(pid, _)| *pid == sender.pid)
        {
            return setup.clone();
        }
        let (key, now) = (
            (sender.mount_ns, sender.cgroups, sender.name.0),
            clock::now(),
        );
        let (old, read_at) = memory.known.get(&key).cloned().unwrap_or_default();
        if now < read_at + SECOND {
            return old;
        }
        let name = String::from_utf8_lossy(sender.name.as_bytes());
        let is_alive = processes::mount_namespace(sender.pid) == Some(sender.mount_ns);
        let own = is_alive.then(|| Setup::of_process(sender.pid));
        let Setup { conf, library } = own.unwrap_or_default();
        let conf = conf.or_else(|| read_conf(memory.resident(sender.mount_ns, now)?));
        let setup = Setup {
            conf: conf.or(old.conf),
            library: Library::of_program(&name)
                .or(library)
                .or(old.library)
                .or_else(|| image_library(memory.resident(sender.mount_ns, now)?)),
        };
        if memory.known.len() >= MOST_REMEMBERED {
            let mut ages: Vec<_> = memory.known.values().map(|(_, at)| *at).collect();
            let median = *ages.select_nth_unstable(MOST_REMEMBERED / 2).1;
            memory.known.retain(|_, (_, at)| *at > median);
        }
        memory.known.insert(key, (setup.clone(), now));
        setup
    }
}

/// musl, in an image that is built on it, such as Alpine.
fn image_library(pid: u32) -> Option<Library> {
    let loader = format!("lib/ld-musl-{}.so.1", std::env::consts::ARCH);
    let has = |path| processes::file(pid, path, 0).is_ok();
    (has(&loader) && !has("etc/ld.so.cache")).then_some(Library::Musl)
}

impl Memory {
    /// A living process that sees the same files.
    fn resident(&mut self, mount_ns: u32, now: u64) -> Option<u32> {
        let lives_there = |pid: &u32| processes::mount_namespace(*pid) == Some(mount_ns);
        let listed = self.residents.0.get(&mount_ns).copied();
        let found = listed
            .into_iter()
            .chain([std::process::id()])
            .find(lives_there);
        if found.is_some() || now < self.residents.1 {
            return found;
        }
        let mut residents = FxHashMap::default();
        for pid in processes::all() {
            if let Some(namespace) = processes::mount_namespace(pid) {
                residents.entry(namespace).or_insert(pid);
            }
        }
        // Listing every process may take a hundredth of the time.
        self.residents = (residents, now + 100 * (clock::now() - now));
        self.residents.0.get(&mount_ns).copied()
    }
}
