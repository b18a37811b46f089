//! The files in the packages, and where each package puts them.

use std::fs;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::notices;
use crate::release::Arch;
use crate::shell::{Run, root};

/// Each shell, the name of its completion file, and Debian's folder for that.
const SHELLS: [(&str, &str, &str); 3] = [
    ("bash", "dnsdrop", "bash-completion/completions"),
    ("zsh", "_dnsdrop", "zsh/vendor-completions"),
    ("fish", "dnsdrop.fish", "fish/vendor_completions.d"),
];

pub struct Contents {
    pub arch: Arch,
    pub binary: PathBuf,
    /// The same program for this machine, which prints its own man page and completions.
    native: PathBuf,
    notices: String,
}

impl Contents {
    pub fn gather(binary: &Path, native: &Path, arch: Arch) -> Result<Self> {
        Ok(Self {
            arch,
            binary: binary.to_owned(),
            native: native.to_owned(),
            notices: notices::text(arch)?,
        })
    }

    pub fn lay_out_tarball(&self, top: &Path) -> Result<()> {
        self.put_binary(&top.join("dnsdrop"))?;
        symlink("dnsdrop", top.join("kubectl-dnsdrop"))?;
        self.put_licences(top)?;
        self.put_printed(&["man"], &top.join("dnsdrop.1"))?;
        for (shell, file, _) in SHELLS {
            let path = top.join("completions").join(shell).join(file);
            self.put_printed(&["completions", shell], &path)?;
        }
        Ok(())
    }

    pub fn lay_out_deb(&self, top: &Path) -> Result<()> {
        let share = top.join("usr/share");
        self.lay_out_image(top)?;
        symlink("dnsdrop", top.join("usr/bin/kubectl-dnsdrop"))?;
        let copyright = "dnsdrop is offered under LICENSE-MIT or LICENSE-APACHE, at your choice.\n\
                         NOTICES.txt covers the libraries linked into it.\n";
        put(
            &share.join("doc/dnsdrop/copyright"),
            copyright.as_bytes(),
            0o644,
        )?;
        for (name, place, mode) in [
            ("dnsdrop.service", "usr/lib/systemd/system", 0o644),
            ("postinst", "DEBIAN", 0o755),
            ("prerm", "DEBIAN", 0o755),
        ] {
            let text = fs::read(root().join("deploy/systemd").join(name))?;
            put(&top.join(place).join(name), &text, mode)?;
        }
        let page = share.join("man/man1/dnsdrop.1");
        self.put_printed(&["man"], &page)?;
        Command::new("gzip").arg("-9n").arg(page).run()?;
        for (shell, file, folder) in SHELLS {
            self.put_printed(&["completions", shell], &share.join(folder).join(file))?;
        }
        Ok(())
    }

    pub fn lay_out_image(&self, top: &Path) -> Result<()> {
        self.put_binary(&top.join("usr/bin/dnsdrop"))?;
        self.put_licences(&top.join("usr/share/doc/dnsdrop"))
    }

    fn put_binary(&self, path: &Path) -> Result<()> {
        put(path, &fs::read(&self.binary)?, 0o755)
    }

    fn put_licences(&self, folder: &Path) -> Result<()> {
        for name in ["LICENSE-MIT", "LICENSE-APACHE"] {
            put(&folder.join(name), &fs::read(root().join(name))?, 0o644)?;
        }
        put(&folder.join("NOTICES.txt"), self.notices.as_bytes(), 0o644)
    }

    fn put_printed(&self, arguments: &[&str], path: &Path) -> Result<()> {
        let text = Command::new(&self.native).args(arguments).read()? + "\n";
        put(path, text.as_bytes(), 0o644)
    }
}

pub fn put(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(folder)?;
        fs::write(path, bytes)?;
        fs::set_permissions(path, fs::Permissions::from_mode(mode))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
