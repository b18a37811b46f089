//! The zone, policy or jail that a rule stands for, told from the chains that led to it.

use super::eval::{Jump, Stop};
use super::model::*;
use super::{Binding, Origin, Owner};

/// How the chains end in which firewalld chooses a zone. From 2.0 they choose its policies too.
const DISPATCHERS: [&str; 3] = ["_ZONES", "_ZONES_SOURCE", "_POLICIES"];

pub fn of(owner: Owner, stop: &Stop, text: &str) -> Option<Origin> {
    match owner {
        Owner::Firewalld => firewalld(stop),
        Owner::Fail2ban => jail(&stop.chain.name, text).map(Origin::Jail),
        Owner::Calico => calico_policy(&stop.chain).map(Origin::Policy),
        _ => None,
    }
}

fn is_dispatcher(chain: &str) -> bool {
    DISPATCHERS.iter().any(|end| chain.ends_with(end))
}

/// With iptables, firewalld has no table or prefix of its own. Its rules are those under its
/// dispatching chains, and the reject that ends a built-in chain; other programs may append more.
pub fn is_firewalld(stop: &Stop) -> bool {
    let is_own = |chain: &String| {
        is_dispatcher(chain)
            && ["INPUT_", "FORWARD_", "OUTPUT_"]
                .iter()
                .any(|hook| chain.starts_with(hook))
            || chain.ends_with("_POLICIES_pre")
            || chain.ends_with("_POLICIES_post")
    };
    let ends_base_chain = stop.path.len() == 1
        && stop.rule.is_some_and(|index| {
            let mut steps = stop.chain.rules[index].steps.iter();
            !steps.any(|step| matches!(step.op, Op::Test(_)))
        });
    stop.path.iter().any(is_own)
        || ends_base_chain && stop.jumps.iter().any(|jump| is_own(&jump.to))
}

fn firewalld(stop: &Stop) -> Option<Origin> {
    /// `public` from `filter_IN_public`, or with iptables `IN_public`.
    fn name(jump: &Jump) -> Option<&str> {
        let chain = jump.to.strip_prefix("filter_").unwrap_or(&jump.to);
        ["IN_", "FWD_", "FWDI_", "OUT_"]
            .iter()
            .find_map(|way| chain.strip_prefix(way))
    }
    // With iptables a policy's chain is named like a zone's. Most policies come before the zone.
    let zone = stop.jumps.iter().rfind(|jump| {
        is_dispatcher(&jump.from.name)
            && name(jump).is_some_and(|name| !name.starts_with("policy_"))
    });
    let policy = stop.jumps.iter().find(|jump| {
        jump.from.name.contains("_POLICIES")
            && stop.path.contains(&jump.to)
            && name(jump).is_some()
            && zone.is_none_or(|zone| zone.to != jump.to)
    });
    if let Some(name) = policy.and_then(name) {
        return Some(Origin::Policy(
            name.strip_prefix("policy_").unwrap_or(name).into(),
        ));
    }
    let zone = zone?;
    Some(Origin::Zone(
        name(zone)?.into(),
        binding(&zone.from.rules[zone.rule]),
    ))
}

fn binding(rule: &Rule) -> Binding {
    let reads = |wanted: &dyn Fn(&Value) -> bool| {
        rule.steps.iter().any(|step| match &step.op {
            Op::Test(test) => test.reads(&mut |value| wanted(value)),
            Op::Dispatch { key, .. } => key.any(&mut |value| wanted(value)),
            _ => false,
        })
    };
    let is_source = |span: Span| {
        // Shortened to its prefix, an address still starts where it did.
        span.header == Header::Network
            && [false, true]
                .iter()
                .any(|&ipv6| Span::address(End::Source, ipv6).offset == span.offset)
    };
    let has_ipset = rule
        .steps
        .iter()
        .any(|step| matches!(step.op, Op::Test(Test::Ipset { .. })));
    if has_ipset || reads(&|value| matches!(value, Value::Payload(span) if is_source(*span))) {
        Binding::Source
    } else if reads(&|value| *value == Value::Meta(Meta::Name(Side::In))) {
        Binding::Interface
    } else {
        Binding::Default
    }
}

/// fail2ban names a chain, an ipset or an nftables set after the jail.
pub fn jail(chain: &str, text: &str) -> Option<String> {
    let in_rule = ["@addr-set-", "@addr6-set-", "--match-set f2b-"]
        .iter()
        .find_map(|before| text.split_once(before)?.1.split(' ').next());
    let in_chain = chain.strip_prefix("f2b-").filter(|_| chain != "f2b-chain");
    in_rule.or(in_chain).map(str::to_owned)
}

/// A drop in a policy's own chain is one of its Deny rules. The chain's name may be a hash, but its
/// first rule has a comment such as `Policy default.no-dns egress`.
fn calico_policy(chain: &Chain) -> Option<String> {
    let (_, in_name) = ["cali-pi-", "cali-po-"]
        .iter()
        .find_map(|prefix| chain.name.split_once(prefix))?;
    let in_comment = chain.rules.first()?.comments.iter().find_map(|comment| {
        let (_, rest) = comment.split_once("Policy ")?;
        rest.strip_suffix(" ingress")
            .or(rest.strip_suffix(" egress"))
    });
    Some(in_comment.unwrap_or(in_name).to_owned())
}
