//! The function probes, which the build machine's kernel does not have.

use dnsdrop_tests::{Trace, wait_until};
use nix::mount::{MsFlags, mount};
use serde_json::json;

use super::differential::{Bench, drops_of};
use super::*;

fn probing(gateway: &Gateway, mode: &str, arguments: &[&str]) -> Trace {
    gateway.lab.trace(
        &[&gateway.router],
        &[&["--probes", mode], arguments].concat(),
    )
}

/// How many kprobes the kernel has on this function.
fn probes_on(function: &str) -> usize {
    // It is already mounted after the first time.
    let _ = mount(
        Some("debugfs"),
        "/sys/kernel/debug",
        Some("debugfs"),
        MsFlags::empty(),
        None::<&str>,
    );
    let list = std::fs::read_to_string("/sys/kernel/debug/kprobes/list").unwrap();
    list.lines()
        .filter(|line| line.contains(&format!(" {function}+")))
        .count()
}

/// Evaluation cannot choose between the first two rules. Only the second ever matches.
const LIMITED: &str = "table inet t { chain c { type filter hook forward priority 0
    udp dport 53 limit rate over 1000/second drop
    udp dport 53 drop
    }
    }";

#[test]
#[ignore = "needs a guest"]
fn observed_and_evaluated_agree() {
    let gateway = Gateway::new();
    let mut bench = Bench::new(&gateway);
    // The modules must be there for the first packets to be observed.
    gateway
        .router
        .sh("modprobe -a nft_compat nft_reject_inet nft_reject_ipv4 nft_reject_ipv6 nft_chain_nat");
    let [mut observing, mut evaluating] =
        ["always", "never"].map(|mode| probing(&gateway, mode, &["--all", "--drops-only"]));
    let mut exchanges = Vec::new();
    for _ in 0..8 {
        let round = bench.load(&[Backend::Nftables, Backend::IptablesNft]);
        bench.settle(&round, &mut [&mut observing, &mut evaluating]);
        let ports: Vec<_> = (0..20).map(|_| bench.exchange(&round)).collect();
        bench.settle(&round, &mut [&mut observing, &mut evaluating]);
        exchanges.push((round, ports));
    }
    let [observed, evaluated] = [observing, evaluating].map(|trace| trace.stop().records);
    let (mut drops, mut seen) = (0, 0);
    for (round, port) in exchanges
        .iter()
        .flat_map(|(round, ports)| ports.iter().map(move |&port| (round, port)))
    {
        for (observed, evaluated) in drops_of(&observed, port)
            .into_iter()
            .zip(drops_of(&evaluated, port))
        {
            let (mut rule, evaluated) = (observed["netfilter"].clone(), &evaluated["netfilter"]);
            drops += 1;
            if rule["evidence"] != "observed" {
                continue;
            }
            seen += 1;
            rule.as_object_mut().unwrap().remove("evidence");
            let named = evaluated["candidates"]
                .as_array()
                .map_or(std::slice::from_ref(evaluated), Vec::as_slice);
            assert!(
                named
                    .iter()
                    .any(|named| Record(named.clone()).matches(&rule)),
                "{rule}\n{evaluated}\n{}",
                round.text
            );
        }
    }
    println!("{seen} of {drops} drops were observed, and all agree");
    // A sender that is preempted inside a hook loses what the probes saw.
    assert!(drops >= 40 && seen * 10 >= drops * 9, "{seen} of {drops}");
}

#[test]
#[ignore = "needs a guest"]
fn a_drop_arms_the_probes_for_a_while() {
    let gateway = Gateway::new();
    gateway.router.nft(LIMITED);
    let mut trace = probing(&gateway, "auto", &[]);
    assert_eq!(probes_on("nft_do_chain"), 0);
    dropped(&mut trace, &gateway.client, 4000, SERVER)
        .assert(json!({"netfilter": {"evidence": "ambiguous"}}));
    let mut ports = 4001..;
    let observed =
        json!({"netfilter": {"evidence": "observed", "rule": "udp dport 53 drop", "handle": 3}});
    wait_until("a drop is observed", || {
        dropped(&mut trace, &gateway.client, ports.next().unwrap(), SERVER).matches(&observed)
    });
    wait_until("the probes are detached", || probes_on("nft_do_chain") == 0);
}

#[test]
#[ignore = "needs a guest"]
fn a_module_loaded_later_is_probed() {
    let gateway = Gateway::new();
    // An earlier test's namespace may hold it for a moment.
    wait_until("the module is not loaded", || {
        gateway.router.try_sh("rmmod nft_reject_ipv4");
        !std::fs::exists("/sys/module/nft_reject_ipv4").unwrap()
    });
    let mut trace = probing(&gateway, "always", &[]);
    assert_eq!(probes_on("nft_reject_ipv4_eval"), 0);
    gateway.router.nft(
        "table ip t { chain c { type filter hook forward priority 0; udp dport 53 reject; }; }",
    );
    wait_until("the new module is probed", || {
        probes_on("nft_reject_ipv4_eval") == 2
    });
    dropped(&mut trace, &gateway.client, 4000, SERVER)
        .assert(json!({"netfilter": {"evidence": "observed", "rule": "udp dport 53 reject"}}));
    trace.process.signal(nix::sys::signal::Signal::SIGKILL);
    wait_until("nothing is left attached", || {
        probes_on("nft_do_chain") == 0
    });
}

#[test]
#[ignore = "needs a guest"]
fn ipvs_is_seen_to_drop_before_a_rule_can() {
    let gateway = Gateway::new();
    gateway.router.sh(
        "ip addr add 10.233.0.3/32 dev lo; ipvsadm -A -u 10.233.0.3:53 -s rr
         iptables-legacy -A OUTPUT -p udp -d 10.0.0.0/8 -j DROP",
    );
    let mut trace = probing(&gateway, "always", &[]);
    dropped(&mut trace, &gateway.router, 4000, "10.233.0.3").assert(json!({
        "cause": "service-no-endpoints", "evidence": {"dropped_by": "ipvs"},
        "netfilter": {"evidence": "observed", "hook": "output", "rule": null},
    }));
    let rule = "-A OUTPUT -d 10.0.0.0/8 -p udp -j DROP";
    dropped(&mut trace, &gateway.router, 4001, SERVER).assert(evaluated(
        Backend::IptablesLegacy,
        "OUTPUT",
        rule,
    ));
}
