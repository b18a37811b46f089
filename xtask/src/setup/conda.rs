//! Programs from conda-forge, for what Debian lacks.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::apt;
use crate::shell::{Run, cache_dir, find_program, root};

const RATTLER: &str = "py-rattler==0.28.0";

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

    eprintln!("installing {}", packages.join(" "));
    if prefix.exists() {
        fs::remove_dir_all(&prefix)?;
    }
    // Neither way installs dependencies: the packages are static programs or plain files, and
    // rust-src would pull in a compiler.
    let clients = ["micromamba", "mamba", "conda"];
    let mut create = match clients.into_iter().find_map(find_program) {
        // The user's own client knows their mirror.
        Some(client) => {
            let mut client = Command::new(client);
            client.args(["create", "--yes", "--quiet", "--channel", "conda-forge"]);
            client.args(["--no-deps", "--prefix"]);
            client
        }
        None => rattler()?,
    };
    create.arg(&prefix).args(packages).run()?;
    Ok(prefix)
}

/// Debian has no conda client, so this makes one of rattler, the conda project's library.
fn rattler() -> Result<Command> {
    apt::install(&["ca-certificates", "python3-venv"])?;
    let venv = cache_dir().join("rattler");
    let python = venv.join("bin/python");
    Command::new("/usr/bin/python3")
        .args(["-m", "venv"])
        .arg(&venv)
        .run()?;
    Command::new(&python)
        .args([
            "-m",
            "pip",
            "install",
            "--quiet",
            "--only-binary=:all:",
            RATTLER,
        ])
        .run()?;
    let mut script = Command::new(python);
    script.arg(root().join("xtask/src/setup/conda_install.py"));
    Ok(script)
}
