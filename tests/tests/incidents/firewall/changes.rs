//! Rules that change, rules that cannot be read, and reading that changes nothing.

use nix::sys::signal::Signal;
use serde_json::json;

use super::*;

/// Loads a chain whose one rule drops queries and has this comment.
fn load(gateway: &Gateway, backend: Backend, comment: &str) {
    let rules = match backend {
        Backend::Nftables => format!(
            "flush ruleset\ntable ip t {{ chain c {{ type filter hook forward priority 0; udp dport 53 drop comment \"{comment}\"; }}; }}"
        ),
        _ => format!(
            "*filter\n-A FORWARD -p udp --dport 53 -m comment --comment {comment} -j DROP\nCOMMIT"
        ),
    };
    backend.load(&gateway.router, false, &rules);
}

fn comments(record: &Record) -> Vec<&str> {
    let candidates = record["netfilter"]["candidates"]
        .as_array()
        .into_iter()
        .flatten();
    candidates
        .chain([&record["netfilter"]])
        .filter_map(|rule| rule["comment"].as_str())
        .collect()
}

#[test]
fn an_edit_that_keeps_the_size_is_noticed() {
    for backend in Backend::ALL {
        let gateway = Gateway::new();
        let mut trace = gateway.trace(&[]);
        for (port, comment) in [(4000, "aaa"), (4002, "bbb")] {
            load(&gateway, backend, comment);
            // The first drop may have come just before the edit, for all that the tracer knows.
            assert!(
                comments(&dropped(&mut trace, &gateway.client, port, SERVER)).contains(&comment)
            );
            dropped(&mut trace, &gateway.client, port + 1, SERVER)
                .assert(json!({"netfilter": {"evidence": "evaluated", "comment": comment}}));
        }
    }
}

#[test]
fn a_rule_added_after_the_drop_is_not_blamed() {
    for (backend, seen_before) in Backend::ALL
        .into_iter()
        .flat_map(|backend| [(backend, false), (backend, true)])
    {
        let gateway = Gateway::new();
        load(&gateway, backend, "old");
        let mut trace = gateway.trace(&[]);
        if seen_before {
            dropped(&mut trace, &gateway.client, 4000, SERVER);
        }
        trace.process.signal(Signal::SIGSTOP);
        query(&gateway.client, 4001, SERVER);
        load(&gateway, backend, "new");
        trace.process.signal(Signal::SIGCONT);
        let record = trace.wait_for(json!({"type": "drop", "sport": 4001}));
        assert_ne!(
            record["netfilter"]["comment"], "new",
            "{backend:?}: {record:?}"
        );
        assert_eq!(
            comments(&record).contains(&"old"),
            seen_before,
            "{backend:?}: {record:?}"
        );
    }
}

#[test]
fn reading_creates_no_table() {
    let state = "cat /proc/net/ip_tables_names /proc/net/ip6_tables_names || true; nft -s list ruleset; ipset list -n; cut -d' ' -f1 /proc/modules || true";
    for backend in Backend::ALL {
        let gateway = Gateway::new();
        load(&gateway, backend, "only");
        let before = gateway.router.sh(state);
        let mut trace = gateway.trace(&[]);
        dropped(&mut trace, &gateway.client, 4000, SERVER)
            .assert(json!({"netfilter": {"comment": "only"}}));
        trace.stop();
        assert_eq!(gateway.router.sh(state), before);
    }
}

#[test]
fn an_unreadable_ruleset_costs_the_details_and_one_line() {
    let gateway = Gateway::new();
    load(&gateway, Backend::Nftables, "hidden");
    let tracer = gateway.lab.trace_command(&[&gateway.router]);
    let mut without_net_admin = std::process::Command::new("setpriv");
    without_net_admin
        .arg("--bounding-set=-net_admin")
        .arg(tracer.get_program())
        .args(tracer.get_args());
    let mut trace = Trace::start(without_net_admin.args(["-o", "json", "--probes", "never"]));
    for port in [4000, 4001] {
        dropped(&mut trace, &gateway.client, port, SERVER)
            .assert(json!({"reason": "NETFILTER_DROP", "dns": {"name": "api.example.test"}, "netfilter": {"rule": null}}));
    }
    let stderr = trace.stop().stderr;
    let complaints: Vec<_> = stderr
        .lines()
        .filter(|line| line.contains("cannot read the nftables ruleset"))
        .collect();
    assert!(
        matches!(complaints[..], [line] if line.contains("not permitted")),
        "{stderr}"
    );
}
