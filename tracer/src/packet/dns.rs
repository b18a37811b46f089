//! A DNS message's header and question, which is all that a cut-off capture is sure to hold.

use std::fmt::Write;

use hickory_proto::op::{Header, MessageType, Query};
use hickory_proto::rr::{Name, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};

use crate::record::{Dns, Rcode};

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub id: u16,
    pub is_reply: bool,
    pub rcode: Rcode,
    pub question: Option<Question>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    /// Without a trailing dot; the root is `.`.
    pub name: String,
    pub qtype: RecordType,
}

/// Returns what could be read, and what was wrong with the rest.
pub fn decode(bytes: &[u8]) -> (Option<Message>, Option<String>) {
    let mut decoder = BinDecoder::new(bytes);
    let header = match Header::read(&mut decoder) {
        Ok(header) if header.counts.queries <= 1 => header,
        Ok(header) => {
            return (
                None,
                Some(format!(
                    "not DNS: it claims {} questions",
                    header.counts.queries
                )),
            );
        }
        Err(_) => {
            return (
                None,
                Some(format!(
                    "not DNS: {} bytes with no valid header",
                    bytes.len()
                )),
            );
        }
    };
    let query = (header.counts.queries == 1)
        .then(|| Query::read(&mut decoder))
        .transpose();
    let problem = query
        .as_ref()
        .err()
        .map(|error| format!("bad DNS question: {error}"));
    let message = Message {
        id: header.id,
        is_reply: header.message_type == MessageType::Response,
        rcode: rcode(header.response_code.low().into()),
        question: query.ok().flatten().map(|query| Question {
            name: text(&query.name),
            qtype: query.query_type,
        }),
    };
    (Some(message), problem)
}

/// From the flags word of a header.
pub fn rcode(flags: u16) -> Rcode {
    match flags & 15 {
        0 => Rcode::NoError,
        1 => Rcode::FormErr,
        2 => Rcode::ServFail,
        3 => Rcode::NxDomain,
        4 => Rcode::NotImp,
        5 => Rcode::Refused,
        other => Rcode::Other(format!("RCODE{other}")),
    }
}

/// Any byte that could mean something to a terminal, a shell or a spreadsheet becomes `\DDD`.
fn text(name: &Name) -> String {
    let mut text = String::with_capacity(name.len());
    for label in name.iter() {
        if !text.is_empty() {
            text.push('.');
        }
        for &byte in label {
            if byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'*' | b'/') {
                text.push(byte.into());
            } else {
                let _ = write!(text, "\\{byte:03}");
            }
        }
    }
    if text.is_empty() { ".".into() } else { text }
}

impl Message {
    pub fn to_record(&self) -> Dns {
        Dns {
            id: self.id,
            name: self.question.as_ref().map(|question| question.name.clone()),
            qtype: self.question.as_ref().map(|question| match question.qtype {
                RecordType::Unknown(number) => format!("TYPE{number}"),
                known => known.to_string(),
            }),
            rcode: self.is_reply.then(|| self.rcode.clone()),
            latency_ms: None,
        }
    }
}
