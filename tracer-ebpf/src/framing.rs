//! Finding the DNS messages in a TCP segment.
//!
//! No connection is reassembled. A segment is read if it starts with a message's length prefix, or
//! with the message itself because the prefix came in a segment of its own.

use tracer_common::TCP;

use crate::fields::at_most;
use crate::parse::{DnsHeader, Packet, Role, high};
use crate::scope::{is_server_port, is_watched};

/// How many messages of one segment are followed.
pub const MESSAGES: usize = 4;
pub const PREFIX: u32 = 2;
const DNS_HEADER: u32 = 12;
/// An IPv6 header, and a TCP header with the most options.
const LONGEST_HEADERS: usize = 100;

/// What is left of `room` for a message, after the headers and the prefix.
pub const fn message_room(room: usize) -> usize {
    room - LONGEST_HEADERS - PREFIX as usize
}

impl Packet {
    /// Makes a segment of a DNS connection a query or a reply, if it starts with one.
    #[inline(never)]
    pub fn find_message(&mut self) {
        let (sport, dport) = (self.flow.sport, self.flow.dport);
        let wanted = if is_watched(dport) || !is_server_port(sport) {
            Role::Query
        } else {
            Role::Reply
        };
        if self.data_len < DNS_HEADER {
            return;
        }
        if !self.read_message(self.data_at, wanted) {
            self.dns = DnsHeader::new(self.word(0), self.word(1));
            if self.dns.role() != wanted {
                return;
            }
            (self.message_at, self.message_len) = (self.data_at, self.data_len);
        }
        self.role = wanted;
    }

    /// How many bytes of the segment come after the current message.
    #[inline(always)]
    pub fn unread(&self) -> u32 {
        (self.data_at + self.data_len).saturating_sub(self.message_at + self.message_len)
    }

    #[inline(always)]
    pub fn is_tcp_message(&self) -> bool {
        self.flow.proto == TCP && matches!(self.role, Role::Query | Role::Reply)
    }

    /// Moves on to the segment's next message, if it has one.
    #[inline(never)]
    pub fn next_message(&mut self) -> bool {
        self.unread() >= PREFIX + DNS_HEADER
            && self.read_message(self.message_at + self.message_len, self.role)
    }

    #[inline(always)]
    fn read_message(&mut self, at: u32, wanted: Role) -> bool {
        // If the page cannot be read, no earlier message may show through.
        self.window.bytes[0..2].fill(0);
        self.payload.window(at, &mut self.window);
        let (first, second, third) = (self.word(0), self.word(1), self.word(2));
        let header = DnsHeader::new(first >> 16 | second << 16, second >> 16 | third << 16);
        let len = u32::from(high(first));
        let found = len >= DNS_HEADER && header.role() == wanted;
        if found {
            (self.dns, self.message_at, self.message_len) = (header, at + PREFIX, len);
        }
        found
    }

    /// Copies the innermost packet, and returns how many bytes. Of a TCP segment it takes the current
    /// message alone, as if that had been sent whole and by itself.
    ///
    /// # Safety
    /// As for [`Payload::copy`](crate::payload::Payload::copy). `MESSAGE` is `message_room(N)`.
    #[inline(always)]
    pub unsafe fn capture<const N: usize, const MESSAGE: usize>(&self, into: *mut u8) -> u32 {
        // SAFETY: the headers, the prefix and the message together take at most `N` bytes.
        unsafe {
            if !self.is_tcp_message() {
                return self.payload.copy::<N>(self.at, into);
            }
            let headers = at_most::<LONGEST_HEADERS>((self.data_at - self.at).into());
            self.payload.copy_linear(self.at, headers, into);
            let prefix = into.add(headers);
            let [high, low] = (self.message_len as u16).to_be_bytes();
            prefix.write(high);
            prefix.add(1).write(low);
            let message = prefix.add(PREFIX as usize);
            let copied = self.payload.copy::<MESSAGE>(self.message_at, message);
            let before = headers as u32 + PREFIX;
            let stated = before + self.message_len;
            if *into >> 4 == 4 {
                into.add(2).cast::<u16>().write((stated as u16).to_be());
            } else {
                let stated = stated.wrapping_sub(40) as u16;
                into.add(4).cast::<u16>().write(stated.to_be());
            }
            before + copied.min(self.message_len)
        }
    }
}
