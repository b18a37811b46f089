//! A Kubernetes-like node: pods on a bridge, a resolver pod, and a Service address for it.

use std::ops::Deref;

use crate::{Daemon, Host, Lab};

pub const RESOLVER: &str = "10.233.64.2";
pub const RESOLVER6: &str = "fd00:64::2";
pub const SERVICE: &str = "10.233.0.3";
pub const SERVICE6: &str = "fd00:96::3";

/// A router with the bridge `cni0`, at 10.233.64.1/24 and fd00:64::1/64.
pub struct Node<'a> {
    lab: &'a Lab,
    host: Host,
}

impl Deref for Node<'_> {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl<'a> Node<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let host = lab.router("node");
        // A bridge with no address of its own changes it as ports come and go.
        host.sh("ip link add cni0 address 02:00:00:00:00:01 type bridge mcast_snooping 0
             ip addr add 10.233.64.1/24 dev cni0; ip addr add fd00:64::1/64 dev cni0; ip link set cni0 up");
        Self { lab, host }
    }

    /// A pod at 10.233.64.`number` and fd00:64::`number`, on the node's `veth<number>`.
    pub fn pod(&self, namespace: &str, name: &str, number: u8) -> Host {
        let pod = self.lab.pod(namespace, name);
        self.attach(&pod, number);
        pod
    }

    pub fn attach(&self, pod: &Host, number: u8) {
        let addresses = format!("10.233.64.{number}/24 fd00:64::{number}/64");
        self.lab.link(
            (self, &format!("veth{number}"), ""),
            (pod, "eth0", &addresses),
        );
        self.sh(&format!("ip link set veth{number} master cni0"));
        pod.sh("ip route add default via 10.233.64.1; ip -6 route add default via fd00:64::1");
    }

    /// The pod `kube-system/coredns` at [`RESOLVER`], running [`Host::dnsmasq`].
    pub fn resolver(&self) -> (Host, Daemon) {
        let pod = self.pod("kube-system", "coredns", 2);
        let daemon = pod.dnsmasq(53, "");
        (pod, daemon)
    }

    /// Sends port 53 of [`SERVICE`] and [`SERVICE6`] to `port` of the pod with that `number`, from
    /// the table `inet service`.
    pub fn service(&self, number: u8, port: u16) {
        self.sh("ip route replace 10.233.0.0/18 dev cni0; ip route replace fd00:96::/64 dev cni0");
        self.nft(&format!(
            "table inet service {{}}
             flush table inet service
             table inet service {{
                 chain services {{
                     ip daddr {SERVICE} meta l4proto {{ tcp, udp }} th dport 53 dnat ip to 10.233.64.{number}:{port}
                     ip6 daddr {SERVICE6} meta l4proto {{ tcp, udp }} th dport 53 dnat ip6 to [fd00:64::{number}]:{port}
                 }}
                 chain prerouting {{ type nat hook prerouting priority -100; jump services; }}
                 chain output {{ type nat hook output priority -100; jump services; }}
             }}"
        ));
    }

    /// Links the node's `eth0` (198.51.100.1, fd00:100::1) to a new router (.254, ::254) that
    /// stands for the outside and is its default route. Leave that one out of traces.
    pub fn uplink(&self) -> Host {
        let outside = self.lab.router("outside");
        self.lab.link(
            (self, "eth0", "198.51.100.1/24 fd00:100::1/64"),
            (&outside, "eth0", "198.51.100.254/24 fd00:100::254/64"),
        );
        self.sh(
            "ip route add default via 198.51.100.254; ip -6 route add default via fd00:100::254",
        );
        outside.sh("ip route add 10.233.64.0/24 via 198.51.100.1; ip route add fd00:64::/64 via fd00:100::1");
        outside
    }
}
