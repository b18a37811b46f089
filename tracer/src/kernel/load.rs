//! Fits the embedded object to this kernel, and loads it.

use anyhow::{Context, Result};
use aya::{Btf, EbpfLoader, include_bytes_aligned};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use tracer_common::ABSENT;

use super::btf::Types;
use super::hooks::wireguard_is_loaded;
use super::tables::Plain;
use super::{
    Abilities, Buffer, Hooks, Names, NodeTables, Options, Reasons, Symbols, Tables, Tracepoint,
    Transport, config, requirements, sys,
};

static OBJECT: &[u8] = include_bytes_aligned!(env!("DNSDROP_BPF_OBJECT"));

/// The loaded programs, not yet attached, and their maps.
pub struct Kernel {
    pub hooks: Hooks,
    pub buffer: Buffer,
    pub tables: Tables,
    pub node_tables: NodeTables,
    pub names: Names,
    pub abilities: Abilities,
}

/// `cookies` says whether the user side can read namespace cookies; if not, both sides do without.
pub fn load(options: &Options, cookies: bool) -> Result<Kernel> {
    requirements::check_requirements()?;
    // Before 5.11 maps count against this limit. Since then, failing to raise it does no harm.
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);

    let symbols = std::thread::spawn(Symbols::load);
    let types = Types::load()?;
    let symbols = symbols.join().unwrap_or_default();
    let mut layout = types.layout()?;
    if !cookies {
        layout.net_cookie = ABSENT;
    }
    let config = config::build(options, &types, &symbols);
    let reasons = Reasons::new((config.has_reason != 0).then_some(&types));
    // Each parsed copy of BTF is large, so only one exists at a time.
    drop(types);
    sys::release_freed_memory();

    let ring = if options.transport == Transport::Ring {
        options.buffer_size
    } else {
        1
    };
    let pending = if options.follow {
        options.max_pending
    } else {
        1
    };
    let log_level = if log::log_enabled!(log::Level::Debug) {
        u8::MAX
    } else {
        0
    };
    let ebpf = EbpfLoader::new()
        .btf(None)
        .override_global("CONFIG", &Plain(config), true)
        .override_global("LAYOUT", &Plain(layout), true)
        .override_global("WATCHED_PORTS", &Plain(config::watched_ports(options)), true)
        .override_global("REASON_CLASSES", &Plain(reasons.classes()), true)
        .override_global(aya_log::LEVEL, &log_level, true)
        .map_max_entries("RING", ring)
        .map_max_entries("PENDING", pending)
        .map_max_entries("ALIASES", pending.max(1024))
        .load(OBJECT)
        .context("cannot create the kernel's tables (dnsdrop needs Linux 5.8 or later, and the bpf system call allowed)")?;

    let mut hooks = Hooks::new(ebpf);
    let btf = Btf::from_sys_fs().context("cannot read the kernel's BTF")?;
    if let Err(error) = hooks.calibrate(config.seed, &btf) {
        log::debug!("cannot calibrate: {error:#}");
    }
    let mut wanted = vec![Tracepoint::DROPS];
    if options.follow {
        wanted.extend([
            Tracepoint::SYSCALLS,
            Tracepoint::RECEIVE,
            Tracepoint::TRANSMIT,
            Tracepoint::NEIGHBOURS,
        ]);
        wanted.extend(wireguard_is_loaded().then_some(Tracepoint::WIREGUARD));
    }
    hooks.load_all(&wanted, &btf)?;
    drop(btf);
    sys::release_freed_memory();

    let tables = Tables::take(&mut hooks.ebpf)?;
    let abilities = Abilities {
        drop_reasons: config.has_reason != 0,
        paged_data: tables.is_calibrated(),
        task_registers: config.has_task_regs != 0,
    };
    Ok(Kernel {
        buffer: Buffer::open(&mut hooks.ebpf, options)?,
        node_tables: NodeTables::take(&mut hooks.ebpf, &tables)?,
        names: Names { symbols, reasons },
        hooks,
        tables,
        abilities,
    })
}
