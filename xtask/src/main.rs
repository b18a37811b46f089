//! Set-up, the kernel object, tests, guests, the benchmark and packages. See docs/development.md.

mod artifacts;
mod bench;
mod cluster;
mod dist;
mod ebpf;
mod guest;
mod release;
mod setup;
mod shell;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Jobs for people who work on dnsdrop. Each installs what it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Job {
    /// Lint everything and run every test, on the release binary
    Test(test::Args),
    /// Only install what the tests need, so that plain `cargo test` can run them
    Setup,
    /// Measure the release binary, beside bpftrace, perf and jq. Run it as root on a quiet machine
    Bench(bench::Args),
    /// Make the tarballs, Debian packages and image archives in dist/
    Dist(dist::Args),
    /// Rebuild the committed kernel object from tracer-ebpf/
    Ebpf {
        /// Only check that the committed object is not stale
        #[arg(long, conflicts_with = "clippy")]
        check: bool,
        /// Only run clippy on the kernel programs
        #[arg(long)]
        clippy: bool,
    },
    /// Run tests with the debug build, or any command, under another kernel in QEMU
    Guest(guest::Args),
    /// Try `kubectl dnsdrop` on a cluster of two guests, as `test --only cluster` does
    Cluster(cluster::Args),
    /// One of the benchmark's peers
    #[command(hide = true)]
    EmptyPrograms,
}

fn run(job: Job) -> Result<()> {
    match job {
        Job::Test(args) => test::run(&args),
        Job::Setup => setup::for_tests(),
        Job::Bench(args) => bench::run(&args),
        Job::EmptyPrograms => bench::floor::hold(),
        Job::Dist(args) => dist::run(&args),
        Job::Ebpf { check: true, .. } => ebpf::check_fresh(),
        Job::Ebpf { clippy: true, .. } => ebpf::clippy(),
        Job::Ebpf { .. } => shell::timed("kernel object", ebpf::update),
        Job::Cluster(args) => cluster::run(&args),
        Job::Guest(args) => guest::run(&args),
    }
}

fn main() -> ExitCode {
    match run(Job::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
