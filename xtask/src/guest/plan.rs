//! Which tests run under which kernel.

use anyhow::{Result, ensure};

use super::kernel::Series;

/// Tests that run on the build machine and again under 6.1 and 6.12, by part of their name.
const SAMPLE: &[&str] = &[
    "drops::a_query_dropped_after_dnat",
    "founding::the_openvpn_pod_does_not_forward",
    "quiet::healthy_lookups_over_udp_and_tcp",
    "firewall::rules::frames_dropped_on_a_bridge",
    "firewall::changes::a_rule_added_after_the_drop",
    "firewall::changes::reading_creates_no_table",
    "demo::the_demo_shows_real_failures",
];

/// Tests that run under 5.10, where the function's name must stand in for the reason.
const WITHOUT_REASONS: &[&str] = &["no_reasons::guest::"];

/// A kubelet changes the whole machine, so each of these tests gets a guest of its own.
const KUBELET: &str = "kubelet::guest::";

/// The tests of one boot.
#[derive(Debug, PartialEq)]
pub struct Boot {
    pub tests: Vec<String>,
    pub has_kubelet: bool,
    pub systemd: bool,
}

/// What `cargo xtask test` runs under `series`, out of `all` tests.
pub fn standard(series: Series, all: &[String]) -> Result<Vec<Boot>> {
    for part in SAMPLE {
        let known = all.iter().any(|name| name.contains(part));
        ensure!(
            known,
            "the guests' sample names `{part}`, but no test matches"
        );
    }
    let any_of = |parts: &[&str], name: &str| parts.iter().any(|part| name.contains(part));
    Ok(boots(all.iter().filter(|name| {
        if series == Series::V5_10 || any_of(WITHOUT_REASONS, name) {
            series == Series::V5_10 && any_of(WITHOUT_REASONS, name)
        } else if name.contains(KUBELET) {
            // They are slow, so each runs under one kernel.
            needs_systemd(name) == (series == Series::V6_12)
        } else {
            name.contains("guest::") || any_of(SAMPLE, name)
        }
    })))
}

/// Shares `tests` out among as few boots as they allow.
pub fn boots<'a>(tests: impl Iterator<Item = &'a String>) -> Vec<Boot> {
    let (alone, together): (Vec<_>, Vec<_>) =
        tests.cloned().partition(|name| name.contains(KUBELET));
    std::iter::once(together)
        .chain(alone.into_iter().map(|name| vec![name]))
        .filter(|tests| !tests.is_empty())
        .map(|tests| Boot {
            has_kubelet: tests[0].contains(KUBELET),
            systemd: needs_systemd(&tests[0]),
            tests,
        })
        .collect()
}

fn needs_systemd(name: &str) -> bool {
    name.contains(KUBELET) && name.contains("systemd")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kubelet_gets_its_own_boot() {
        let names = [
            "a::guest::x",
            "kubelet::guest::cgroupfs",
            "kubelet::guest::systemd",
            "b::y",
        ];
        let boots = boots(names.map(String::from).iter());
        let shape: Vec<_> = boots.iter().map(|b| (b.tests.len(), b.systemd)).collect();
        assert_eq!(shape, [(2, false), (1, false), (1, true)]);
    }
}
