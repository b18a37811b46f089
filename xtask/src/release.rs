//! The optimised, statically linked build that is tested, measured and shipped.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use crate::artifacts;
use crate::setup::{apt, rust};
use crate::shell::{cargo, target_dir};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") {
        Self::Arm64
    } else {
        Self::Amd64
    };

    /// As Debian and container images call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As the kernel and compilers call it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    /// The Debian package whose C library is linked in.
    pub fn libc_package(self) -> String {
        if self == Self::NATIVE {
            "libc6-dev".to_owned()
        } else {
            format!("libc6-dev-{}-cross", self.name())
        }
    }
}

/// Builds the binary for this machine.
pub fn build() -> Result<PathBuf> {
    build_for(Arch::NATIVE)
}

pub fn build_for(arch: Arch) -> Result<PathBuf> {
    let built = artifacts::build(command("build", arch)?.args(["--package", "dnsdrop"]))?;
    Ok(built.program("dnsdrop")?.to_owned())
}

/// `cargo SUBCOMMAND` with the release's settings. All that use it share one build of each crate.
pub fn command(subcommand: &str, arch: Arch) -> Result<Command> {
    let mut flags = vec!["-Ctarget-feature=+crt-static".to_owned()];
    flags.extend(rust::remap_crates()?);
    let mut cargo = if arch == Arch::NATIVE {
        let mut cargo = cargo();
        cargo.arg(subcommand);
        cargo
    } else {
        let compiler = format!("{}-linux-gnu-gcc", arch.machine());
        let package = format!("gcc-{}-linux-gnu", arch.machine().replace('_', "-"));
        apt::install(&[&package, &arch.libc_package()])?;
        // Building the standard library works where rustup cannot download one.
        let source = rust::RustSource::get()?;
        flags.extend([format!("-Clinker={compiler}"), source.remap()]);
        let mut cargo = source.cargo();
        cargo.args([subcommand, "-Zbuild-std=std,panic_abort"]);
        // Macro crates rebuild when RUSTC_BOOTSTRAP changes, and all that uses them follows.
        cargo.arg("--target-dir").arg(target_dir().join("cross"));
        cargo
    };
    cargo
        .args(["--locked", "--release", "--target", &arch.target()])
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(cargo)
}

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
