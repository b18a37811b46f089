//! The manifest by which krew installs the tarballs' binary as `kubectl dnsdrop`.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::image::sha256;
use crate::release::{Arch, VERSION};
use crate::shell::root;

/// Writes `krew.yaml` in `folder`, for the tarballs there, which will be published under `url`.
pub fn write(folder: &Path, arches: &[Arch], url: &str) -> Result<()> {
    let template = fs::read_to_string(root().join("deploy/krew.yaml"))?;
    let template = template
        .replace("$VERSION", VERSION)
        .replace("$URL", url.trim_end_matches('/'));
    let lines = template
        .split_inclusive('\n')
        .filter(|line| !line.starts_with('#'));
    let template: String = lines.collect();
    let (head, platform) = template.split_at(template.find("    - selector:").unwrap_or(0));
    let mut manifest = head.to_owned();
    for arch in arches.iter().map(|arch| arch.name()) {
        let sum = sha256(&folder.join(format!("dnsdrop-{VERSION}-linux-{arch}.tar.gz")))?;
        manifest += &platform.replace("$ARCH", arch).replace("$SHA256", &sum);
    }
    Ok(fs::write(folder.join("krew.yaml"), manifest)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tarball_gets_a_platform_with_its_own_sum() {
        let folder = tempfile::tempdir().unwrap();
        let tarballs =
            ["amd64", "arm64"].map(|arch| format!("dnsdrop-{VERSION}-linux-{arch}.tar.gz"));
        for name in &tarballs {
            fs::write(folder.path().join(name), name).unwrap();
        }
        write(
            folder.path(),
            &[Arch::Amd64, Arch::Arm64],
            "https://example.test/v1/",
        )
        .unwrap();
        let manifest = fs::read_to_string(folder.path().join("krew.yaml")).unwrap();
        for name in &tarballs {
            let sum = sha256(&folder.path().join(name)).unwrap();
            assert!(
                manifest.contains(&format!(
                    "uri: https://example.test/v1/{name}\n      sha256: \"{sum}\""
                )),
                "{manifest}"
            );
        }
        assert!(!manifest.contains('$'), "{manifest}");
    }
}
