//! The kernel object. It is committed, so that installing dnsdrop needs only stable Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::setup::rust::{RustSource, bpf_linker, remap_crates};
use crate::shell::{Run, root, target_dir};

const TARGET: &str = "bpfel-unknown-none";
const OBJECT: &str = "tracer/bpf/dnsdrop.bpf.o";
const HASHES: &str = "tracer/bpf/sources.sha256";
const SOURCES: [&str; 5] = [
    "tracer-ebpf/Cargo.toml",
    "tracer-ebpf/Cargo.lock",
    "tracer-ebpf/src",
    "tracer-common/Cargo.toml",
    "tracer-common/src",
];

/// Rebuilds the committed object and records what it was built from.
pub fn update() -> Result<()> {
    let built = build()?;
    fs::create_dir_all(root().join("tracer/bpf"))?;
    fs::write(root().join(OBJECT), fs::read(built)?)?;
    fs::write(root().join(HASHES), hashes()?)?;
    eprintln!("wrote {OBJECT}");
    Ok(())
}

/// Fails unless the committed object was built from today's sources.
pub fn check_fresh() -> Result<()> {
    let recorded = fs::read_to_string(root().join(HASHES)).unwrap_or_default();
    ensure!(
        recorded == hashes()?,
        "{OBJECT} is stale: run `cargo xtask ebpf` and commit tracer/bpf"
    );
    Ok(())
}

/// Builds the object, leaving the committed one alone.
pub fn build() -> Result<PathBuf> {
    cargo("build")?.run()?;
    let folder = build_dir().join(TARGET).join("release");
    let object = folder.join("dnsdrop.bpf.o");
    // DWARF is needed only to make the BTF. It is five sixths of the file, and aya would read it.
    let libraries = Command::new("rustc")
        .args(["--print", "target-libdir"])
        .read()?;
    let libraries = Path::new(&libraries);
    Command::new(libraries.with_file_name("bin/rust-objcopy"))
        .env("LD_LIBRARY_PATH", libraries.join("../../.."))
        .arg("--strip-debug")
        .args([&folder.join("tracer-ebpf"), &object])
        .run()?;
    Ok(object)
}

pub fn clippy() -> Result<()> {
    cargo("clippy")?.args(["--", "-D", "warnings"]).run()
}

fn build_dir() -> PathBuf {
    target_dir().join("ebpf")
}

fn cargo(subcommand: &str) -> Result<Command> {
    let linker = bpf_linker()?;
    let source = RustSource::get()?;

    let mut flags = vec![
        // aya wants one. The programs read registers by the running kernel's layout instead.
        r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
        // v3 brings 32-bit registers, whose bounds the verifier of Linux 5.8 tracks poorly.
        "-Ctarget-cpu=v2".to_owned(),
        "-Cdebuginfo=2".to_owned(),
        "-Clink-arg=--btf".to_owned(),
        format!("-Clinker={}", linker.display()),
    ];
    // The object's line table would otherwise name this machine's folders. The last match wins.
    flags.push(format!("--remap-path-prefix={}=/dnsdrop", root().display()));
    flags.extend(remap_crates()?);
    flags.push(source.remap());

    let mut cargo = source.cargo();
    cargo
        .current_dir(root().join("tracer-ebpf"))
        .args([subcommand, "--quiet", "--release", "-Zbuild-std=core"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(build_dir())
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(cargo)
}

/// The sources and the object, as `sha256sum --check` reads them.
fn hashes() -> Result<String> {
    let files = Command::new("find")
        .current_dir(root())
        .args(SOURCES)
        .args(["-type", "f", "-not", "-name", ".*"])
        .read()?;
    let mut files: Vec<&str> = files.lines().collect();
    files.sort_unstable();
    let sums = Command::new("sha256sum")
        .current_dir(root())
        .args(files)
        .arg(OBJECT)
        .read()?;
    Ok(sums + "\n")
}
