//! Random exchanges through, to and from the router.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use dnsdrop_tests::Host;
use fastrand::Rng;
use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, SockaddrStorage, bind, connect, setsockopt, socket, sockopt,
};
use nix::unistd::{Uid, setfsuid};

use super::super::Gateway;
use super::rules::{PORTS, address};

pub struct Traffic<'a> {
    gateway: &'a Gateway,
    /// Each answers a datagram. Nothing listens for TCP, so a SYN gets a reset.
    listeners: Vec<UdpSocket>,
}

fn endpoint(ipv6: bool, net: u8, last: u8, port: u16) -> SocketAddr {
    SocketAddr::new(address(ipv6, net, last).parse::<IpAddr>().unwrap(), port)
}

impl<'a> Traffic<'a> {
    pub fn new(gateway: &'a Gateway) -> Self {
        for (host, interface, net) in [(&gateway.client, "lan0", 1), (&gateway.server, "wan0", 2)] {
            host.sh(&format!(
                "ip addr add 10.{net}.0.3/24 dev eth0; ip addr add fd00:{net}::3/64 dev eth0 nodad"
            ));
            gateway.router.sh(&format!(
                "for a in 10.{net}.0.3 fd00:{net}::3; do ip neigh replace $a dev {interface} lladdr 02:00:00:00:0{net}:02; done"
            ));
        }
        gateway.router.sh("ipset create hosts4 hash:ip; ipset add hosts4 10.1.0.2; ipset add hosts4 10.2.0.3
             ipset create hosts6 hash:net family inet6; ipset add hosts6 fd00:1::2; ipset add hosts6 fd00:2::3");
        let mut listeners = Vec::new();
        for (host, net, last) in [
            (&gateway.server, 2, 2),
            (&gateway.server, 2, 3),
            (&gateway.router, 1, 1),
        ] {
            for (ipv6, port) in PORTS
                .into_iter()
                .flat_map(|port| [(false, port), (true, port)])
            {
                let listener =
                    host.enter(|| UdpSocket::bind(endpoint(ipv6, net, last, port)).unwrap());
                listener.set_nonblocking(true).unwrap();
                listeners.push(listener);
            }
        }
        Self { gateway, listeners }
    }

    /// One packet from this port, and its reply. Over a veth both have run their course by the
    /// time the sending call returns.
    pub fn exchange(&self, rng: &mut Rng, ipv6: bool, port: u16) {
        let (net, last) = [(2, 2), (2, 3), (9, 1), (1, 1)][rng.usize(..4)];
        let to = endpoint(ipv6, net, last, PORTS[rng.usize(..PORTS.len())]);
        let (host, from) = match rng.u8(..3) {
            0 => (&self.gateway.router, endpoint(ipv6, 2, 1, port)),
            _ => (&self.gateway.client, endpoint(ipv6, 1, rng.u8(2..4), port)),
        };
        let kind = if rng.u8(..3) == 0 {
            SockType::Stream
        } else {
            SockType::Datagram
        };
        let (mark, uid, len) = (
            rng.u32(..8),
            if rng.bool() { 0 } else { 1000 },
            rng.usize(12..50),
        );
        send(host, kind, (from, to), (mark, uid), len);
        for listener in &self.listeners {
            if let Ok((len, peer)) = listener.recv_from(&mut [0; 64]) {
                let _ = listener.send_to(&vec![0; len], peer);
            }
        }
    }

    pub fn sentinel(&self, ipv6: bool, from: u16, to: u16) {
        send(
            &self.gateway.client,
            SockType::Datagram,
            (endpoint(ipv6, 1, 2, from), endpoint(ipv6, 1, 1, to)),
            (0, 0),
            12,
        );
    }
}

fn send(
    host: &Host,
    kind: SockType,
    (from, to): (SocketAddr, SocketAddr),
    (mark, uid): (u32, u32),
    len: usize,
) {
    host.enter(|| {
        // This thread's alone, and it ends here.
        setfsuid(Uid::from_raw(uid));
        let family = if to.is_ipv6() {
            AddressFamily::Inet6
        } else {
            AddressFamily::Inet
        };
        let socket = socket(
            family,
            kind,
            SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
            None,
        )
        .unwrap();
        setsockopt(&socket, sockopt::Mark, &mark).unwrap();
        bind(socket.as_raw_fd(), &SockaddrStorage::from(from)).unwrap();
        // The rules make these fail in many ways.
        let _ = connect(socket.as_raw_fd(), &SockaddrStorage::from(to));
        if kind == SockType::Datagram {
            let _ = nix::unistd::write(&socket, &vec![0; len]);
        }
    });
}
