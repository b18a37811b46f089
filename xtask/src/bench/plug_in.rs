//! What it costs `kubectl dnsdrop trace` to merge many nodes. The API server is real, and the
//! nodes' streams are simulated: each lookup times out on one node and is dropped on the next.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use dnsdrop_tests::kubernetes::{ControlPlane, Exec, MockKubelet};
use dnsdrop_tests::{Daemon, Lab};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::verdict;
use crate::release::VERSION;

const NODES: usize = 500;
const RECORDS_A_SECOND: u32 = 100;
const RECORDS_A_WRITE: u32 = 10;
const WINDOW: Duration = Duration::from_secs(30);
const TARGET_CORES: f64 = 1.0;
const TARGET_MIB: f64 = 200.0;

#[derive(Default)]
struct Streams {
    started: AtomicUsize,
    is_flowing: AtomicBool,
    sent: AtomicU64,
}

pub fn run(dnsdrop: &Path) -> Result<()> {
    crate::setup::for_tests()?;
    let lab = Lab::new();
    let plane = ControlPlane::start_with(&lab, MockKubelet::API_SERVER_FLAGS);
    plane.in_bulk("POST", NODES, |n| {
        let node = MockKubelet::node(
            &format!("worker-{n}"),
            &format!("10.1.{}.{}", n / 250, n % 250 + 1),
        );
        ("/api/v1/nodes".into(), node)
    });
    let streams = Arc::<Streams>::default();
    let theirs = Arc::clone(&streams);
    let _kubelet = MockKubelet::start(&plane, move |exec| simulate(exec, &theirs));

    let mut command = plane.plug_in(dnsdrop, "admin");
    command.args([
        "trace",
        "-o",
        "json",
        "--node",
        "worker-*",
        "--pod-running-timeout",
        "10m",
    ]);
    let mut plug_in = Daemon::start(
        command
            .stdout(Stdio::piped())
            .stderr(File::create(lab.path("stderr"))?),
    );
    let stdout = BufReader::with_capacity(1 << 16, plug_in.0.stdout.take().context("it is piped")?);
    let merged = thread::spawn(|| {
        let lines = stdout.split(b'\n').map_while(Result::ok);
        lines
            .filter(|line| {
                line.starts_with(br#"{"type":"drop"#) || line.starts_with(br#"{"type":"timeout"#)
            })
            .count()
    });
    while streams.started.load(Relaxed) < NODES {
        ensure!(
            plug_in.0.try_wait()?.is_none(),
            "{}",
            fs::read_to_string(lab.path("stderr"))?
        );
        sleep(Duration::from_millis(200));
    }
    streams.is_flowing.store(true, Relaxed);
    let before = cpu_seconds(&plug_in)?;
    sleep(WINDOW);
    streams.is_flowing.store(false, Relaxed);
    // What is still on its way counts too.
    let (mut after, mut earlier) = (cpu_seconds(&plug_in)?, before);
    while after - earlier > 0.2 {
        sleep(Duration::from_secs(2));
        (after, earlier) = (cpu_seconds(&plug_in)?, after);
    }
    let peak = plug_in.peak_mib()?;
    plug_in.signal(Signal::SIGINT);
    plug_in.0.wait()?;

    let (sent, merged) = (
        streams.sent.load(Relaxed),
        merged.join().expect("counting does not panic") as u64,
    );
    let cores = (after - before) / sent as f64 * NODES as f64 * f64::from(RECORDS_A_SECOND);
    println!("| {NODES} nodes, {RECORDS_A_SECOND} records a second each | Measured | Target |");
    println!("|---|--:|---|");
    println!(
        "| Records a second that the simulation sent | {} | |",
        sent / WINDOW.as_secs()
    );
    println!(
        "| Records that did not come out | {} of {sent} | |",
        sent.saturating_sub(merged)
    );
    println!(
        "| Cores, at the full rate | {cores:.2} | {TARGET_CORES}: {} |",
        verdict(cores <= TARGET_CORES)
    );
    println!(
        "| Peak resident MiB | {peak:.0} | {TARGET_MIB}: {} |",
        verdict(peak <= TARGET_MIB)
    );
    Ok(())
}

/// User and system time, of all its threads.
fn cpu_seconds(process: &Daemon) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.pid()))?;
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
    let ticks: Result<f64, _> = fields.skip(11).take(2).map(str::parse::<f64>).sum();
    Ok(ticks? / 100.0)
}

/// Plays an agent and its tracer.
fn simulate(mut exec: Exec, streams: &Streams) {
    let node: usize = exec
        .pod
        .rsplit('-')
        .next()
        .and_then(|n| n.parse().ok())
        .expect("a worker's pod");
    let template = record(node).to_string() + "\n";
    let header = json!({"type": "header", "format": 1, "version": VERSION, "time": now()});
    exec.send(Exec::STDERR, b"dnsdrop-agent: ready\n");
    exec.send(Exec::STDOUT, format!("{header}\n").as_bytes());
    streams.started.fetch_add(1, Relaxed);
    let (mut due, mut id) = (Instant::now(), 0_u16);
    while let Some(stdin) = exec.receive() {
        for line in String::from_utf8_lossy(&stdin).lines() {
            match line.strip_prefix("ping ") {
                Some(time) => exec.send(
                    Exec::STDERR,
                    format!("dnsdrop-agent: pong {time} {time}\n").as_bytes(),
                ),
                None => return exec.exit(0),
            };
        }
        if streams.is_flowing.load(Relaxed) {
            let template = template.replacen("TIME", &now(), 1);
            let (head, tail) = template.split_once("\"ID\"").expect("the template has it");
            let mut lines = String::new();
            for _ in 0..RECORDS_A_WRITE {
                id = id.wrapping_add(1);
                lines.extend([head, &id.to_string(), tail]);
            }
            exec.send(Exec::STDOUT, lines.as_bytes());
            streams.sent.fetch_add(RECORDS_A_WRITE.into(), Relaxed);
        }
        due = Instant::now().max(due + Duration::from_secs(1) * RECORDS_A_WRITE / RECORDS_A_SECOND);
        sleep(due.saturating_duration_since(Instant::now()));
    }
}

/// On a day that does not matter.
fn now() -> String {
    let seconds = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs();
    format!(
        "2026-01-01T{:02}:{:02}:{:02}Z",
        seconds / 3600 % 24,
        seconds / 60 % 60,
        seconds % 60
    )
}

/// A real record of the first release, with this node's own lookup in it.
fn record(node: usize) -> Value {
    let kind = if node.is_multiple_of(2) {
        "timeout"
    } else {
        "drop"
    };
    let records = include_str!("../../../tests/fixtures/format-1.jsonl").lines();
    let mut records = records.filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut record = records
        .find(|record| record["type"] == kind)
        .expect("the fixture has both");
    let pair = node / 2;
    record["time"] = "TIME".into();
    record["src"] = format!("10.2.{pair}.10").into();
    record["dst"] = format!("10.3.0.{}", pair % 4 + 1).into();
    record["sport"] = 40000.into();
    record["dns"] =
        json!({"name": format!("db-{pair}.shop.svc.cluster.local"), "qtype": "A", "id": "ID"});
    record["pod"]["name"] = format!("web-{pair}").into();
    record
}
