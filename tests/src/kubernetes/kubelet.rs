//! A real kubelet, containerd, runc and CNI bridge, alone with static pods or in a cluster.
//! A kubelet changes the whole machine and this undoes nothing, so it needs a guest of its own.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Daemon, in_guest};

#[derive(Clone, Copy, PartialEq)]
pub enum CgroupDriver {
    Cgroupfs,
    /// Needs a guest whose PID 1 is systemd: one whose test has `systemd` in its name.
    Systemd,
}

pub struct Kubelet {
    _daemons: Vec<Daemon>,
}

/// A node of a cluster, whose `eth0` is already up.
pub struct Member<'a> {
    pub name: &'a str,
    pub address: &'a str,
    pub pod_cidr: &'a str,
    /// The [`ControlPlane`](super::ControlPlane)'s, with its certificates and kubeconfigs.
    pub folder: &'a str,
}

const PREPARE_NODE: &str = "
    # An overlay cannot be the upper layer of another.
    for folder in /var/lib/containerd /var/lib/kubelet /var/log /etc/kubernetes /etc/containerd /etc/cni/net.d; do
        mkdir -p $folder; mount -t tmpfs tmpfs $folder
    done
    mkdir /etc/kubernetes/manifests
    mount --make-rshared /";

const LINK_TO_NOWHERE: &str = "
    ip link add eth0 type veth peer name nowhere
    ip link set nowhere up; ip link set eth0 up
    ip addr add 192.0.2.1/24 dev eth0; ip route add default via 192.0.2.254";

/// One image serves as the sandbox and as every workload.
const MAKE_BUSYBOX_IMAGE: &str = r#"
    mkdir -p /run/image/root/bin; cd /run/image
    cp /bin/busybox root/bin/
    for applet in sh sleep nslookup; do ln -s busybox root/bin/$applet; done
    tar -C root -cf layer.tar .
    printf '{"architecture":"amd64","os":"linux","config":{"Env":["PATH=/bin"],"Cmd":["sleep","99999"]},
        "rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' $(sha256sum <layer.tar | cut -c -64) >config.json
    echo '[{"Config":"config.json","RepoTags":["localhost/busybox:1"],"Layers":["layer.tar"]}]' >manifest.json
    tar -cf /run/busybox.tar manifest.json config.json layer.tar"#;

impl Kubelet {
    /// Starts the node `node1`, with busybox's image and dnsdrop's own imported.
    pub fn start(driver: CgroupDriver) -> Self {
        assert!(in_guest(), "a kubelet may run only in a guest");
        Self::sh(LINK_TO_NOWHERE);
        let flags = "--hostname-override node1 --node-ip 192.0.2.1 --enable-server=false";
        Self::run(driver, "10.233.64.0/24", flags)
    }

    /// The same with kube-proxy, as a node that registers itself.
    pub fn join(
        Member {
            name,
            address,
            pod_cidr,
            folder,
        }: &Member,
    ) -> Self {
        assert!(in_guest(), "a kubelet may run only in a guest");
        let common = format!("--kubeconfig {folder}/admin.conf --hostname-override {name}");
        let flags = format!(
            "{common} --node-ip {address} --cluster-domain cluster.local \
             --tls-cert-file {folder}/api.crt --tls-private-key-file {folder}/api.key"
        );
        let mut kubelet = Self::run(CgroupDriver::Cgroupfs, pod_cidr, &flags);
        let proxy =
            format!("kube-proxy {common} --proxy-mode iptables --cluster-cidr 10.233.64.0/18");
        kubelet._daemons.push(daemon(&proxy));
        kubelet
    }

    fn run(driver: CgroupDriver, pod_cidr: &str, flags: &str) -> Self {
        Self::sh(PREPARE_NODE);
        write_settings(driver, pod_cidr);
        let containerd = daemon("containerd");
        Self::sh(MAKE_BUSYBOX_IMAGE);
        Self::wait_until("containerd listens", || {
            fs::exists("/run/containerd/containerd.sock").unwrap()
        });
        let kubelet = daemon(&format!(
            "kubelet --config /etc/kubernetes/kubelet.json {flags}"
        ));
        Self::sh(
            r#"for image in /run/busybox.tar "${DNSDROP_IMAGE:?}"; do ctr -n k8s.io images import "$image"; done"#,
        );
        Self {
            _daemons: vec![kubelet, containerd],
        }
    }

    /// Adds a pod that runs `script`. The kubelet appends `-node1` to its name.
    pub fn add_pod(&self, metadata: Value, mut spec: Value, script: &str) {
        let container = &mut spec["containers"][0];
        container["name"] = "app".into();
        container["image"] = "localhost/busybox:1".into();
        container["imagePullPolicy"] = "Never".into();
        container["command"] = json!(["sh", "-c", script]);
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        add_manifest(metadata["name"].as_str().unwrap(), &pod.to_string());
    }

    /// Adds the pod of deploy/dnsdrop.yaml's DaemonSet, less the service account that a static pod
    /// cannot have.
    pub fn add_daemon_set_pod(&self) {
        let manifest = fs::read_to_string(super::deploy("dnsdrop.yaml")).unwrap();
        let (_, spec) = manifest.split_once("\n    spec:\n").unwrap();
        let spec = spec.lines().take_while(|line| *line != "---");
        let spec: Vec<_> = spec
            .filter(|line| !line.contains("serviceAccountName"))
            .collect();
        let head =
            "apiVersion: v1\nkind: Pod\nmetadata: {namespace: kube-system, name: dnsdrop}\nspec:";
        add_manifest("dnsdrop", &format!("{head}\n{}\n", spec.join("\n")));
    }

    /// Runs a script on the node, and returns what it printed.
    #[track_caller]
    pub fn sh(script: &str) -> String {
        let output = shell(script).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{script}\n{stderr}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Starting pods under emulation takes longer than the lab's usual patience.
    #[track_caller]
    pub fn wait_until(what: &str, mut ready: impl FnMut() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(240);
        while !ready() {
            assert!(Instant::now() < deadline, "gave up waiting until {what}");
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        if std::thread::panicking() {
            super::print_ends(
                "/var/log/kubelet.log /var/log/containerd.log /var/log/pods/*/*/*.log",
            );
        }
    }
}

fn write_settings(driver: CgroupDriver, pod_cidr: &str) {
    let systemd = driver == CgroupDriver::Systemd;
    let network = json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [{
        "type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
        "ipam": {"type": "host-local", "subnet": pod_cidr},
    }]});
    fs::write("/etc/cni/net.d/lab.conflist", network.to_string()).unwrap();
    let containerd = format!(
        r#"version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "localhost/busybox:1"
        disable_apparmor = true
        cni.bin_dir = "{}/unpacked/usr/lib/cni"
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
        runtime_type = "io.containerd.runc.v2"
        options.SystemdCgroup = {systemd}"#,
        super::cache().display()
    );
    fs::write("/etc/containerd/config.toml", containerd).unwrap();
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "staticPodPath": "/etc/kubernetes/manifests",
        "cgroupDriver": if systemd { "systemd" } else { "cgroupfs" },
        "authentication": {"webhook": {"enabled": false}, "anonymous": {"enabled": true}},
        "authorization": {"mode": "AlwaysAllow"},
        "makeIPTablesUtilChains": false,
        "localStorageCapacityIsolation": false,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "10Mi"},
        "resolvConf": "",
        "clusterDNS": [crate::SERVICE],
    });
    fs::write("/etc/kubernetes/kubelet.json", kubelet.to_string()).unwrap();
}

/// The kubelet must never see half a file.
fn add_manifest(name: &str, text: &str) {
    fs::write("/etc/kubernetes/new", text).unwrap();
    fs::rename(
        "/etc/kubernetes/new",
        format!("/etc/kubernetes/manifests/{name}.yaml"),
    )
    .unwrap();
}

fn shell(script: &str) -> Command {
    let mut sh = Command::new("sh");
    sh.env("PATH", super::path()).args(["-ec", script]);
    sh
}

fn daemon(command_line: &str) -> Daemon {
    let program = command_line.split(' ').next().unwrap();
    Daemon::start(&mut shell(&format!(
        "exec {command_line} >/var/log/{program}.log 2>&1"
    )))
}
