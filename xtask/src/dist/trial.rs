//! Tries the packages as someone who downloads them would.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::Packages;
use crate::release::{Arch, VERSION};
use crate::setup::apt;
use crate::shell::{Run, as_root};

pub fn run_demo_from(packages: &Packages) -> Result<()> {
    let listing = Command::new("dpkg-deb")
        .arg("--contents")
        .arg(&packages.deb)
        .read()?;
    ensure!(
        listing.contains("/systemd/system/dnsdrop.service") && !listing.contains(".wants/"),
        "the .deb must carry the service, and leave it off:\n{listing}"
    );
    let ways = [
        (
            &packages.tarball,
            r#"tar -xzf "$0" --strip-components=1"#,
            "dnsdrop",
        ),
        (
            &packages.deb,
            r#"dpkg-deb --extract "$0" ."#,
            "usr/bin/dnsdrop",
        ),
        (
            &packages.image,
            r#"tar -xOf "$0" layer.tar | tar -x"#,
            "usr/bin/dnsdrop",
        ),
    ];
    for (package, unpack, binary) in ways {
        let folder = tempfile::tempdir()?;
        let mut sh = Command::new("sh");
        sh.current_dir(&folder)
            .args(["-ec", unpack])
            .arg(package)
            .run()?;
        let binary = folder.path().join(binary);
        let headers = Command::new("readelf")
            .arg("--program-headers")
            .arg(&binary)
            .read()?;
        ensure!(
            !headers.contains("INTERP"),
            "{} is not static",
            package.display()
        );

        // With no PATH, it can find no other program.
        let capture = as_root("env")
            .args(["--ignore-environment", "PATH=/nonexistent"])
            .arg(binary)
            .args(["demo", "-o", "json"])
            .read()?;
        let mut causes = BTreeSet::new();
        for line in capture.lines() {
            let record: Value = serde_json::from_str(line)?;
            causes.extend(record["cause"].as_str().map(str::to_owned));
        }
        causes.remove("unknown");
        ensure!(
            causes.len() >= 3,
            "demo from {} found only {causes:?}",
            package.display()
        );
        eprintln!("{}: demo found {causes:?}", package.display());
    }
    Ok(())
}

/// User-mode emulation has no `bpf` call, so this shows only that the binary starts.
pub fn under_emulation(binary: &Path, arch: Arch) -> Result<()> {
    apt::install(&["qemu-user"])?;
    let mut qemu = Command::new(format!("qemu-{}", arch.machine()));
    let version = qemu.arg(binary).arg("--version").read()?;
    ensure!(
        version.contains(VERSION),
        "{} printed {version:?}",
        binary.display()
    );
    Ok(())
}
