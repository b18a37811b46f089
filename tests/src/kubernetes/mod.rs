//! Real Kubernetes components, from the cache that `cargo xtask setup` fills.

mod admin;
mod control_plane;
mod kubelet;
mod mock_kubelet;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use admin::Admin;
pub use control_plane::{API_SERVER, ControlPlane};
pub use kubelet::{CgroupDriver, Kubelet, Member};
pub use mock_kubelet::{Exec, MockKubelet};

pub fn cache() -> PathBuf {
    let base = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    let base = base.map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from);
    base.join("dnsdrop")
}

/// `PATH`, with the cached programs first.
pub fn path() -> String {
    let folders = ["k8s/bin", "unpacked/usr/bin", "unpacked/usr/sbin"].map(|f| cache().join(f));
    assert!(
        folders.iter().all(|folder| folder.exists()),
        "Kubernetes is not in {}: run `cargo xtask setup`",
        cache().display()
    );
    let folders = folders.map(|folder| folder.display().to_string());
    format!("{}:{}", folders.join(":"), env::var("PATH").unwrap())
}

/// A file under deploy/.
pub fn deploy(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../deploy")
        .join(file)
}

/// Runs a script in deploy/ that needs the cached programs but no cluster, and returns what it printed.
#[track_caller]
pub fn offline(script: &str) -> String {
    let mut sh = Command::new("sh");
    sh.current_dir(deploy(""))
        .env("PATH", path())
        .env("KUBECONFIG", "/dev/null");
    let output = sh.args(["-ec", script]).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{script}\n{stdout}{stderr}");
    stdout
}

/// Shows how some logs end, for a test that is failing.
fn print_ends(pattern: &str) {
    let script = format!("tail -n 8 {pattern} | cut -c -1200");
    if let Ok(output) = Command::new("sh").args(["-c", &script]).output() {
        eprintln!("{}", String::from_utf8_lossy(&output.stdout));
    }
}
