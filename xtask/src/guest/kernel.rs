//! Debian's kernels, unpacked into the cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::release::Arch;
use crate::setup::apt;
use crate::shell::{Run, cache_dir};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Series {
    /// Debian 11's, whose `kfree_skb` gives no reason
    #[value(name = "5.10")]
    V5_10,
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
    #[value(name = "6.12-arm64")]
    V6_12Arm64,
}

impl Series {
    pub fn name(self) -> &'static str {
        match self {
            Self::V5_10 => "5.10",
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
            Self::V6_12Arm64 => "6.12-arm64",
        }
    }

    pub fn arch(self) -> Arch {
        if self == Self::V6_12Arm64 {
            Arch::Arm64
        } else {
            Arch::Amd64
        }
    }

    /// The meta-package, and the release to take it from if not Debian 12.
    fn package(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::V5_10 => ("linux-image-amd64", Some("bullseye")),
            Self::V6_1 => ("linux-image-amd64", None),
            Self::V6_12 => ("linux-image-6.12-amd64", None),
            Self::V6_12Arm64 => ("linux-image-6.12-arm64", None),
        }
    }
}

pub struct Kernel {
    pub arch: Arch,
    folder: PathBuf,
    /// As `uname -r` prints it.
    release: String,
}

impl Kernel {
    pub fn get(series: Series) -> Result<Self> {
        let arch = series.arch();
        apt::install(&[
            if arch == Arch::Arm64 {
                "qemu-system-arm"
            } else {
                "qemu-system-x86"
            },
            "busybox-static",
            "cpio",
            "kmod",
            "xz-utils",
        ])?;
        let folder = cache_dir().join("kernels").join(series.name());
        if !folder.exists() {
            let (package, suite) = series.package();
            apt::unpack_target(&folder, package, suite, arch)?;
        }
        let release = fs::read_dir(folder.join("boot"))?
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .find_map(|file| Some(file.strip_prefix("vmlinuz-")?.to_owned()))
            .filter(|release| {
                release.starts_with(&format!("{}.", series.name().trim_end_matches("-arm64")))
            })
            .with_context(|| format!("{} holds no Linux {}", folder.display(), series.name()))?;
        let kernel = Self {
            arch,
            folder,
            release,
        };
        if !kernel.modules().join("modules.dep").exists() {
            let mut depmod = Command::new("/sbin/depmod");
            depmod
                .arg("-b")
                .arg(&kernel.folder)
                .arg(&kernel.release)
                .run()?;
        }
        Ok(kernel)
    }

    pub fn image(&self) -> PathBuf {
        self.folder.join(format!("boot/vmlinuz-{}", self.release))
    }

    pub fn modules(&self) -> PathBuf {
        self.folder.join("lib/modules").join(&self.release)
    }

    /// Copies `modules` and those that they need into `folder`, named so that they sort in load order.
    pub fn copy_modules(&self, modules: &[&str], folder: &Path) -> Result<()> {
        let plan = Command::new("/sbin/modprobe")
            .args(["--config", "/dev/null", "--all", "--show-depends"])
            .args(["--set-version", &self.release, "--dirname"])
            .arg(&self.folder)
            .args(modules)
            .read()?;
        let mut copied = Vec::new();
        for file in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
            let file = file.trim_end();
            if copied.contains(&file) {
                continue;
            }
            let copy = fs::File::create(folder.join(format!("{:02}.ko", copied.len())))?;
            // With --force, xz passes an uncompressed module through.
            let mut xz = Command::new("xz");
            xz.args(["--decompress", "--force", "--stdout", file])
                .stdout(copy)
                .run()?;
            copied.push(file);
        }
        Ok(())
    }
}
