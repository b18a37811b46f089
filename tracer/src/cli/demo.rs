//! `dnsdrop demo`.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;

use super::OutputArgs;
use super::output_args::Mode;
use super::trace::{self, TraceArgs};
use crate::demo::Stage;

/// Long enough for each fault to show.
const DEFAULT_DURATION: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(Args { mut output }: Args) -> Result<ExitCode> {
    let mode = output.mode(false)?;
    if mode != Mode::Tui && output.count.is_none() {
        output.duration.get_or_insert(DEFAULT_DURATION);
    }
    output.output = Some(mode);

    let mut args = TraceArgs::try_parse_from([
        "trace",
        "--node-name=demo",
        "--no-api-server",
        "--dns-timeout=1s",
    ])?;
    let stage = Stage::build(Arc::clone(&args.output.started))?;
    args.output.output = output;
    args.netns = stage
        .paths()
        .iter()
        .map(|path| path.display().to_string())
        .collect();
    args.staged_pods = stage.pods();
    log::info!("this is a demo: the faults are real, but staged in namespaces of their own");
    trace::run(args)
}
