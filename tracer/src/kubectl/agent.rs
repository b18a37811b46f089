//! The plug-in's end on a node. A process that `exec` started outlives its connection, so this one
//! runs the real command only for as long as the plug-in keeps pinging.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::protocol::{LONGEST_IDLE, LONGEST_SILENCE, PING, PONG, READY, WAIT};
use crate::cli::{self, session};
use crate::output::status;

/// How long a command that was told to stop may take over its last records.
const GRACE: Duration = Duration::from_secs(20);
const TURN: Duration = Duration::from_millis(100);

pub fn main(words: Vec<OsString>) -> ExitCode {
    status::init(0);
    cli::conclude(if words == [WAIT] {
        wait()
    } else {
        attend(&words)
    })
}

/// Each ping rewrites it.
fn lease() -> PathBuf {
    env::temp_dir().join("dnsdrop-agent.lease")
}

fn wait() -> Result<ExitCode> {
    let (mut last, mut renewed) = (None, Instant::now());
    while renewed.elapsed() < LONGEST_IDLE {
        thread::sleep(Duration::from_secs(1));
        let now = fs::read(lease()).ok();
        if now != last {
            (last, renewed) = (now, Instant::now());
        }
    }
    log::info!("`kubectl dnsdrop` has gone, so this pod ends");
    Ok(ExitCode::SUCCESS)
}

fn attend(words: &[OsString]) -> Result<ExitCode> {
    let (pinged, pings) = mpsc::channel();
    thread::spawn(move || answer_pings(&pinged));
    pings
        .recv_timeout(LONGEST_SILENCE)
        .ok()
        .context("`dnsdrop agent` is for `kubectl dnsdrop` to run")?;
    let mut child = start(words).context("cannot start dnsdrop")?;
    let mut heard = Instant::now();
    while child.try_wait()?.is_none() && heard.elapsed() < LONGEST_SILENCE {
        match pings.recv_timeout(TURN) {
            Ok(()) => heard = Instant::now(),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    let status = stop(&mut child)?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(ExitCode::from(code.unwrap_or(1) as u8))
}

/// Until stdin ends, or says anything else.
fn answer_pings(pinged: &mpsc::Sender<()>) -> io::Result<()> {
    // One write each, so that they do not mix with the command's lines.
    let say = |line: String| io::stderr().write_all(line.as_bytes());
    say(format!("{READY}\n"))?;
    for line in io::stdin().lock().lines() {
        let line = line?;
        let Some(sent) = line.strip_prefix(PING) else {
            break;
        };
        say(format!("{PONG}{sent} {}\n", Timestamp::now()))?;
        // Only a temporary pod needs it, and that has room for it.
        let _ = fs::write(lease(), sent);
        let _ = pinged.send(());
    }
    Ok(())
}

fn start(words: &[OsString]) -> io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command
        .args(words)
        .env(session::WATCHED, "1")
        .stdin(Stdio::null());
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
    command.spawn()
}

fn stop(child: &mut Child) -> io::Result<ExitStatus> {
    let told = Instant::now();
    if child.try_wait()?.is_none() {
        kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM)?;
    }
    while child.try_wait()?.is_none() && told.elapsed() < GRACE {
        thread::sleep(TURN / 5);
    }
    child.kill()?;
    child.wait()
}
