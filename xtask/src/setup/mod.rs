//! Installs what a job lacks. Each function returns at once when its tools are already there.

pub mod apt;
pub mod conda;
pub mod rust;

use std::path::PathBuf;

use anyhow::Result;

use crate::shell::cache_dir;

/// The Debian packages that the tests run. None of them starts a service.
const TEST_PACKAGES: &[&str] = &[
    "bind9-dnsutils",
    "bpftool",
    "busybox-static",
    "conntrack",
    "curl",
    "dnsmasq-base",
    "ethtool",
    "g++",
    "iproute2",
    "ipset",
    "iptables",
    "iputils-ping",
    "ipvsadm",
    "jq",
    "libcap2-bin",
    "man-db",
    "musl-tools",
    "nftables",
    "openssl",
    "openvpn",
    "procps",
    "python3",
    "python3-jsonschema",
    "systemd",
    "tcpdump",
    "tmux",
    "tshark",
    "util-linux",
    "wireguard-tools",
];

pub fn for_tests() -> Result<()> {
    apt::install(TEST_PACKAGES)?;
    kubernetes().map(drop)
}

/// Kubernetes, etcd, CoreDNS and Helm in the cache's `k8s/bin`, which it returns. Debian's packages
/// that would start a service are only unpacked, into its `unpacked/`.
pub fn kubernetes() -> Result<PathBuf> {
    let unpacked = cache_dir().join("unpacked");
    if !unpacked.exists() {
        let packages = [
            "containerd",
            "runc",
            "containernetworking-plugins",
            "prometheus",
        ];
        apt::unpack(&unpacked, &packages)?;
    }
    let packages = [
        "kubernetes-server=1.34",
        "kubernetes-node=1.34",
        "kubernetes-client=1.34",
        "kubernetes-helm",
        "etcd",
        "coredns",
    ];
    Ok(conda::environment("k8s", &packages)?.join("bin"))
}
