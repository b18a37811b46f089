//! Debian packages.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use crate::release::Arch;
use crate::shell::{Run, find_program};

/// Whether the package lists are fresh. Holding it also keeps our threads off dpkg's lock.
static UPDATED: Mutex<bool> = Mutex::new(false);

/// Installs those of `packages` that are missing.
pub fn install(packages: &[&str]) -> Result<()> {
    ensure!(
        find_program("apt-get").is_some(),
        "this needs Debian's {}; docs/development.md says how to work on another system",
        packages.join(", ")
    );
    let mut missing = packages.to_vec();
    missing.retain(|package| !is_installed(package));
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("installing {}", missing.join(" "));
    with_fresh_lists(|| {
        apt_get()
            .args(["install", "-y", "--no-install-recommends"])
            .args(missing)
            .run()
    })
}

/// Unpacks packages into `folder` without installing them, so that no service starts.
pub fn unpack(folder: &Path, packages: &[&str]) -> Result<()> {
    unless_there(folder, packages, || {
        Archive::default().unpack(folder, packages)
    })
}

/// Unpacks packages, and all that they need and this machine lacks, as a tree to lay over its root.
/// Of another architecture's packages it lacks all.
pub fn unpack_layer(folder: &Path, packages: &[&str], arch: Arch) -> Result<()> {
    unless_there(folder, packages, || {
        let state = tempfile::tempdir()?;
        let archive = Archive::new(None, arch, state.path())?;
        let plan = archive
            .command("apt-get")
            .args(["--simulate", "install", "--no-install-recommends"])
            .args(packages)
            .read()?;
        let needed = plan
            .lines()
            .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        let all: BTreeSet<_> = needed.chain(packages.iter().copied()).collect();
        archive.unpack(folder, &Vec::from_iter(all))?;
        // These are links into /usr, which a folder of the same name would hide.
        for merged in ["bin", "lib", "sbin"].map(|name| folder.join(name)) {
            if merged.exists() {
                let mut copy = Command::new("cp");
                copy.arg("--archive")
                    .arg(&merged)
                    .arg(folder.join("usr"))
                    .run()?;
                fs::remove_dir_all(merged)?;
            }
        }
        Ok(())
    })
}

/// Has `fill` make `folder` anew, unless it was made of these very packages.
fn unless_there(folder: &Path, packages: &[&str], fill: impl FnOnce() -> Result<()>) -> Result<()> {
    let (stamp, list) = (folder.join(".packages"), packages.join("\n"));
    if fs::read_to_string(&stamp).is_ok_and(|made_of| made_of == list) {
        return Ok(());
    }
    with_fresh_lists(|| {
        if folder.exists() {
            fs::remove_dir_all(folder)?;
        }
        fill()
    })?;
    Ok(fs::write(stamp, list)?)
}

/// Unpacks the package that `meta_package` stands for, from this Debian release or from `suite`.
pub fn unpack_target(
    folder: &Path,
    meta_package: &str,
    suite: Option<&str>,
    arch: Arch,
) -> Result<()> {
    with_fresh_lists(|| {
        let state = tempfile::tempdir()?;
        let archive = Archive::new(suite, arch, state.path())?;
        let mut depends = archive.command("apt-cache");
        let depends = depends.args(["depends", meta_package]).read()?;
        let package = depends
            .lines()
            .find_map(|line| line.trim().strip_prefix("Depends: "))
            .with_context(|| format!("{meta_package} depends on nothing"))?;
        archive.unpack(folder, &[package])
    })
}

/// The apt options that select where packages come from.
#[derive(Default)]
struct Archive(Vec<String>);

impl Archive {
    /// The lists of another release or architecture go to `state`, so the machine's apt never learns
    /// of them.
    fn new(suite: Option<&str>, arch: Arch, state: &Path) -> Result<Self> {
        if suite.is_none() && arch == Arch::NATIVE {
            return Ok(Self::default());
        }
        fs::create_dir_all(state.join("lists/partial"))?;
        let mut archive = Self(vec![
            format!("Dir::State::Lists={}/lists", state.display()),
            format!("Dir::Cache={}", state.display()),
            "Dir::State::status=/dev/null".to_owned(),
            format!("APT::Architecture={}", arch.name()),
            format!("APT::Architectures={}", arch.name()),
        ]);
        if let Some(suite) = suite {
            let mirrors = Command::new("apt-get")
                .args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"])
                .read()?;
            let mirror = mirrors.lines().next().context("apt has no Debian mirror")?;
            let sources = state.join("sources.list");
            fs::write(&sources, format!("deb {mirror} {suite} main\n"))?;
            archive.0.extend([
                format!("Dir::Etc::SourceList={}", sources.display()),
                "Dir::Etc::SourceParts=-".to_owned(),
            ]);
        }
        let mut update = archive.command("apt-get");
        update.args(["-qq", "--error-on=any", "update"]).run()?;
        Ok(archive)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LC_ALL", "C");
        for option in &self.0 {
            command.args(["-o", option]);
        }
        command
    }

    /// `folder` appears only once it is whole.
    fn unpack(&self, folder: &Path, packages: &[&str]) -> Result<()> {
        eprintln!("unpacking {}", packages.join(" "));
        let parent = folder.parent().context("cannot unpack into /")?;
        fs::create_dir_all(parent)?;
        let work = tempfile::tempdir_in(parent)?;
        self.command("apt-get")
            .current_dir(&work)
            .args(["-qq", "download"])
            .args(packages)
            .run()?;
        let debs: Vec<_> = fs::read_dir(&work)?.collect::<Result<_, _>>()?;
        let tree = work.path().join("tree");
        for deb in debs {
            let mut extract = Command::new("dpkg-deb");
            extract.arg("--extract").arg(deb.path()).arg(&tree).run()?;
        }
        Ok(fs::rename(tree, folder)?)
    }
}

fn with_fresh_lists<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut updated = UPDATED.lock().expect("no thread panics while it runs apt");
    if !*updated {
        apt_get().arg("update").run()?;
        *updated = true;
    }
    work()
}

fn is_installed(package: &str) -> bool {
    Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}", package])
        .output()
        .is_ok_and(|output| output.stdout.starts_with(b"installed"))
}

fn apt_get() -> Command {
    let mut command = crate::shell::as_root("env");
    command
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"])
        .args(["-o", "DPkg::Lock::Timeout=300"])
        .stdout(Stdio::null());
    command
}
