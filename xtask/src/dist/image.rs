//! A container image in the format of `docker save`, which ctr, podman and kind import too.
//! Making it needs no container engine. deploy/Dockerfile describes the same image.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::{put, tar};
use crate::release::{Arch, VERSION};
use crate::shell::Run;

/// Makes an image of the files under `tree`.
pub fn write(tree: &Path, arch: Arch, archive: &Path) -> Result<()> {
    let work = tempfile::tempdir()?;
    let layer = work.path().join("layer.tar");
    tar(tree, &layer).arg(".").run()?;
    let config = json!({
        "architecture": arch.name(),
        "os": "linux",
        "config": {
            "Env": ["PATH=/usr/bin"],
            "Entrypoint": ["/usr/bin/dnsdrop"],
            "Cmd": ["--help"],
        },
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer)?)]},
    });
    let manifest = json!([{
        "Config": "config.json",
        "RepoTags": [format!("localhost/dnsdrop:{VERSION}")],
        "Layers": ["layer.tar"],
    }]);
    fs::write(work.path().join("config.json"), config.to_string())?;
    fs::write(work.path().join("manifest.json"), manifest.to_string())?;
    tar(work.path(), archive)
        .args(["manifest.json", "config.json", "layer.tar"])
        .run()
}

/// An image of `binary` alone, with its shared libraries if it is a debug build.
pub fn write_for_tests(binary: &Path, archive: &Path) -> Result<()> {
    let tree = tempfile::tempdir()?;
    let copy = tree.path().join("usr/bin/dnsdrop");
    put(&copy, &fs::read(binary)?, 0o755)?;
    Command::new("strip").arg(copy).run()?;
    let libraries = String::from_utf8(Command::new("ldd").arg(binary).output()?.stdout)?;
    for word in libraries.split_whitespace() {
        if let Some(inside) = word.strip_prefix('/') {
            put(&tree.path().join(inside), &fs::read(word)?, 0o755)?;
        }
    }
    write(tree.path(), Arch::NATIVE, archive)
}

pub fn sha256(file: &Path) -> Result<String> {
    let mut line = Command::new("sha256sum").arg(file).read()?;
    line.truncate(64);
    Ok(line)
}
