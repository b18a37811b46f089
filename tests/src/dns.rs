//! Hand-made queries, and a resolver that misbehaves to order.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::Host;

/// A query for the A record of `name`.
pub fn query(id: u16, name: &str) -> Vec<u8> {
    let mut message = [&id.to_be_bytes()[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0]].concat();
    for label in name.split('.') {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    message.extend([0, 0, 1, 0, 1]);
    message
}

/// The reply to `query`, with no records, and with these bits (TC, the code) set in its flags.
pub fn reply(query: &[u8], flags: u16) -> Vec<u8> {
    let mut message = query.to_vec();
    message[2..4].copy_from_slice(&(0x8180 | flags).to_be_bytes());
    message
}

impl Host {
    /// Calls `serve` with each datagram that comes to `address`, until the result is dropped.
    pub fn stub(
        &self,
        address: &str,
        mut serve: impl FnMut(&UdpSocket, &[u8], SocketAddr) + Send + 'static,
    ) -> Stub {
        let (socket, stop) = (self.udp(address), Arc::new(AtomicBool::new(false)));
        socket
            .set_read_timeout(Some(Duration::from_millis(50)))
            .unwrap();
        let stopped = Arc::clone(&stop);
        let thread = std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while !stopped.load(Ordering::Relaxed) {
                if let Ok((len, client)) = socket.recv_from(&mut buffer) {
                    serve(&socket, &buffer[..len], client);
                }
            }
        });
        Stub {
            stop,
            thread: Some(thread),
        }
    }

    /// A resolver that gives every query an empty [`reply`] with these flags.
    pub fn answering(&self, address: &str, flags: u16) -> Stub {
        self.stub(address, move |socket, query, client| {
            drop(socket.send_to(&reply(query, flags), client))
        })
    }
}

pub struct Stub {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Stub {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
