//! The kernel's own count of what each rule and policy dropped, and how its tool lists the rule.

use std::collections::BTreeMap;

use dnsdrop_tests::Host;
use serde_json::Value;

use super::super::Backend;

#[derive(Clone, Debug, Default)]
pub struct Counter {
    pub packets: u64,
    /// Absent for a policy.
    pub listed: Option<String>,
}

pub type Counters = BTreeMap<String, Counter>;

/// The name under which [`read`] has the rule or policy that a record gives.
pub fn name(rule: &Value) -> String {
    let field = |name: &str| rule[name].as_str().unwrap_or_default();
    match (field("comment"), field("backend")) {
        ("", "nftables") => format!("policy-of-{}", field("chain")),
        ("", backend) => format!("policy-of-{backend}-{}", field("chain")),
        (comment, _) => comment.to_owned(),
    }
}

pub fn read(host: &Host, backends: &[Backend], ipv6: bool) -> Counters {
    let mut counters = Counters::new();
    for &backend in backends {
        let output = match backend {
            Backend::Nftables => host.command("nft").args(["list", "ruleset"]).output(),
            _ => host
                .command(format!("{}-save", backend.program(ipv6)))
                .arg("-c")
                .output(),
        };
        let output = output.unwrap();
        assert!(output.status.success(), "{output:?}");
        let listing = String::from_utf8(output.stdout).unwrap();
        let parse = |line: &str| {
            if backend == Backend::Nftables {
                native(line.trim())
            } else {
                saved(backend, line)
            }
        };
        counters.extend(listing.lines().filter_map(parse));
    }
    counters
}

fn native(line: &str) -> Option<(String, Counter)> {
    let (before, after) = line.split_once("counter packets ")?;
    let [packets, "bytes", _, rest] = after.splitn(4, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let name = rest.split_once("comment \"")?.1.trim_end_matches('"');
    let listed = (!name.starts_with("policy")).then(|| format!("{before}counter {rest}"));
    Some((
        name.to_owned(),
        Counter {
            packets: packets.parse().ok()?,
            listed,
        },
    ))
}

fn saved(backend: Backend, line: &str) -> Option<(String, Counter)> {
    let packets = line.split_once('[')?.1.split_once(':')?.0.parse().ok()?;
    if let Some((chain, _)) = line
        .strip_prefix(':')
        .and_then(|line| line.split_once(" DROP "))
    {
        return Some((
            format!("policy-of-{}-{chain}", backend.name()),
            Counter {
                packets,
                listed: None,
            },
        ));
    }
    let rule = line.split_once("] ")?.1;
    let name = rule.split_once("--comment ")?.1.split(' ').next()?;
    (rule.contains("-j DROP") || rule.contains("-j REJECT")).then(|| {
        (
            name.to_owned(),
            Counter {
                packets,
                listed: Some(rule.to_owned()),
            },
        )
    })
}
