//! Programs from conda-forge, for what Debian lacks.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, cache_dir, find_program};

/// Makes the environment `name` in the cache, unless it has every package. A package is `NAME` or
/// `NAME=VERSION`.
pub fn environment(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = cache_dir().join(name);
    let installed: Vec<String> = fs::read_dir(prefix.join("conda-meta"))
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .collect();
    let has = |package: &&str| {
        let start = package.replace('=', "-");
        installed.iter().any(|file| file.starts_with(&start))
    };
    if packages.iter().all(has) {
        return Ok(prefix);
    }

    let client = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find_map(find_program)
        .with_context(|| {
            format!(
                "{} must come from conda-forge: put micromamba, mamba or conda on PATH and run \
                 this again (micromamba is one file; see mamba.readthedocs.io)",
                packages.join(", ")
            )
        })?;
    eprintln!("installing {}", packages.join(" "));
    if prefix.exists() {
        fs::remove_dir_all(&prefix)?;
    }
    Command::new(client)
        .args(["create", "--yes", "--quiet", "--channel", "conda-forge"])
        // The packages are static programs or plain files; rust-src would pull in a compiler.
        .arg("--no-deps")
        .arg("--prefix")
        .arg(&prefix)
        .args(packages)
        .run()?;
    Ok(prefix)
}
