//! The executables that a cargo command built.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::Run;

pub struct Artifacts(pub Vec<Executable>);

pub struct Executable {
    /// The name of its cargo target.
    pub name: String,
    pub path: PathBuf,
    /// Its package's folder, where its tests expect to run.
    pub package: PathBuf,
    pub is_test: bool,
}

/// Runs a `cargo build` or `cargo test --no-run`.
pub fn build(cargo: &mut Command) -> Result<Artifacts> {
    let messages = cargo
        .args(["--quiet", "--message-format=json-render-diagnostics"])
        .read()?;
    let executables = messages.lines().filter_map(|line| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some(Executable {
            name: message["target"]["name"].as_str()?.to_owned(),
            path: message["executable"].as_str()?.into(),
            package: Path::new(message["manifest_path"].as_str()?)
                .parent()?
                .into(),
            is_test: message["profile"]["test"].as_bool()?,
        })
    });
    Ok(Artifacts(executables.collect()))
}

impl Artifacts {
    pub fn program(&self, name: &str) -> Result<&Path> {
        self.find(name, false)
    }

    pub fn test(&self, name: &str) -> Result<&Path> {
        self.find(name, true)
    }

    fn find(&self, name: &str, is_test: bool) -> Result<&Path> {
        let mut all = self.0.iter();
        let found = all.find(|built| built.name == name && built.is_test == is_test);
        Ok(&found
            .with_context(|| format!("cargo built no `{name}`"))?
            .path)
    }
}
