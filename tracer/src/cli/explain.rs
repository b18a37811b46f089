//! `dnsdrop explain`.

use std::process::ExitCode;

use anyhow::Result;

use super::{UsageError, print};
use crate::causes::manual;
use crate::text::wrap;

const WIDTH: usize = 76;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A cause id, such as no-listener, or a drop reason, such as NETFILTER_DROP [default: list the causes]
    name: Option<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let Some(name) = &args.name else {
        print(manual::cause_ids().join("\n") + "\n")?;
        return Ok(ExitCode::SUCCESS);
    };
    let unknown = || {
        UsageError::new(format!(
            "{name} is neither a cause nor a drop reason that dnsdrop knows; `dnsdrop explain` lists the causes"
        ))
    };
    let paragraphs = manual::explain(name).ok_or_else(unknown)?;
    let paragraphs = paragraphs
        .iter()
        .map(|(heading, text)| format!("{heading}\n    {}\n", wrap(text, WIDTH).join("\n    ")));
    print(paragraphs.collect::<Vec<_>>().join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
