//! Tests that need function probes, modules or machine-wide settings, under Debian's kernels.

mod kernel;
mod machine;
mod plan;

use std::env;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

pub use kernel::{Kernel, Series};
use machine::Machine;

use crate::shell::{Run, cargo, root, target_dir, test_settings, timed};
use crate::{artifacts, dist, setup};

#[derive(clap::Args)]
pub struct Args {
    /// The kernel to boot; repeatable
    #[arg(long, default_value = "6.12")]
    kernel: Vec<Series>,
    /// Run the tests with any of these in their names, instead of the guests' usual ones
    filter: Vec<String>,
    /// Run this instead of tests, and build nothing
    #[arg(last = true, conflicts_with = "filter")]
    command: Vec<String>,
    /// Make systemd the command's PID 1
    #[arg(long, requires = "command")]
    systemd: bool,
    /// Give up on a guest after this many seconds
    #[arg(long, default_value_t = TIMEOUT.as_secs())]
    timeout: u64,
}

pub const TIMEOUT: Duration = Duration::from_secs(1800);

pub fn run(args: &Args) -> Result<()> {
    let timeout = Duration::from_secs(args.timeout);
    if !args.command.is_empty() {
        return args.kernel.iter().try_for_each(|&series| {
            let machine = Machine {
                kernel: &Kernel::get(series)?,
                systemd: args.systemd,
                timeout,
                prefix: "",
            };
            machine.run(&env::current_dir()?, &args.command)
        });
    }
    let product = artifacts::build(cargo().args(["build", "--package", "dnsdrop"]))?;
    let tests = artifacts::build(cargo().args(["test", "--no-run", "--package", "dnsdrop-tests"]))?;
    let suite = Suite {
        product: product.program("dnsdrop")?,
        tests: tests.test("incidents")?,
        filter: &args.filter,
        timeout,
    };
    args.kernel.iter().try_for_each(|&series| suite.run(series))
}

/// The incident tests, and the binary that they try.
pub struct Suite<'a> {
    pub product: &'a Path,
    pub tests: &'a Path,
    /// Parts of test names; empty for the standard choice.
    pub filter: &'a [String],
    pub timeout: Duration,
}

impl Suite<'_> {
    pub fn run(&self, series: Series) -> Result<()> {
        let list = Command::new(self.tests)
            .arg("--list")
            .args(self.filter)
            .read()?;
        let names: Vec<String> = list
            .lines()
            .filter_map(|line| Some(line.strip_suffix(": test")?.to_owned()))
            .collect();
        let boots = match self.filter {
            [] => plan::standard(series, &names)?,
            _ => plan::boots(names.iter()),
        };
        ensure!(
            !boots.is_empty(),
            "no test to run under Linux {}",
            series.name()
        );

        let kernel = Kernel::get(series)?;
        let image = target_dir().join(format!("guest-image-{}.tar", series.name()));
        if boots.iter().any(|boot| boot.has_kubelet) {
            setup::kubernetes()?;
            dist::image::write_for_tests(self.product, &image)?;
        }
        let mut result = Ok(());
        for boot in boots {
            let mut command = vec!["env".to_owned()];
            command.extend(test_settings());
            command.extend([
                format!("DNSDROP_BIN={}", self.product.display()),
                format!("DNSDROP_IMAGE={}", image.display()),
                self.tests.display().to_string(),
            ]);
            // One at a time: these tests change machine-wide settings.
            command.extend(["--include-ignored", "--test-threads=1", "--exact"].map(String::from));
            // Some print figures, which the harness would hide when they pass.
            command.push("--show-output".to_owned());
            command.extend(boot.tests);
            let machine = Machine {
                kernel: &kernel,
                systemd: boot.systemd,
                timeout: self.timeout,
                prefix: &format!("[{}] ", series.name()),
            };
            let name = format!("guest with Linux {}", series.name());
            result = result.and(timed(&name, || {
                machine.run(&root().join("tests"), &command)
            }));
        }
        result
    }
}
