//! One nftables rule, written over netlink because the `nft` program may not be there. Attribute
//! numbers are those of `linux/netfilter/nf_tables.h`.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkBuffer};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::netlink::exchange;
use crate::node::netlink::Builder as Attributes;

const TABLE: &str = "lockdown";
const CHAIN: &str = "output";
const HEADER_LEN: usize = 16;

/// In the namespace of the calling thread:
///
/// ```text
/// table ip lockdown { chain output {
///     type filter hook output priority 0; ip daddr ADDRESS udp dport 53 drop comment COMMENT
/// } }
/// ```
pub fn drop_dns_to(address: Ipv4Addr, comment: &str) -> Result<()> {
    let new = Attributes::default;
    let table = new().string(1, TABLE);
    let hook = new()
        .bytes(1, &libc::NF_INET_LOCAL_OUT.to_be_bytes())
        .bytes(2, &[0; 4]);
    let chain = new()
        .string(1, TABLE)
        .string(3, CHAIN)
        .nested(4, hook)
        .string(7, "filter");
    let expressions = [
        load_payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 16, 4),
        equals(&address.octets()),
        expression("meta", numbers([libc::NFT_REG_1, libc::NFT_META_L4PROTO])),
        equals(&[libc::IPPROTO_UDP as u8]),
        load_payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
        equals(&53u16.to_be_bytes()),
        expression(
            "immediate",
            numbers([libc::NFT_REG_VERDICT]).nested(2, new().nested(2, numbers([libc::NF_DROP]))),
        ),
    ];
    let expressions = expressions
        .into_iter()
        .fold(new(), |list, expression| list.nested(1, expression));
    // User data is type, length and value; type 0 is the comment.
    let comment = [&[0, comment.len() as u8 + 1], comment.as_bytes(), &[0]].concat();
    let rule = new()
        .string(1, TABLE)
        .string(2, CHAIN)
        .nested(4, expressions)
        .bytes(7, &comment);

    // Errors come in order, and only the last message asks to be acknowledged.
    let command = |command: i32| libc::NFNL_SUBSYS_NFTABLES << 8 | command;
    let batch = [
        message(libc::NFNL_MSG_BATCH_BEGIN, 0, new()),
        message(command(libc::NFT_MSG_NEWTABLE), NLM_F_CREATE, table),
        message(command(libc::NFT_MSG_NEWCHAIN), NLM_F_CREATE, chain),
        message(
            command(libc::NFT_MSG_NEWRULE),
            NLM_F_CREATE | NLM_F_ACK,
            rule,
        ),
        message(libc::NFNL_MSG_BATCH_END, 0, new()),
    ];
    exchange(NETLINK_NETFILTER, &batch.concat()).context("cannot add an nftables rule")
}

/// Attributes 1, 2, and so on.
fn numbers<const N: usize>(values: [i32; N]) -> Attributes {
    values
        .iter()
        .zip(1..)
        .fold(Attributes::default(), |all, (value, kind)| {
            all.bytes(kind, &value.to_be_bytes())
        })
}

fn expression(name: &str, data: Attributes) -> Attributes {
    Attributes::default().string(1, name).nested(2, data)
}

fn load_payload(base: i32, offset: i32, length: i32) -> Attributes {
    expression("payload", numbers([libc::NFT_REG_1, base, offset, length]))
}

fn equals(value: &[u8]) -> Attributes {
    expression(
        "cmp",
        numbers([libc::NFT_REG_1, libc::NFT_CMP_EQ])
            .nested(3, Attributes::default().bytes(1, value)),
    )
}

fn message(kind: i32, flags: u16, attributes: Attributes) -> Vec<u8> {
    // The family, a version, and the subsystem that a batch is for.
    let family = [
        libc::NFPROTO_IPV4 as u8,
        0,
        0,
        libc::NFNL_SUBSYS_NFTABLES as u8,
    ];
    let mut bytes = [&[0; HEADER_LEN][..], &family, &attributes.0].concat();
    let length = bytes.len() as u32;
    let mut header = NetlinkBuffer::new(&mut bytes);
    header.set_length(length);
    header.set_message_type(kind as u16);
    header.set_flags(NLM_F_REQUEST | flags);
    bytes
}
