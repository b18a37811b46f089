//! `dnsdrop trace`.

mod args;
mod command;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::signal::unix::{SignalKind, signal};

pub use self::args::TraceArgs;
use self::command::Running;
use super::Session;
use crate::describe::{Describer, NodeView};
use crate::kernel::probes::{self, ProbeMode, Probes};
use crate::kernel::{self, Abilities, Kernel, clock};
use crate::live::{Capture, Settings, Sink, Writer};
use crate::lookups::SECOND;
use crate::node::{self, Node, Selection};
use crate::pods::LocalPods;
use crate::pods::cluster::Cluster;
use crate::record::{FORMAT, Header, Record, Scope};

pub fn run(args: TraceArgs) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(trace(args))
}

async fn trace(args: TraceArgs) -> Result<ExitCode> {
    // A node that is itself a container shares its kernel with others, whose drops are not its own.
    let is_nested = args.netns.is_empty() && Abilities::nested_pid_namespace().is_some();
    let options = args.kernel_options(is_nested || !args.netns.is_empty())?;
    args.filter.check_for_live()?;
    kernel::check_requirements()?;
    let root = args.root()?;
    let chosen = args
        .netns
        .iter()
        .map(|wanted| node::resolve(wanted, &root))
        .collect::<Result<Vec<_>>>()?;
    let pods = LocalPods::new(&root, args.staged_pods.clone());
    let client = args.client.find(&pods)?;
    let stop = stop_on_signals()?;
    let session = args.output.open(!args.command.is_empty())?;

    let Kernel {
        mut hooks,
        buffer,
        tables,
        node_tables,
        names,
        abilities,
    } = kernel::load(&options, node::cookies_work())?;
    args.filter.check_reasons(&names.reasons)?;
    let cluster = Cluster::start(&args.cluster, &node_name(&args))?;
    let node = Node::new(
        &root,
        if chosen.is_empty() {
            Selection::All
        } else {
            Selection::Only(chosen)
        },
    );
    let view = NodeView::new(
        node,
        pods,
        node_tables,
        options.some_namespaces,
        args.vpn_interface.clone(),
    )?;
    hooks.attach()?;
    hooks.report_refusals();
    let probes = (args.probes != ProbeMode::Never).then(|| Probes::start(&mut hooks, args.probes));
    let probes = probes.and_then(|started| started.inspect_err(probes::report_refusal).ok());
    if is_nested {
        log::info!(
            "this is a container, so only the network namespaces of its own processes are traced"
        );
    }
    if names.symbols.is_empty() {
        log::warn!(
            "the kernel hides its symbols, so functions are not named and some causes are missed; see `dnsdrop check`"
        );
    } else if !abilities.drop_reasons {
        log::info!(
            "this kernel gives no drop reasons, so the function that freed each packet stands in"
        );
    }

    let mut header = header(&args, &view, hooks.names());
    header
        .hooks
        .extend(probes.as_ref().map(|_| "netfilter-probes".into()));
    let setups = view.setups.clone();
    let describer = Describer::new(view, names, cluster, probes, &header);
    let stop_capture = Arc::clone(&stop);
    let (jobs, writer) = Writer::start(
        session,
        describer,
        args.filter.filter(),
        header,
        move || stop_capture.store(true, Ordering::Relaxed),
    )?;
    let settings = Settings {
        timeout: args.dns_timeout,
        answers: args.filter.answers,
        latencies: args.output.metrics.is_some(),
        follow: options.follow,
        setups,
    };
    let capture = Capture::new(hooks, buffer, tables, settings, jobs);

    let mut command = (!args.command.is_empty())
        .then(|| Running::start(&args.command, client))
        .transpose();
    // Others' lookups go on, so wait only for those from before the command ended, and not for ever.
    let longest = args.dns_timeout.as_nanos() as u64 + 3 * SECOND;
    let captured = capture.run(|settled| {
        let done = match &mut command {
            Ok(Some(running)) => {
                let ended = running.ended;
                running.poll();
                ended.is_some_and(|ended| settled >= ended || clock::now() > ended + longest)
            }
            other => other.is_err(),
        };
        done || stop.load(Ordering::Relaxed)
    });
    let captured = captured.await;
    let (session, written) = writer
        .join()
        .map_err(|_| anyhow!("the writer thread failed, which is a bug"))?;
    let code = session.finish();
    written.and(captured).and(command).and(code)
}

fn stop_on_signals() -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for kind in [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ] {
        let (mut signals, stop) = (signal(kind)?, Arc::clone(&stop));
        tokio::spawn(async move {
            signals.recv().await;
            stop.store(true, Ordering::Relaxed);
        });
    }
    Ok(stop)
}

fn node_name(args: &TraceArgs) -> String {
    args.node_name.clone().unwrap_or_else(|| {
        let host_name = nix::unistd::gethostname().unwrap_or_default();
        host_name.to_string_lossy().into_owned()
    })
}

fn header(args: &TraceArgs, view: &NodeView, hooks: Vec<String>) -> Header {
    let mut namespaces: Vec<_> = view.node.namespaces().collect();
    namespaces.sort_by_key(|namespace| namespace.id.inode);
    let confined = !args.netns.is_empty();
    let own = namespaces
        .iter()
        .filter(|namespace| confined || namespace.is_host);
    let mut addresses: Vec<_> = own
        .flat_map(|namespace| namespace.own_addresses())
        .collect();
    addresses.sort();
    addresses.dedup();
    Header {
        format: FORMAT,
        version: env!("CARGO_PKG_VERSION").into(),
        time: clock::timestamp(clock::now()),
        node: node_name(args),
        addresses,
        kernel: kernel::release(),
        hooks,
        scope: Scope {
            netns: namespaces
                .iter()
                .filter(|_| confined)
                .map(|namespace| view.netns(namespace.id))
                .collect(),
            ports: args.filter.port.clone(),
            dns_ports: args.dns_ports(),
            vpn_interfaces: args.vpn_interface.clone(),
            all: args.all,
            drops_only: args.drops_only,
            answers: args.filter.answers,
            dns_timeout_ms: args.dns_timeout.as_millis() as u64,
        },
        filters: args.filter.filter().describe(),
        ..Header::default()
    }
}

impl Sink for Session {
    fn write(&mut self, record: Record) -> Result<()> {
        Session::write(self, record)
    }

    fn flush(&mut self) -> Result<()> {
        Session::flush(self)
    }

    fn observe_latency(&mut self, resolver: SocketAddr, latency: Duration) {
        Session::observe_latency(self, resolver, latency);
    }

    fn should_stop(&self) -> bool {
        Session::should_stop(self)
    }
}
