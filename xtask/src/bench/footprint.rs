//! Following many lookups, starting up, and doing nothing.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use dnsdrop_tests::{Host, Lab, Node};

use super::tool::Tool;
use super::traffic::Pair;
use super::{median, verdict};

const LOOKUPS_A_SECOND: u32 = 50_000;
const SECONDS: u32 = 10;
const PODS: u8 = 250;

fn row(name: &str, value: f64, digits: usize, most: f64) {
    println!(
        "| {name} | {value:.digits$} | {most} | {} |",
        verdict(value <= most)
    );
}

pub fn run(binary: &Path) -> Result<()> {
    println!("| Figure | Measured | Target | |\n|---|--:|--:|---|");
    let lab = Lab::new();
    let pair = Pair::new(&lab)?;
    let hosts = [&pair.client, &pair.server];

    let untraced = pair.lookups(LOOKUPS_A_SECOND, SECONDS)?;
    let running = Tool::Dnsdrop.start(binary, &lab, &hosts)?;
    let idle = running.cpu()?;
    let in_kernel = pair.lookups(LOOKUPS_A_SECOND, SECONDS)? - untraced;
    let (own, peak) = (
        (running.cpu()? - idle) / 1e9 / f64::from(SECONDS),
        running.peak_mib()?,
    );
    let answered = running
        .stop()?
        .and_then(|summary| summary["answered"].as_f64())
        .context("there is no summary")?;
    row(
        "50,000 lookups a second: missed",
        (f64::from(LOOKUPS_A_SECOND * SECONDS) - answered).abs(),
        0,
        0.0,
    );
    row(
        "The same: cores added, kernel side included",
        own + in_kernel,
        2,
        0.3,
    );
    row("The same: peak resident MiB", peak, 1, 48.0);
    at_rest("Two namespaces", binary, &lab, &hosts)?;

    let node = Node::new(&lab);
    let pods: Vec<_> = (2..PODS + 2)
        .map(|number| lab.pod("shop", &format!("web-{number}")))
        .collect();
    for (pod, number) in pods.iter().zip(2..) {
        node.attach(pod, number);
    }
    // New pods are watched closely for ten seconds.
    std::thread::sleep(Duration::from_secs(11));
    at_rest(
        "250 pods",
        binary,
        &lab,
        &pods.iter().chain([&*node]).collect::<Vec<_>>(),
    )
}

fn at_rest(name: &str, binary: &Path, lab: &Lab, hosts: &[&Host]) -> Result<()> {
    let start = || Tool::Dnsdrop.start(binary, lab, hosts);
    let startups = (0..5)
        .map(|_| {
            // The kernel frees the last run's programs and maps after it has gone.
            std::thread::sleep(Duration::from_secs(1));
            Ok(start()?.startup.as_secs_f64())
        })
        .collect::<Result<_>>()?;
    row(
        &format!("{name}: seconds to start, on one core"),
        median(startups),
        2,
        0.3,
    );
    let running = start()?;
    std::thread::sleep(Duration::from_secs(1));
    let before = running.cpu()?;
    std::thread::sleep(Duration::from_secs(20));
    row(
        &format!("{name}: idle, % of a core"),
        (running.cpu()? - before) / 20e9 * 100.0,
        2,
        0.5,
    );
    row(
        &format!("{name}: peak resident MiB"),
        running.peak_mib()?,
        1,
        32.0,
    );
    Ok(())
}
