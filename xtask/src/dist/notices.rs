//! The licences of all that is linked into the binary.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::release::Arch;
use crate::shell::{Run, cargo};

pub fn text(arch: Arch) -> Result<String> {
    let package = arch.libc_package();
    let version = Command::new("dpkg-query")
        .args(["--show", "--showformat=${Version}", &package])
        .read()?;
    let mut sections = vec![
        format!(
            "dnsdrop is linked statically with the GNU C Library, from Debian's {package} {version}.\n\
             That library is under the GNU Lesser General Public License, version 2.1 or later.\n\
             Its source is Debian's source package glibc. To link dnsdrop with another build of it,\n\
             install that build and run `cargo xtask dist` in dnsdrop's source tree.\n\n\
             It is also linked with Rust's standard library (MIT OR Apache-2.0), with GCC's runtime\n\
             (under the GCC Runtime Library Exception), and with the crates listed below.\n"
        ),
        fs::read_to_string(format!("/usr/share/doc/{package}/copyright"))
            .with_context(|| format!("cannot read the copyright file of {package}"))?,
        fs::read_to_string("/usr/share/common-licenses/LGPL-2.1")?,
    ];

    let mut list = String::new();
    let mut users_by_text: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for package in linked_crates(arch)? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let (name, licence) = (
            format!("{} {}", field("name"), field("version")),
            field("license"),
        );
        ensure!(is_permissive(licence), "{name} has the licence `{licence}`");
        list += &format!("{name}: {licence}\n");
        for text in licence_files(&Path::new(field("manifest_path")).with_file_name(""))? {
            users_by_text.entry(text).or_default().push(name.clone());
        }
    }
    sections.push(list);
    for (text, users) in users_by_text {
        sections.push(format!("For {}:\n\n{text}\n", users.join(", ")));
    }
    Ok(sections.join(&format!("\n{}\n\n", "=".repeat(80))))
}

/// Cargo's description of each, less our own.
fn linked_crates(arch: Arch) -> Result<Vec<Value>> {
    let tree = cargo()
        .args(["tree", "--locked", "--package=dnsdrop", "--prefix=none"])
        .args(["--edges=normal,no-proc-macro", "--target", &arch.target()])
        .read()?;
    let linked: BTreeSet<_> = tree
        .lines()
        .filter_map(|line| line.trim_end_matches(" (*)").split_once(" v"))
        .collect();
    let metadata = cargo()
        .args(["metadata", "--locked", "--format-version=1"])
        .args(["--filter-platform", &arch.target()])
        .read()?;
    let mut metadata: Value = serde_json::from_str(&metadata)?;
    let mut packages: Vec<Value> = serde_json::from_value(metadata["packages"].take())?;
    packages.retain(|package| {
        let id = package["name"].as_str().zip(package["version"].as_str());
        id.is_some_and(|id| linked.contains(&id))
    });
    Ok(packages)
}

fn licence_files(folder: &Path) -> Result<BTreeSet<String>> {
    let mut texts = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        let starts = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"];
        if entry.path().is_file() && starts.iter().any(|start| name.starts_with(start)) {
            texts.insert(
                String::from_utf8_lossy(&fs::read(entry.path())?)
                    .trim_end()
                    .to_owned(),
            );
        }
    }
    Ok(texts)
}

/// Whether an SPDX expression can be met without copyleft.
fn is_permissive(licence: &str) -> bool {
    let is_copyleft = |text: &str| {
        ["GPL", "MPL", "EPL", "CDDL"]
            .iter()
            .any(|id| text.contains(id))
    };
    !licence.is_empty()
        && licence
            .split(" AND ")
            .all(|term| term.split(" OR ").any(|choice| !is_copyleft(choice)))
}

#[cfg(test)]
mod tests {
    use super::is_permissive;

    #[test]
    fn copyleft_passes_only_as_one_choice_among_others() {
        assert!(is_permissive("MIT OR LGPL-2.1-or-later"));
        assert!(is_permissive("(MIT OR Apache-2.0) AND Unicode-3.0"));
        assert!(!is_permissive("MIT AND MPL-2.0"));
        assert!(!is_permissive(""));
    }
}
