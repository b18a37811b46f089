//! The executables that a cargo command built.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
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

/// The names of the tests that a test binary selects with these arguments.
pub fn list_tests(binary: &Path, arguments: &[String]) -> Result<Vec<String>> {
    let list = Command::new(binary).arg("--list").args(arguments).read()?;
    let names = list.lines().filter_map(|line| line.strip_suffix(": test"));
    Ok(names.map(str::to_owned).collect())
}

/// The test harness calls it a success when a filter matches nothing.
pub fn ensure_each_matches(filter: &[String], names: &[String]) -> Result<()> {
    for part in filter {
        ensure!(
            names.iter().any(|name| name.contains(part)),
            "no test that would run has `{part}` in its name"
        );
    }
    Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_filter_that_matches_nothing_is_an_error() {
        let names = list_tests(&std::env::current_exe().unwrap(), &[]).unwrap();
        let filter = ["artifacts::", "no_such_test"].map(String::from);
        ensure_each_matches(&filter[..1], &names).unwrap();
        let error = ensure_each_matches(&filter, &names).unwrap_err();
        assert!(error.to_string().contains("`no_such_test`"), "{error}");
    }
}
