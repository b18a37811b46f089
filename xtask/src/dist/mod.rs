//! The packages: a tarball, a .deb and an image archive for each architecture.

mod contents;
pub mod image;
mod krew;
mod notices;
mod trial;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::ebpf;
use crate::release::{self, Arch, VERSION};
use crate::shell::{Run, root, timed};
use contents::{Contents, put};

#[derive(clap::Args)]
pub struct Args {
    /// Build only for this architecture; repeatable
    #[arg(long, default_values = ["amd64", "arm64"])]
    arch: Vec<Arch>,
    /// Where the tarballs will be published, for krew.yaml. `krew install --archive` needs none
    #[arg(long, default_value = "https://example.invalid")]
    url: String,
}

struct Packages {
    tarball: PathBuf,
    deb: PathBuf,
    image: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    ebpf::check_fresh()?;
    let dist = root().join("dist");
    let native = timed("build for this machine", release::build)?;
    for &arch in &args.arch {
        timed(&format!("packages for {}", arch.name()), || {
            let binary = release::build_for(arch)?;
            if arch != Arch::NATIVE {
                trial::under_emulation(&binary, arch)?;
            }
            let contents = Contents::gather(&binary, &native, arch)?;
            // deploy/Dockerfile copies this.
            contents.lay_out_image(&dist.join(format!("linux-{}", arch.name())))?;
            pack(&contents, &dist)
        })?;
    }
    krew::write(&dist, &args.arch, &args.url)?;
    Command::new("sh")
        .current_dir(&dist)
        .args(["-c", "sha256sum dnsdrop* | tee SHA256SUMS"])
        .run()
}

/// Packs `binary`, and checks that each package works on its own.
pub fn try_packages(binary: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let contents = Contents::gather(binary, binary, Arch::NATIVE)?;
    trial::run_demo_from(&pack(&contents, folder.path())?)
}

fn pack(contents: &Contents, folder: &Path) -> Result<Packages> {
    let arch = contents.arch.name();
    let name = format!("dnsdrop-{VERSION}-linux-{arch}");
    let packages = Packages {
        tarball: folder.join(format!("{name}.tar.gz")),
        deb: folder.join(format!("dnsdrop_{VERSION}_{arch}.deb")),
        image: folder.join(format!("{name}-image.tar")),
    };
    let work = tempfile::tempdir()?;
    let tree = |name: &str| work.path().join(name);

    contents.lay_out_tarball(&tree(&name))?;
    tar(work.path(), &packages.tarball)
        .args(["--gzip", &name])
        .run()?;

    contents.lay_out_deb(&tree("deb"))?;
    let kilobytes = fs::metadata(&contents.binary)?.len() / 1024;
    let control = format!(
        "Package: dnsdrop\nVersion: {VERSION}\nArchitecture: {arch}\n\
         Maintainer: The dnsdrop contributors\nInstalled-Size: {kilobytes}\n\
         Section: net\nPriority: optional\n\
         Description: show why DNS and VPN packets are dropped\n \
         An eBPF tracer that says which packet died, whose it was, what killed it\n \
         and what to change. It needs Linux 5.8 or later, with BTF.\n"
    );
    put(&tree("deb/DEBIAN/control"), control.as_bytes(), 0o644)?;
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .args([&tree("deb"), &packages.deb])
        .read()?;

    contents.lay_out_image(&tree("image"))?;
    image::write(&tree("image"), contents.arch, &packages.image)?;
    Ok(packages)
}

/// Archives names in `folder`, with nothing of this machine's users or clock.
fn tar(folder: &Path, archive: &Path) -> Command {
    let mut tar = Command::new("tar");
    tar.current_dir(folder)
        .args(["--create", "--sort=name", "--mtime=2000-01-01 00:00Z"])
        .args(["--owner=0", "--group=0", "--numeric-owner", "--file"])
        .arg(archive);
    tar
}
