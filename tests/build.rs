//! A machine has the v1 cgroup hierarchies only if it booted with them. Where it has none, their
//! test is reported as ignored.

use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(cgroup_v1)");
    if Path::new("/sys/fs/cgroup/pids/cgroup.procs").exists() {
        println!("cargo::rustc-cfg=cgroup_v1");
    }
}
