//! `dnsdrop read`.

use std::io::{IsTerminal, stdout};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::inputs::InputArgs;
use super::output_args::Mode;
use super::session::{Pace, Session};
use super::{OutputArgs, UsageError};
use crate::record::capture::Unknowns;

const FLUSH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    inputs: InputArgs,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let converting = !args.output.write.is_empty();
    let mode = match args.output.output {
        // Someone who converts a file wants their prompt back, not a TUI.
        None if converting && stdout().is_terminal() => Mode::None,
        _ => args.output.mode(false)?,
    };
    let unknowns = if converting || mode != Mode::Text {
        Unknowns::Keep
    } else {
        Unknowns::Ignore
    };
    let inputs = args.inputs.open(unknowns)?;
    if let Some(target) = args
        .output
        .write
        .iter()
        .find(|target| inputs.includes(&target.path))
    {
        bail!(UsageError::new(format!(
            "{} is being read; give -w another name",
            target.path.display()
        )));
    }
    let mut session = Session::open(&args.output, mode, Pace::Replay)?;
    let progress = inputs.progress.clone();
    // Records on a terminal are their own sign of progress.
    let shown = (mode == Mode::None || !stdout().is_terminal()).then(|| progress.show());

    // A first signal lets the files be closed properly. A second ends the process.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM]
        .into_iter()
        .filter(|_| converting && mode != Mode::Tui)
    {
        signal_hook::flag::register_conditional_default(signal, Arc::clone(&interrupted))?;
        signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
    }

    // A pipe may be silent for a long time, while output must be flushed and keys obeyed.
    let (sender, items) = mpsc::sync_channel(256);
    std::thread::spawn(move || inputs.into_iter().all(|item| sender.send(item).is_ok()));
    let mut flushed = Instant::now();
    let mut unfinished = true;
    while unfinished && !session.should_stop() && !interrupted.load(Ordering::Relaxed) {
        match items.recv_timeout(FLUSH_INTERVAL) {
            Ok(next) => next.and_then(|(source, item)| session.replay(source, item))?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => unfinished = false,
        }
        if flushed.elapsed() >= FLUSH_INTERVAL {
            session.show_progress(progress.text());
            session.flush()?;
            flushed = Instant::now();
        }
    }
    drop(shown);
    let was_asked = args.output.count.is_some() || args.output.duration.is_some();
    let code = session.finish()?;
    if unfinished && converting && !was_asked {
        log::warn!("stopped before the end of the input, so the files of -w hold only part of it");
    } else if mode == Mode::None {
        args.output
            .write
            .iter()
            .for_each(|target| log::info!("wrote {}", target.path.display()));
    }
    Ok(code)
}
