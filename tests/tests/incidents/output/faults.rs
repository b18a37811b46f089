//! What capture survives: a stalled or closed pipe, a full disk, and `kill -9`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::process::{ExitStatus, Stdio};

use dnsdrop_tests::{Daemon, wait_until};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::signal::Signal;
use serde_json::json;

use super::*;

fn exit_of(process: &mut Daemon) -> ExitStatus {
    wait_until("the tracer ends", || {
        process.0.try_wait().unwrap().is_some()
    });
    process.0.wait().unwrap()
}

fn file_has(path: &Path, part: &str) -> bool {
    fs::read_to_string(path).is_ok_and(|text| text.contains(part))
}

/// A tracer whose stdout is a pipe that only the test reads. It writes `x.jsonl` and `stderr`.
fn piped_trace(lab: &Lab, pod: &Host) -> Daemon {
    let mut command = lab.trace_command(&[pod]);
    command.args(["-o", "json", "-w"]).arg(lab.path("x.jsonl"));
    let process = Daemon::start(
        command
            .stdout(Stdio::piped())
            .stderr(File::create(lab.path("stderr")).unwrap()),
    );
    wait_until("tracing is live", || {
        file_has(&lab.path("x.jsonl"), "header")
    });
    process
}

struct SmallDisk(PathBuf);

impl SmallDisk {
    fn at(path: PathBuf) -> Self {
        fs::create_dir(&path).unwrap();
        mount(
            Some("tmpfs"),
            &path,
            Some("tmpfs"),
            MsFlags::empty(),
            Some("size=64k"),
        )
        .unwrap();
        Self(path)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

#[test]
fn a_stalled_pipe_holds_up_neither_capture_nor_the_file_nor_the_end() {
    let lab = Lab::new();
    let pod = blocked_pod(&lab);
    let mut process = piped_trace(&lab, &pod);
    let path = lab.path("x.jsonl");
    let mut sent = 0;
    // Several times what a pipe holds.
    wait_until("the file outgrows the pipe", || {
        sent += burst(&pod);
        path.metadata().unwrap().len() > 400 << 10
    });
    process.signal(Signal::SIGTERM);
    assert!(exit_of(&mut process).success());

    let records = read(&path);
    records
        .last()
        .unwrap()
        .assert(json!({"type": "summary", "seen": sent, "recorded": sent}));
    let mut shown = String::new();
    process
        .0
        .stdout
        .take()
        .unwrap()
        .read_to_string(&mut shown)
        .unwrap();
    let failures = |records: &[Record]| records.iter().filter(|record| record.is_failure()).count();
    let missed = failures(&records) - failures(&parse(&shown));
    let status = fs::read_to_string(lab.path("stderr"))
        .unwrap()
        .replace(',', "");
    assert!(
        status.contains(&format!("warning: {missed} records not shown")),
        "{missed}: {status}"
    );
}

#[test]
fn a_closed_pipe_ends_it_quietly_with_a_whole_file() {
    let lab = Lab::new();
    let pod = blocked_pod(&lab);
    let mut process = piped_trace(&lab, &pod);
    BufReader::new(process.0.stdout.take().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    assert!(exit_of(&mut process).success());
    read(&lab.path("x.jsonl"))
        .last()
        .unwrap()
        .assert(json!({"type": "summary"}));
    let status = fs::read_to_string(lab.path("stderr")).unwrap();
    assert!(
        !status.contains("error") && !status.to_lowercase().contains("pipe"),
        "{status}"
    );
}

#[test]
fn a_full_disk_stops_it_clearly_and_keeps_what_was_written() {
    let lab = Lab::new();
    let pod = blocked_pod(&lab);
    let disk = SmallDisk::at(lab.path("disk"));
    let path = disk.0.join("x.jsonl");
    let mut trace = lab.trace(&[&pod], &["-w", path.to_str().unwrap()]);
    send(&pod, b"early");
    wait_until("the first drop is written", || {
        file_has(&path, "early.test")
    });
    wait_until("the disk is full", || {
        burst(&pod) > 0 && trace.process.0.try_wait().unwrap().is_some()
    });

    let capture = trace.wait();
    assert_eq!(capture.status.code(), Some(1));
    let error = capture.stderr.lines().last().unwrap();
    assert!(
        error.contains("x.jsonl: No space left") && error.contains("--rotate"),
        "{error}"
    );
    let kept = parse(&fs::read_to_string(path).unwrap());
    assert!(
        kept.iter()
            .any(|record| record["dns"]["name"] == "early.test")
    );
}

#[test]
fn kill_9_leaves_readable_files() {
    let lab = Lab::new();
    let pod = blocked_pod(&lab);
    let [jsonl, gzip, pcapng] =
        ["x.jsonl", "x.jsonl.gz", "x.pcapng"].map(|name| lab.path(name).display().to_string());
    let trace = lab.trace(&[&pod], &["-w", &gzip, "-w", &pcapng, "-w", &jsonl]);
    send(&pod, b"last-words");
    // Files are flushed in the order given, with nothing but time to prompt it.
    wait_until("the drop is written", || {
        file_has(jsonl.as_ref(), "last-words.test")
    });
    trace.process.signal(Signal::SIGKILL);
    trace.wait();
    for path in [&jsonl, &gzip] {
        assert_eq!(failure_count(&read(path.as_ref())), 1, "{path}");
        assert!(stdout(&mut dnsdrop(["report", path])).contains("only part of a capture"));
    }
    assert!(stdout(Command::new("tshark").args(["-nr", &pcapng])).contains("last-words.test"));
}
