//! `kubectl dnsdrop check`: `dnsdrop check` on each node, as a row.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_with::skip_serializing_none;
use unicode_width::UnicodeWidthStr;

use super::follow::{Finished, Node};
use super::login::Login;
use super::tracers::{TracerArgs, Tracers};
use super::trouble::{Trouble, quote};
use super::{clock, interruption, selection};
use crate::cli::print;
use crate::record::capture::json_line;
use crate::text::{counted, listed, safe};

const NODES_AT_ONCE: usize = 100;
const MOST_FEATURES: usize = 100;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only this node; repeatable
    #[arg(long, value_name = "NAME")]
    node: Vec<String>,
    /// Only nodes with these labels
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<String>,
    /// A table, or a line of JSON for each node
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    tracers: TracerArgs,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[skip_serializing_none]
#[derive(Default, Serialize)]
struct Row {
    node: String,
    can_trace: bool,
    kernel: Option<String>,
    /// Of this machine's; zero if it is too little to measure.
    clock_ahead_seconds: Option<f64>,
    features: Vec<String>,
    /// Each with its remedy.
    missing: BTreeMap<String, String>,
    /// Why the check could not be run.
    error: Option<String>,
}

pub async fn run(login: &Login, args: &Args) -> Result<ExitCode> {
    let names = selection::nodes(&login.client, args.selector.as_deref(), &args.node).await?;
    let tracers = Tracers::choose(&login.client, &args.tracers, names.len()).await?;
    let interrupted = interruption()?;
    let rows = stream::iter(&names).map(async |name| {
        let node = Node {
            tracers: &tracers,
            name,
        };
        let row = check(node, args.tracers.pod_running_timeout).await;
        let row = row.unwrap_or_else(|trouble| Row {
            error: Some(trouble.text),
            ..Row::default()
        });
        Row {
            node: name.clone(),
            ..row
        }
    });
    let mut rows: Vec<_> = rows
        .buffer_unordered(NODES_AT_ONCE)
        .take_until(interrupted)
        .collect()
        .await;
    tracers.clean_up().await;
    if rows.len() < names.len() {
        bail!("interrupted");
    }
    rows.sort_by(|a, b| a.node.cmp(&b.node));
    print(match args.output {
        Format::Text => table(&rows).into_bytes(),
        Format::Json => rows.iter().flat_map(json_line).collect(),
    })?;
    Ok(ExitCode::from(u8::from(
        rows.iter().any(|row| !row.can_trace),
    )))
}

async fn check(node: Node<'_>, patience: Duration) -> Result<Row, Trouble> {
    let tracer = node.tracer(patience).await?;
    let words = ["check", "--host-root=/host"].map(String::from);
    let Finished {
        exit,
        stdout,
        ahead,
    } = node.run(&tracer, &words, patience).await?;
    let row = parse(&String::from_utf8_lossy(&stdout)).ok_or_else(|| exit.trouble())?;
    Ok(Row {
        can_trace: exit.code == 0,
        clock_ahead_seconds: Some(ahead.as_secs_f64()),
        ..row
    })
}

fn parse(text: &str) -> Option<Row> {
    let mut lines = text.lines().take(MOST_FEATURES).map(str::trim);
    let kernel = lines.next()?.strip_prefix("Linux ")?;
    let mut row = Row {
        kernel: Some(format!("{kernel:.64}")),
        ..Row::default()
    };
    for (answer, rest) in lines.filter_map(|line| line.split_once(' ')) {
        let (feature, remedy) = rest.split_once(": ").unwrap_or((rest, ""));
        match answer {
            "yes" => row.features.push(quote(rest)),
            "no" => drop(row.missing.insert(quote(feature), quote(remedy))),
            _ => {}
        }
    }
    Some(row)
}

/// Below the rows, each thing that is wrong stands once, with the nodes that have it.
fn table(rows: &[Row]) -> String {
    let mut notes: Vec<(String, Vec<String>)> = Vec::new();
    let mut cells =
        vec![["NODE", "TRACES", "KERNEL", "CLOCK", "FEATURES", "NOTES"].map(String::from)];
    for row in rows {
        let missing = row
            .missing
            .iter()
            .map(|(feature, remedy)| format!("no {feature}: {remedy}"));
        let numbers = row.error.clone().into_iter().chain(missing).map(|note| {
            let at = notes
                .iter()
                .position(|(known, _)| *known == note)
                .unwrap_or_else(|| {
                    notes.push((note, Vec::new()));
                    notes.len() - 1
                });
            notes[at].1.push(row.node.clone());
            (at + 1).to_string()
        });
        let numbers = numbers.collect::<Vec<_>>().join(",");
        let has = row.features.len();
        cells.push([
            row.node.clone(),
            if row.can_trace { "yes" } else { "no" }.into(),
            row.kernel.clone().unwrap_or("-".into()),
            match row.clock_ahead_seconds {
                None => "-".into(),
                Some(0.0) => "ok".into(),
                Some(seconds) => clock::skew(jiff::SignedDuration::from_secs_f64(seconds)),
            },
            row.kernel.as_ref().map_or("-".into(), |_| {
                format!("{has} of {}", has + row.missing.len())
            }),
            numbers,
        ]);
    }
    let cells: Vec<_> = cells
        .iter()
        .map(|row| row.each_ref().map(|cell| safe(cell)))
        .collect();
    let widths: [usize; 6] =
        std::array::from_fn(|at| cells.iter().map(|row| row[at].width()).max().unwrap_or(0));
    let mut text = String::new();
    for row in &cells {
        let padded = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}   "));
        let _ = writeln!(text, "{}", padded.collect::<String>().trim_end());
    }
    for (at, (note, nodes)) in notes.iter().enumerate() {
        let on = match nodes.len() {
            count if count == rows.len() && count > 1 => {
                format!("all {}", counted(count as u64, "node"))
            }
            _ => listed(nodes, 3, false),
        };
        let gap = if at == 0 { "\n" } else { "" };
        let _ = writeln!(text, "{gap}{}. On {}, {}", at + 1, safe(&on), safe(note));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_fault_stands_once_and_a_nodes_text_stays_text() {
        let row = |node: &str, text| Row {
            node: node.into(),
            can_trace: true,
            clock_ahead_seconds: Some(0.0),
            ..parse(text).unwrap()
        };
        let rows = [
            row(
                "a",
                "Linux 6.1\x1b[2J\n\n  yes  drops\n  no   probes: refused\n",
            ),
            row("b", "Linux 6.12\n\n  yes  drops\n  no   probes: refused\n"),
            Row {
                node: "c".into(),
                error: Some("no\npod".into()),
                ..Row::default()
            },
        ];
        let expected = r"NODE   TRACES   KERNEL         CLOCK   FEATURES   NOTES
a      yes      6.1\u{1b}[2J   ok      1 of 2     1
b      yes      6.12           ok      1 of 2     1
c      no       -              -       -          2

1. On a, b, no probes: refused
2. On c, no\npod
";
        assert_eq!(table(&rows), expected);
    }
}
