//! UDP sockets whose port is free once they are dropped.
//!
//! Closing is not enough: a child that another test has just forked holds a copy of every
//! descriptor until it execs.

use std::fs::File;
use std::io::{Read, Seek};
use std::net::UdpSocket;
use std::ops::Deref;
use std::time::Duration;

use crate::{Host, wait_until};

pub struct Socket {
    // Fields are dropped in this order.
    socket: UdpSocket,
    _entry: TableEntry,
}

impl Deref for Socket {
    type Target = UdpSocket;

    fn deref(&self) -> &UdpSocket {
        &self.socket
    }
}

/// A socket's line in its namespace's table. Dropping it waits until the line has gone.
struct TableEntry {
    table: File,
    inode: String,
}

impl TableEntry {
    const INODE_COLUMN: usize = 9;

    /// The calling thread must be in the socket's namespace.
    fn of(socket: &UdpSocket) -> Self {
        let ipv6 = socket.local_addr().unwrap().is_ipv6();
        let name = if ipv6 { "udp6" } else { "udp" };
        Self {
            table: File::open(format!("/proc/thread-self/net/{name}")).unwrap(),
            inode: nix::sys::stat::fstat(socket).unwrap().st_ino.to_string(),
        }
    }

    fn exists(&mut self) -> bool {
        let mut text = String::new();
        self.table.rewind().unwrap();
        self.table.read_to_string(&mut text).unwrap();
        text.lines()
            .any(|line| line.split_whitespace().nth(Self::INODE_COLUMN) == Some(&self.inode))
    }
}

impl Drop for TableEntry {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            wait_until("the socket is closed", || !self.exists());
        }
    }
}

impl Host {
    /// A UDP socket in this namespace, whose reads give up after a second.
    pub fn udp(&self, address: &str) -> Socket {
        self.enter(|| {
            let socket =
                UdpSocket::bind(address).unwrap_or_else(|error| panic!("bind {address}: {error}"));
            socket
                .set_read_timeout(Some(Duration::from_secs(1)))
                .unwrap();
            Socket {
                _entry: TableEntry::of(&socket),
                socket,
            }
        })
    }
}
