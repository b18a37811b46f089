//! The `ip rule`s that select a packet. The kernel says which table it used, but not why.

use ipnet::IpNet;

use super::netlink::{Ask, Attributes, Builder, Struct, ask_routing, family};
use super::routes::{MAIN_TABLE, Query};

const FRA_DST: u16 = 1;
const FRA_SRC: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_TABLE: u16 = 15;
const FRA_FWMASK: u16 = 16;
const FRA_OIFNAME: u16 = 17;
const FRA_UID_RANGE: u16 = 20;
const FRA_IP_PROTO: u16 = 22;
const FRA_DPORT_RANGE: u16 = 24;
const FR_ACT_TO_TBL: u8 = 1;
const FR_ACT_BLACKHOLE: u8 = 6;
const FR_ACT_UNREACHABLE: u8 = 7;
const FR_ACT_PROHIBIT: u8 = 8;
const FIB_RULE_INVERT: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Lookup(u32),
    Refuse(&'static str),
}

pub struct Rule {
    pub action: Action,
    /// A route whose prefix is no longer than this does not count.
    pub suppress: Option<u8>,
    /// Its priority and its words, unless every namespace has it.
    pub text: Option<(u32, String)>,
}

/// In the order in which they are tried.
pub fn matching(query: &Query) -> Vec<Rule> {
    let mut header = [0; 12];
    header[0] = family(query.destination);
    let all = Builder::default();
    let found = ask_routing(libc::RTM_GETRULE, Ask::All, &header, all, |header, rule| {
        read(query, header, rule)
    });
    // A kernel without policy routing has the two tables alone.
    found.unwrap_or_else(|_| {
        let plain = |table| Rule {
            action: Action::Lookup(table),
            suppress: None,
            text: None,
        };
        vec![plain(libc::RT_TABLE_LOCAL.into()), plain(MAIN_TABLE)]
    })
}

fn read(query: &Query, header: Struct, rule: Attributes) -> Option<Rule> {
    let selectors = selectors(query, header, rule);
    let inverted = header.u32(8)? & FIB_RULE_INVERT != 0;
    if selectors.iter().all(|(_, fits)| *fits) == inverted {
        return None;
    }
    let action = match header.u8(7)? {
        FR_ACT_TO_TBL => Action::Lookup(rule.native_u32(FRA_TABLE)?),
        FR_ACT_BLACKHOLE => Action::Refuse("blackhole"),
        FR_ACT_UNREACHABLE => Action::Refuse("unreachable"),
        FR_ACT_PROHIBIT => Action::Refuse("prohibit"),
        _ => return None,
    };
    let is_standard = selectors.is_empty() && matches!(action, Action::Lookup(253..=255));
    let mut words: Vec<_> = inverted.then(|| "not".to_owned()).into_iter().collect();
    words.extend(selectors.is_empty().then(|| "from all".to_owned()));
    words.extend(selectors.into_iter().map(|(text, _)| text));
    words.push(match action {
        Action::Lookup(MAIN_TABLE) => "lookup main".into(),
        Action::Lookup(table) => format!("lookup {table}"),
        Action::Refuse(kind) => kind.into(),
    });
    let priority = rule.native_u32(FRA_PRIORITY).unwrap_or(0);
    Some(Rule {
        action,
        suppress: rule
            .native_u32(FRA_SUPPRESS_PREFIXLEN)
            .and_then(|length| length.try_into().ok()),
        text: (!is_standard).then(|| (priority, words.join(" "))),
    })
}

/// Each of a rule's selectors in words, and whether the packet fits it.
fn selectors(query: &Query, header: Struct, rule: Attributes) -> Vec<(String, bool)> {
    let prefix = |word, kind, length_at, address: Option<_>| {
        let net = IpNet::new(rule.address(kind)?, header.u8(length_at)?).ok()?;
        let fits = address.is_some_and(|address| net.contains(&address));
        Some((format!("{word} {net}"), fits))
    };
    let mark = rule.native_u32(FRA_FWMASK).map(|mask| {
        let mark = rule.native_u32(FRA_FWMARK).unwrap_or(0);
        let text = match mask {
            u32::MAX => format!("fwmark {mark:#x}"),
            mask => format!("fwmark {mark:#x}/{mask:#x}"),
        };
        (text, (query.mark ^ mark) & mask == 0)
    });
    let came_by = query.arrived_on.as_ref().map_or("lo", |(_, name)| name);
    let users = rule.bytes(FRA_UID_RANGE).map(Struct).and_then(|range| {
        let (from, to) = (range.u32(0)?, range.u32(4)?);
        let fits = (from..=to).contains(&query.uid.unwrap_or(0));
        Some((format!("uidrange {from}-{to}"), fits))
    });
    let (protocol, port) = query.service.unwrap_or_default();
    let ports = rule.bytes(FRA_DPORT_RANGE).map(Struct).and_then(|range| {
        let (from, to) = (range.u16(0)?, range.u16(2)?);
        Some((format!("dport {from}-{to}"), (from..=to).contains(&port)))
    });
    let selectors = [
        prefix("from", FRA_SRC, 2, query.source),
        prefix("to", FRA_DST, 1, Some(query.destination)),
        mark,
        rule.string(FRA_IIFNAME)
            .map(|name| (format!("iif {name}"), name == came_by)),
        // It selects only sockets that are bound to that interface.
        rule.string(FRA_OIFNAME)
            .map(|name| (format!("oif {name}"), false)),
        users,
        rule.u8(FRA_IP_PROTO)
            .map(|number| (format!("ipproto {number}"), number == protocol)),
        ports,
    ];
    selectors.into_iter().flatten().collect()
}
