//! The route step: there is no route, it leads to the wrong place, or routing refuses the packet.

pub mod forwarding;
mod missing;
mod overlap;
mod source;

use super::Check;
use crate::journey::Hop;
use crate::node::routes::{MAIN_TABLE, Target};
use crate::record::Cause;

pub static CHECKS: &[Check] = &[
    (Cause::ReversePathFilter, source::reverse_path),
    (Cause::MartianSource, source::martian),
    // Without forwarding, the kernel refuses a packet as if it had no route.
    (Cause::ForwardingDisabled, forwarding::disabled),
    (Cause::TtlExpired, forwarding::ttl_expired),
    (Cause::NoRoute, missing::onward),
    (Cause::NoRoute, missing::after_netfilter),
    (Cause::WrongRoute, overlap::into_bridge),
    (Cause::WrongRoute, overlap::into_tunnel),
];

pub use missing::{back, reported};

/// As `ip route` would list it, such as `default via 10.0.0.1 dev eth0 table 60`.
pub fn describe(hop: &Hop) -> Option<String> {
    let route = hop.route.as_ref()?;
    let prefix = match route.prefix {
        Some(prefix) if prefix.prefix_len() == 0 => "default".into(),
        Some(prefix) => prefix.to_string(),
        None => hop.destination?.to_string(),
    };
    let mut text = match route.target {
        Target::Local => return Some(format!("{} is local", hop.destination?)),
        Target::Missing => return Some(format!("no route to {}", hop.destination?)),
        Target::Refusing(kind) => format!("{kind} {prefix}"),
        Target::Via { link, gateway, .. } => {
            let via = gateway
                .map(|gateway| format!(" via {gateway}"))
                .unwrap_or_default();
            format!("{prefix}{via} dev {}", hop.site.link(link)?.name)
        }
    };
    if let Some(table) = route.table.filter(|&table| table != MAIN_TABLE) {
        text += &format!(" table {table}");
    }
    Some(text)
}

/// A sentence on the `ip rule` that chose the route, if that was not the main table's turn.
pub fn chosen_by(hop: &Hop) -> Option<String> {
    let (priority, rule) = hop.route.as_ref()?.rule.as_ref()?;
    Some(format!(
        "The ip rule `{priority}: {rule}` chose the route `{}`.",
        describe(hop)?
    ))
}
