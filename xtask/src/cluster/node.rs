//! One guest: what it runs, and how the job gives it commands.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::thread::{ScopedJoinHandle, sleep};
use std::time::Duration;

use anyhow::Result;
use dnsdrop_tests::Host;
use dnsdrop_tests::kubernetes::{Kubelet, Member, path};

/// Only the control plane's namespace and the other guest can reach it.
const SHELL_PORT: u16 = 7000;
pub const OVERLAY_PORT: u16 = 8472;

pub struct Node {
    /// Its tap device has the same.
    pub name: &'static str,
    pub address: &'static str,
    gateway: &'static str,
    /// Its pods are in 10.233.N.0/24.
    number: u8,
}

pub static NODES: [Node; 2] = [
    Node {
        name: "node-a",
        address: "192.0.2.10",
        gateway: "192.0.2.254",
        number: 70,
    },
    Node {
        name: "node-b",
        address: "203.0.113.10",
        gateway: "203.0.113.254",
        number: 71,
    },
];

impl Node {
    pub fn plug_into(&self, router: &Host) {
        let Self {
            name,
            address,
            gateway,
            number,
        } = self;
        router.sh(&format!(
            "ip tuntap add {name} mode tap; ip addr add {gateway}/24 dev {name}; ip link set {name} up
             ip route add 10.233.{number}.0/24 via {address}"
        ));
    }
}

/// In the guest: joins the cluster, with an overlay laid out as flannel's is. Then it runs each
/// script that it is sent, until an empty one.
pub fn serve(index: usize, folder: &str) -> Result<()> {
    let Node {
        name,
        address,
        gateway,
        number: own,
    } = NODES[index];
    let Node {
        address: remote,
        number: peer,
        ..
    } = NODES[1 - index];
    anyhow::ensure!(
        dnsdrop_tests::in_guest(),
        "--be-node is for the job's own guests"
    );
    Kubelet::sh(&format!(
        "modprobe -a virtio_net nf_conntrack; sysctl -qw net.ipv4.ip_forward=1
         ip addr add {address}/24 dev eth0; ip link set eth0 up; ip route add default via {gateway}
         ip link add flannel.1 address 02:00:00:00:01:{own} type vxlan id 1 local {address} dev eth0 dstport {OVERLAY_PORT} nolearning
         ip addr add 10.233.{own}.0/32 dev flannel.1; ip link set flannel.1 up
         ip neigh add 10.233.{peer}.0 lladdr 02:00:00:00:01:{peer} dev flannel.1
         bridge fdb add 02:00:00:00:01:{peer} dev flannel.1 dst {remote}
         ip route add 10.233.{peer}.0/24 via 10.233.{peer}.0 dev flannel.1 onlink"
    ));
    let listener = TcpListener::bind((address, SHELL_PORT))?;
    let _kubelet = Kubelet::join(&Member {
        name,
        address,
        pod_cidr: &format!("10.233.{own}.0/24"),
        folder,
    });
    for stream in listener.incoming() {
        let mut stream = stream?;
        let script = io::read_to_string(&stream)?;
        if script.is_empty() {
            break;
        }
        let output = Command::new("sh")
            .env("PATH", path())
            .args(["-ec", &format!("exec 2>&1\n{script}")])
            .output()?;
        stream.write_all(&[&[u8::from(output.status.success())], &output.stdout[..]].concat())?;
    }
    Ok(())
}

pub struct Remote<'a> {
    pub node: &'a Node,
    router: &'a Host,
    guest: &'a ScopedJoinHandle<'a, Result<()>>,
}

impl<'a> Remote<'a> {
    pub fn new(
        node: &'a Node,
        router: &'a Host,
        guest: &'a ScopedJoinHandle<'a, Result<()>>,
    ) -> Self {
        Self {
            node,
            router,
            guest,
        }
    }

    pub fn is_running(&self) -> bool {
        !self.guest.is_finished()
    }

    /// Waits for the node to be up, runs a script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let reply = self
            .send(script)
            .unwrap_or_else(|| panic!("{} has ended", self.node.name));
        let printed = String::from_utf8_lossy(&reply[1..]).into_owned();
        assert!(reply[0] == 1, "on {}: {script}\n{printed}", self.node.name);
        printed
    }

    fn send(&self, script: &str) -> Option<Vec<u8>> {
        let shell = SocketAddr::new(self.node.address.parse().ok()?, SHELL_PORT);
        let second = Duration::from_secs(1);
        let mut stream = loop {
            match self
                .router
                .enter(|| TcpStream::connect_timeout(&shell, second))
            {
                Ok(stream) => break stream,
                Err(_) if self.is_running() => sleep(second),
                Err(_) => return None,
            }
        };
        stream
            .write_all(script.as_bytes())
            .and(stream.shutdown(Shutdown::Write))
            .ok()?;
        stream.set_read_timeout(Some(second)).ok()?;
        let mut reply = Vec::new();
        while stream.read_to_end(&mut reply).is_err() && self.is_running() {}
        (!reply.is_empty()).then_some(reply)
    }
}

impl Drop for Remote<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = self.send("tail -n 12 /var/log/*.log /var/log/pods/*/*/*.log | cut -c -400");
            eprintln!("{}", String::from_utf8_lossy(&logs.unwrap_or_default()));
        }
        self.send("");
    }
}
