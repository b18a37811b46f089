//! Tests that need function probes, modules or machine-wide settings, under Debian's kernels.

mod kernel;
mod machine;
mod plan;

use std::env;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

pub use kernel::{Kernel, Series};
pub use machine::Machine;
pub use plan::is_real;

use crate::release::{self, Arch};
use crate::shell::{cargo, root, target_dir, test_settings, timed};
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
    /// Give the command the programs of the `real` tests, such as Docker and firewalld
    #[arg(long, requires = "command")]
    real: bool,
    /// Give up on a guest after this many seconds
    #[arg(long, default_value_t = TIMEOUT.as_secs())]
    timeout: u64,
}

pub const TIMEOUT: Duration = Duration::from_secs(1800);

pub fn run(args: &Args) -> Result<()> {
    let timeout = Duration::from_secs(args.timeout);
    if !args.command.is_empty() {
        let layer = args.real.then(setup::real_programs).transpose()?;
        return args.kernel.iter().try_for_each(|&series| {
            let machine = Machine {
                kernel: &Kernel::get(series)?,
                systemd: args.systemd,
                layer: layer.as_deref(),
                timeout,
                prefix: "",
            };
            machine.run(&env::current_dir()?, &args.command)
        });
    }
    // The whole workspace, so that the dependencies have the features of other debug builds.
    let built =
        artifacts::build(cargo().args(["build", "--workspace", "--bins", "--test", "incidents"]))?;
    let names = artifacts::list_tests(built.test("incidents")?, &[])?;
    artifacts::ensure_each_matches(&args.filter, &names)?;
    let suite = Suite {
        product: built.program("dnsdrop")?,
        tests: built.test("incidents")?,
        filter: &args.filter,
        timeout,
    };
    args.kernel.iter().try_for_each(|&series| suite.run(series))
}

/// Runs the founding incidents, or those that `filter` names, with the arm64 build under an arm64
/// kernel. `native` only gives the tests' names.
pub fn run_arm64(native: &Suite) -> Result<()> {
    let mut names = artifacts::list_tests(native.tests, native.filter)?;
    // The guest has no Kubernetes for its architecture, so `kubernetes::founding` is left out.
    names.retain(|name| !native.filter.is_empty() || name.starts_with("founding::"));
    let mut cargo = release::command("build", Arch::Arm64)?;
    let built = artifacts::build(cargo.args([
        "--package",
        "dnsdrop",
        "--package",
        "dnsdrop-tests",
        "--bins",
        "--test",
        "incidents",
    ]))?;
    let suite = Suite {
        product: built.program("dnsdrop")?,
        tests: built.test("incidents")?,
        ..*native
    };
    suite.boot(Series::V6_12Arm64, plan::boots(names.iter()))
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
        let names = artifacts::list_tests(self.tests, self.filter)?;
        let boots = match self.filter {
            [] => plan::standard(series, &names)?,
            _ => plan::boots(names.iter()),
        };
        self.boot(series, boots)
    }

    /// Runs the tests in modules named `real`.
    pub fn run_real(&self) -> Result<()> {
        let names = artifacts::list_tests(self.tests, self.filter)?;
        self.boot(
            Series::V6_12,
            plan::boots(names.iter().filter(|name| plan::is_real(name))),
        )
    }

    fn boot(&self, series: Series, boots: Vec<plan::Boot>) -> Result<()> {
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
            let layer = match series.arch() {
                Arch::Arm64 => Some(setup::arm64_programs()?),
                Arch::Amd64 => boot
                    .has_real_programs
                    .then(setup::real_programs)
                    .transpose()?,
            };
            let machine = Machine {
                kernel: &kernel,
                systemd: boot.systemd,
                layer: layer.as_deref(),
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
