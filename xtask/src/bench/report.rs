//! `dnsdrop report` beside jq on a million records, and alone on ten million.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::setup::apt;
use crate::shell::root;

const MILLION: u64 = 1_000_000;
const ROUNDS: usize = 3;
const COUNT_BY_CAUSE: &str = "reduce inputs as $r ({}; .[$r.cause] += $r.count)";

struct Measured {
    cpu_seconds: f64,
    wall_seconds: f64,
    peak_mib: f64,
    output: Value,
}

/// Prints a table. `dnsdrop` is a release build.
pub fn run(dnsdrop: &Path) -> Result<()> {
    apt::install(&["jq", "time"])?;
    let file = tempfile::NamedTempFile::new()?;
    generate(MILLION, file.as_file())?;
    let path = file
        .path()
        .to_str()
        .context("the temporary folder's name is not UTF-8")?;

    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(measure(dnsdrop, &["report", "-o", "json", path], 0)?);
        theirs.push(measure(Path::new("jq"), &["-n", COUNT_BY_CAUSE, path], 0)?);
    }
    let (ours, theirs) = (median(ours), median(theirs));
    let mut by_cause = BTreeMap::new();
    for finding in ours.output["findings"]
        .as_array()
        .context("the report has no findings")?
    {
        *by_cause
            .entry(finding["cause"].as_str().unwrap_or_default())
            .or_insert(0) += finding["count"].as_u64().unwrap_or(0);
    }
    ensure!(
        serde_json::to_value(&by_cause)? == theirs.output,
        "report counted {by_cause:?}, but jq {}",
        theirs.output
    );

    // Through a pipe: ten million records would take some 10 GB of disk.
    let piped = |records| measure(dnsdrop, &["report", "-o", "json", "-"], records);
    let (one, ten) = (piped(MILLION)?, piped(10 * MILLION)?);
    ensure!(
        ten.output["failures"] == 10 * MILLION,
        "report counted {} of ten million",
        ten.output["failures"]
    );

    println!("| Counting by cause | CPU s | Wall s | Peak MiB |\n|---|--:|--:|--:|");
    let size = file.as_file().metadata()?.len() / MILLION;
    for (name, figures) in [
        (format!("jq, a million records ({size} MB)"), &theirs),
        ("`report`, the same file".into(), &ours),
        ("`report`, a million from a pipe".into(), &one),
        ("`report`, ten million from a pipe".into(), &ten),
    ] {
        println!(
            "| {name} | {:.1} | {:.1} | {:.1} |",
            figures.cpu_seconds, figures.wall_seconds, figures.peak_mib
        );
    }
    println!(
        "\n`report` takes {:.2} of jq's CPU time. Ten times the records take {:.1} times as long, in {:.2} of the memory.",
        ours.cpu_seconds / theirs.cpu_seconds,
        ten.cpu_seconds / one.cpu_seconds,
        ten.peak_mib / one.peak_mib,
    );
    Ok(())
}

fn median(mut rounds: Vec<Measured>) -> Measured {
    rounds.sort_by(|a, b| a.cpu_seconds.total_cmp(&b.cpu_seconds));
    rounds.swap_remove(rounds.len() / 2)
}

/// Runs a program that prints JSON, with that many `records` on its stdin.
fn measure(program: &Path, arguments: &[&str], records: u64) -> Result<Measured> {
    let (figures, output) = (
        tempfile::NamedTempFile::new()?,
        tempfile::NamedTempFile::new()?,
    );
    let mut child = Command::new("/usr/bin/time")
        .args(["-f", "%U %S %e %M", "-o"])
        .args([figures.path(), program])
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(output.reopen()?)
        .spawn()?;
    generate(records, child.stdin.take().context("no stdin")?)?;
    ensure!(child.wait()?.success(), "{} failed", program.display());
    let figures: Vec<f64> = fs::read_to_string(&figures)?
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<_, _>>()?;
    Ok(Measured {
        cpu_seconds: figures[0] + figures[1],
        wall_seconds: figures[2],
        peak_mib: figures[3] / 1024.0,
        output: serde_json::from_reader(io::BufReader::new(File::open(&output)?))?,
    })
}

/// The failures of a real capture over and over, a thousand a second. No name comes twice, and
/// there are thousands of pods, so that whatever could grow with the input does.
fn generate(records: u64, out: impl Write) -> Result<()> {
    const HOLE: &str = "@@";
    let mut templates = Vec::new();
    for line in fs::read_to_string(root().join("tests/fixtures/format-1.jsonl"))?.lines() {
        let mut record: Value = serde_json::from_str(line)?;
        if record["cause"].is_string() {
            record["count"] = 1.into();
            // In the order in which they are written, which is by name.
            for field in ["/dns/name", "/pod/name", "/time"] {
                *record
                    .pointer_mut(field)
                    .with_context(|| format!("no {field} in {line}"))? = HOLE.into();
            }
            templates.push(
                record
                    .to_string()
                    .split(HOLE)
                    .map(str::to_owned)
                    .collect::<Vec<_>>(),
            );
        }
    }
    let mut out = BufWriter::with_capacity(1 << 20, out);
    for (number, parts) in (0..records).zip(templates.iter().cycle()) {
        let (second, milli) = (number / 1000, number % 1000);
        let (hour, minute, second) = (second / 3600, second / 60 % 60, second % 60);
        let [a, b, c, d] = &parts[..] else {
            anyhow::bail!("the capture holds {HOLE}")
        };
        writeln!(
            out,
            "{a}n{number}.example.test{b}pod-{}{c}2026-01-31T{hour:02}:{minute:02}:{second:02}.{milli:03}Z{d}",
            number % 4999
        )?;
    }
    Ok(out.flush()?)
}
