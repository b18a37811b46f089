//! What a node does not watch, it fetches when a failure needs it.

use dnsdrop_tests::Lab;
use dnsdrop_tests::kubernetes::ControlPlane;
use serde_json::json;

use super::*;

/// The API server's certificate is also its own authority here, which kubectl accepts.
#[test]
fn far_pods_and_other_services_are_named_though_not_watched() {
    let lab = Lab::new();
    let mut plane = ControlPlane::start(&lab);
    plane.become_self_signed();
    let node = plane.node.clone();
    node.nft(
        "table ip kube-proxy { chain out { type filter hook output priority 0;
             ip daddr 10.233.0.9 udp dport 5353 reject comment \"default/cache has no endpoints\"
             udp dport 5353 drop; }; }",
    );
    create_pod(&plane, "default", "near", "web", json!({}));
    for (name, address) in [("far", "10.233.65.7"), ("other", "10.233.65.8")] {
        let pod = create_pod(&plane, "default", name, "db", json!({"nodeName": "node2"}));
        plane.report_running(&pod, address);
    }
    let ports = json!([{"port": 5353, "protocol": "UDP"}]);
    let spec = json!({"clusterIP": "10.233.0.9", "selector": {"app": "cache"}, "ports": ports});
    plane.create(
        "namespaces/default/services",
        json!({"metadata": {"name": "cache"}, "spec": spec}),
    );

    let kubeconfig = plane.kubeconfig("chart", &plane.install_chart());
    let mut command = trace_command(&lab, &[&node], &[]);
    let mut trace = Trace::start(
        command
            .args(["--dns-port", "5353", "--kubeconfig"])
            .arg(kubeconfig),
    );
    await_status(&mut trace, "(1 pod on this node, 2 Services)", 1);

    let is_named = |record: &Record| record["dst_pod"]["name"] == "far";
    ask_until(&mut trace, &node, "10.233.65.7 -p 5353", is_named)
        .assert(json!({"dst_node": "node2"}));
    ask_until(
        &mut trace,
        &node,
        "10.233.0.9 -p 5353",
        explains("no pod in default matches"),
    );
    assert!(!trace.stop().stderr.contains("warning: the API server"));
}
