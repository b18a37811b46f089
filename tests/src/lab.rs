//! Makes hosts, pods and links, and removes them.

use std::cell::RefCell;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::TempDir;

use crate::{Daemon, Host, Trace, binary, wait_until};

/// How a kubelet lays out a pod's cgroup.
#[derive(Clone, Copy)]
pub enum CgroupStyle {
    Cgroupfs,
    Systemd,
    /// The cgroupfs driver, in the v1 `pids` hierarchy.
    V1,
}

pub struct Lab {
    name: String,
    /// Stands for the node's root: it has its own `var/log/pods`, and is a place for files.
    root: TempDir,
    hosts: RefCell<Vec<Host>>,
    cgroups: RefCell<Vec<PathBuf>>,
    sandboxes: RefCell<Vec<(PathBuf, Daemon)>>,
}

fn next_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Default for Lab {
    fn default() -> Self {
        Self::new()
    }
}

impl Lab {
    pub fn new() -> Self {
        assert!(
            nix::unistd::geteuid().is_root(),
            "the lab needs root: run `cargo xtask test`"
        );
        let root = TempDir::new().unwrap();
        fs::create_dir_all(root.path().join("var/log/pods")).unwrap();
        for folder in ["run", "sys", "etc"] {
            symlink(Path::new("/").join(folder), root.path().join(folder)).unwrap();
        }
        let name = format!("lab{}-{}", std::process::id(), next_number());
        Self {
            name,
            root,
            hosts: RefCell::default(),
            cgroups: RefCell::default(),
            sandboxes: RefCell::default(),
        }
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.root.path().join(file)
    }

    /// A new namespace with only its loopback up.
    pub fn host(&self, name: &str) -> Host {
        let host = Host {
            netns: format!("{}-{name}", self.name),
            cgroup: None,
        };
        let added = Command::new("ip")
            .args(["netns", "add", &host.netns])
            .status()
            .expect("iproute2 is installed");
        assert!(added.success(), "ip netns add {}", host.netns);
        self.hosts.borrow_mut().push(host.clone());
        host.enter(|| {
            // New namespaces inherit the machine's IPv4 settings.
            for (setting, value) in [
                ("ipv4/ip_forward", "0"),
                ("ipv4/conf/all/rp_filter", "0"),
                ("ipv4/conf/default/rp_filter", "0"),
                ("ipv6/conf/default/accept_dad", "0"),
            ] {
                fs::write(format!("/proc/sys/net/{setting}"), value).unwrap();
            }
        });
        host.sh("ip link set lo up");
        host
    }

    /// A host that forwards.
    pub fn router(&self, name: &str) -> Host {
        let host = self.host(name);
        host.sh("sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1");
        host
    }

    /// A pod with a namespace of its own, not yet linked to anything.
    pub fn pod(&self, namespace: &str, name: &str) -> Host {
        self.pod_in(&self.host(name), namespace, name, CgroupStyle::Cgroupfs)
    }

    /// A pod in an existing namespace, with the cgroup, sandbox process and log folder that a
    /// kubelet would give it. In a node's namespace, that is a host-network pod.
    pub fn pod_in(&self, host: &Host, namespace: &str, name: &str, style: CgroupStyle) -> Host {
        let (process, number) = (std::process::id(), next_number());
        let uid = format!("{process:08x}-7a52-4d09-9c41-{number:012x}");
        let container = format!("{process:032x}{number:032x}");
        let v2 = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"]
            .into_iter()
            .find(|root| Path::new(root).join("cgroup.controllers").exists())
            .expect("cgroup v2 is mounted");
        let plain = format!("kubepods/besteffort/pod{uid}/{container}");
        let (root, path) = match style {
            CgroupStyle::Cgroupfs => (v2, plain),
            CgroupStyle::V1 => ("/sys/fs/cgroup/pids", plain),
            CgroupStyle::Systemd => {
                let pod = format!("kubepods-besteffort-pod{}.slice", uid.replace('-', "_"));
                (
                    v2,
                    format!(
                        "kubepods.slice/kubepods-besteffort.slice/{pod}/cri-containerd-{container}.scope"
                    ),
                )
            }
        };
        fs::create_dir(self.path(&format!("var/log/pods/{namespace}_{name}_{uid}"))).unwrap();
        self.container_in(host, Path::new(root), &path)
    }

    /// A container in an existing namespace: a cgroup at `path` under `root`, and a process in it.
    pub fn container_in(&self, host: &Host, root: &Path, path: &str) -> Host {
        assert!(
            root.join("cgroup.procs").exists(),
            "{} is no cgroup hierarchy",
            root.display()
        );
        let cgroup = root.join(&self.name).join(path);
        fs::create_dir_all(&cgroup).unwrap();
        let made = cgroup
            .ancestors()
            .take_while(|folder| *folder != root)
            .map(Path::to_owned);
        self.cgroups.borrow_mut().extend(made);
        let container = Host {
            netns: host.netns.clone(),
            cgroup: Some(cgroup.clone()),
        };
        self.sandboxes.borrow_mut().push((
            cgroup,
            Daemon::start(container.command("sleep").arg("infinity")),
        ));
        container
    }

    /// Ends a host or a pod as a kubelet would, but for the log folder, which outlives it.
    pub fn remove(&self, host: &Host) {
        self.sandboxes
            .borrow_mut()
            .retain(|(cgroup, _)| Some(cgroup) != host.cgroup.as_ref());
        if let Some(cgroup) = &host.cgroup {
            wait_until("the cgroup is empty", || fs::remove_dir(cgroup).is_ok());
        }
        self.hosts
            .borrow_mut()
            .retain(|other| other.netns != host.netns);
        delete_netns(host);
    }

    /// Joins two hosts with a veth pair. Each end is a host, an interface name and its addresses,
    /// separated by spaces.
    pub fn link(&self, a: (&Host, &str, &str), b: (&Host, &str, &str)) {
        a.0.sh(&format!(
            "ip link add {} type veth peer name {} netns {}",
            a.1, b.1, b.0.netns
        ));
        for (host, interface, addresses) in [a, b] {
            host.sh(&format!("for a in {addresses}; do ip addr add $a dev {interface}; done; ip link set {interface} up"));
        }
    }

    /// `dnsdrop trace`, confined to these hosts. All others count as other machines.
    pub fn trace_command(&self, hosts: &[&Host]) -> Command {
        assert!(
            !hosts.is_empty(),
            "a trace on a shared machine needs --netns"
        );
        let mut command = Command::new(binary());
        command
            .env_remove("KUBECONFIG")
            .arg("trace")
            .arg("--host-root")
            .arg(self.root.path());
        for host in hosts {
            command.args(["--netns", &host.netns]);
        }
        command
    }

    /// Starts tracing these hosts as JSON, and returns once tracing is live.
    pub fn trace(&self, hosts: &[&Host], arguments: &[&str]) -> Trace {
        // Without function probes, another test's load could have `sys_exit` taken off.
        let syscalls = if crate::in_guest() { "auto" } else { "always" };
        Trace::start(
            self.trace_command(hosts)
                .args(["-o", "json", "--syscalls", syscalls])
                .args(arguments),
        )
    }
}

fn delete_netns(host: &Host) {
    let _ = Command::new("ip")
        .args(["netns", "delete", &host.netns])
        .status();
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.sandboxes.get_mut().clear();
        self.hosts.get_mut().iter().for_each(delete_netns);
        let cgroups = self.cgroups.get_mut();
        cgroups.sort();
        for cgroup in cgroups.iter().rev() {
            let _ = fs::remove_dir(cgroup);
        }
    }
}
