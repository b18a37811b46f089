//! What stable Rust needs to build for targets that it has no standard library for.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result};

use super::{apt, conda};
use crate::shell::{Run, cache_dir, cargo, path_with};

/// bpf-linker reads rustc's bitcode, so its LLVM must be no older than rustc's.
const LLVM: &str = "22";
const BPF_LINKER: &str = "0.13.0";

pub fn bpf_linker() -> Result<PathBuf> {
    let prefix = cache_dir().join("bpf-linker");
    let linker = prefix.join("bin/bpf-linker");
    let version = Command::new(&linker).arg("--version").output();
    if version.is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains(BPF_LINKER)) {
        return Ok(linker);
    }
    apt::install(&[&format!("llvm-{LLVM}-dev"), &format!("libpolly-{LLVM}-dev")])?;
    let llvm = format!("/usr/lib/llvm-{LLVM}/bin");
    eprintln!("building bpf-linker {BPF_LINKER}");
    cargo()
        .args(["install", "--quiet", "--locked", "--force", "bpf-linker"])
        .args(["--version", BPF_LINKER, "--no-default-features"])
        .arg(format!("--features=llvm-{LLVM}"))
        // The work is all LLVM's, so an optimised build would only take longer to make.
        .arg("--debug")
        .arg("--root")
        .arg(&prefix)
        .env("PATH", path_with(Path::new(&llvm)))
        .run()?;
    Ok(linker)
}

/// The flags that keep the folders of downloaded crates out of what is built.
pub fn remap_crates() -> Result<Vec<String>> {
    let home = env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cargo")))
        .context("neither CARGO_HOME nor HOME is set")?;
    let registries = fs::read_dir(home.join("registry/src"))
        .into_iter()
        .flatten();
    registries
        .map(|registry| {
            Ok(format!(
                "--remap-path-prefix={}=/crates",
                registry?.path().display()
            ))
        })
        .collect()
}

/// The source of the standard library.
pub struct RustSource(PathBuf);

impl RustSource {
    /// From rustup, or from conda-forge where rustup is absent or cannot download.
    pub fn get() -> Result<Self> {
        const LIBRARY: &str = "lib/rustlib/src/rust/library";
        let sysroot = Command::new("rustc").args(["--print", "sysroot"]).read()?;
        let own = Path::new(&sysroot).join(LIBRARY);
        let from_rustup = || {
            Command::new("rustup")
                .args(["component", "add", "rust-src"])
                .stderr(Stdio::null())
                .run()
        };
        if own.exists() || (!cache_dir().join("rust-src").exists() && from_rustup().is_ok()) {
            return Ok(Self(own));
        }
        let rustc = Command::new("rustc").arg("--version").read()?;
        let version = rustc.split(' ').nth(1).context("rustc gave no version")?;
        let prefix = conda::environment("rust-src", &[&format!("rust-src={version}")])?;
        Ok(Self(prefix.join(LIBRARY)))
    }

    /// The flag that keeps this folder's name out of what is built.
    pub fn remap(&self) -> String {
        format!("--remap-path-prefix={}=/rust", self.0.display())
    }

    /// A cargo that accepts `-Zbuild-std`.
    pub fn cargo(&self) -> Command {
        let mut cargo = cargo();
        cargo
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.0);
        cargo
    }
}
