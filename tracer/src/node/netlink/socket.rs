//! A netlink socket that asks one thing at a time.

use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
};
use netlink_sys::Socket;

use super::{Attributes, Builder, Struct};

const HEADER_LEN: usize = 16;
/// The kernel fills dumps up to the size of the reader's buffer, and at most this much.
const BUFFER_LEN: usize = 32 * 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Ask {
    One,
    All,
}

/// Opened at its first use.
pub struct Netlink {
    protocol: isize,
    socket: Option<Socket>,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn new(protocol: isize) -> Self {
        Self {
            protocol,
            socket: None,
            buffer: Vec::new(),
        }
    }

    /// Sends a request and hands over the body of each reply.
    pub fn ask(
        &mut self,
        kind: u16,
        ask: Ask,
        body: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let socket = match self.socket.take() {
            Some(socket) => socket,
            None => Socket::new(self.protocol)?,
        };
        let mut request = [&[0; HEADER_LEN], body].concat();
        let length = request.len() as u32;
        let mut header = NetlinkBuffer::new(&mut request);
        header.set_length(length);
        header.set_message_type(kind);
        header.set_flags(
            NLM_F_REQUEST
                | if ask == Ask::All {
                    NLM_F_DUMP
                } else {
                    NLM_F_ACK
                },
        );
        socket.send(&request, 0)?;
        self.buffer.reserve(BUFFER_LEN);
        loop {
            self.buffer.clear();
            // The kernel answers within the call that asks or reads, so there is never a wait.
            socket.recv(&mut self.buffer, libc::MSG_DONTWAIT)?;
            let mut rest = self.buffer.as_slice();
            while !rest.is_empty() {
                let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                if [NLMSG_DONE, NLMSG_ERROR].contains(&message.message_type()) {
                    // Only a socket with nothing left to read is used again.
                    self.socket = Some(socket);
                    return match Struct(message.payload()).u32(0).map_or(0, u32::cast_signed) {
                        0.. => Ok(()),
                        negative => Err(io::Error::from_raw_os_error(negative.wrapping_neg())),
                    };
                }
                each(message.payload());
                rest = rest
                    .get((message.length() as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
            }
        }
    }

    /// Overwrites what was received, for replies that hold secrets.
    pub fn wipe(&mut self) {
        self.buffer.clear();
        self.buffer.resize(self.buffer.capacity(), 0);
        std::hint::black_box(&self.buffer);
    }

    /// The same for a netfilter subsystem, whose messages begin with a family.
    pub fn ask_netfilter(
        &mut self,
        (subsystem, command): (i32, i32),
        ask: Ask,
        family: u8,
        attributes: Builder,
        mut each: impl FnMut(u8, Attributes),
    ) -> io::Result<()> {
        let body = [&[family, 0, 0, 0], attributes.0.as_slice()].concat();
        self.ask((subsystem << 8 | command) as u16, ask, &body, |reply| {
            if let [family, _, _, _, attributes @ ..] = reply {
                each(*family, Attributes(attributes));
            }
        })
    }
}
