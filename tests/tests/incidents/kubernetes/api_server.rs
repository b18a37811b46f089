//! The API server as part of the outage.

use std::net::TcpListener;

use dnsdrop_tests::kubernetes::ControlPlane;
use dnsdrop_tests::{Lab, SERVICE, Trace};
use serde_json::json;

use super::*;

const WARNING: &str = "warning: the API server";
const DROP_DNS: &str =
    "table ip wall { chain out { type filter hook output priority 0; udp dport 53 drop; }; }";

#[test]
fn killing_it_loses_no_record_and_the_watch_recovers() {
    let lab = Lab::new();
    let mut plane = ControlPlane::start(&lab);
    let node = plane.node.clone();
    node.nft(DROP_DNS);
    create_dns_service(&plane);
    let kubeconfig = plane.kubeconfig("chart", &plane.install_chart());

    let mut refused = trace_with(&lab, &[&node], &plane.kubeconfig("nobody", "nobody"));
    let mut trace = trace_with(&lab, &[&node], &kubeconfig);
    await_status(&mut trace, IN_STEP, 1);
    await_status(&mut refused, "forbids list and watch", 1);
    let ask = |name: &str, server: &str| node.dig(server, name);
    ask("before.test", SERVICE);
    refused
        .first_failure()
        .assert(json!({"cause": "firewall-rule", "service": null}));
    assert_eq!(refused.stop().stderr.matches(WARNING).count(), 1);

    plane.kill_api_server();
    ask("dying.test", SERVICE);
    await_status(&mut trace, WARNING, 1);
    ask("dead.test", SERVICE);
    plane.start_api_server();
    let spec = json!({"clusterIP": "10.233.0.4", "ports": [{"port": 53, "protocol": "UDP"}]});
    plane.create(
        "namespaces/default/services",
        json!({"metadata": {"name": "new"}, "spec": spec}),
    );
    await_status(&mut trace, IN_STEP, 2);
    ask("after.test", "10.233.0.4");

    let capture = trace.stop();
    let seen = capture.failures().into_iter();
    let seen: Vec<_> = seen
        .map(|r| json!([r["dns"]["name"], r["service"]["name"]]))
        .collect();
    let expected = json!([
        ["before.test", "coredns"],
        ["dying.test", "coredns"],
        ["dead.test", "coredns"],
        ["after.test", "new"],
    ]);
    assert_eq!(json!(seen), expected);
    assert_eq!(
        capture.stderr.matches(WARNING).count(),
        1,
        "{}",
        capture.stderr
    );
}

#[test]
fn an_absent_or_silent_one_costs_one_line() {
    let lab = Lab::new();
    let node = lab.host("node");
    node.nft(DROP_DNS);
    let _silent = node.enter(|| TcpListener::bind("127.0.0.1:8001").unwrap());
    for (port, says) in [(8001, "is slow to answer"), (8002, "Connection refused")] {
        let url = format!("http://127.0.0.1:{port}");
        let mut trace =
            Trace::start(trace_command(&lab, &[&node], &[]).args(["--api-server", &url]));
        node.dig("127.0.0.1", "api.example.test");
        trace
            .first_failure()
            .assert(json!({"cause": "firewall-rule"}));
        await_status(&mut trace, says, 1);
        let stderr = trace.stop().stderr;
        assert_eq!(stderr.matches(WARNING).count(), 1, "{stderr}");
    }
}

#[test]
fn a_bad_kubeconfig_stops_the_trace_only_if_a_flag_named_it() {
    let lab = Lab::new();
    let node = lab.host("node");
    let broken = lab.path("broken.conf");
    std::fs::write(&broken, "users:\n- name: a\n  user: {token: hunter2, [\n").unwrap();

    for file in [&broken, &lab.path("missing.conf")] {
        let output = trace_command(&lab, &[&node], &[])
            .arg("--kubeconfig")
            .arg(file)
            .output()
            .unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(
            (output.status.code(), stderr.lines().count()),
            (Some(1), 1),
            "{stderr}"
        );
        assert!(
            stderr.contains(file.to_str().unwrap()) && !stderr.contains("hunter2"),
            "{stderr}"
        );
    }
    let trace = Trace::start(trace_command(&lab, &[&node], &[]).env("KUBECONFIG", &broken));
    let stderr = trace.stop().stderr;
    assert!(stderr.contains("cannot use $KUBECONFIG"), "{stderr}");
}
