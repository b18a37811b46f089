//! What a live API server adds to records. The incidents share one control plane, which is slow to start.

use std::net::UdpSocket;

use dnsdrop_tests::kubernetes::ControlPlane;
use dnsdrop_tests::{Host, Lab, SERVICE, Trace};
use serde_json::json;

use super::*;

#[test]
fn records_gain_the_clusters_context() {
    let lab = Lab::new();
    let mut plane = ControlPlane::start(&lab);
    plane.start_controllers();
    plane.start_proxy("iptables");
    create_dns_service(&plane);
    let address = json!({"type": "InternalIP", "address": "198.51.100.2"});
    plane.create(
        "nodes",
        json!({"metadata": {"name": "node2"}, "status": {"addresses": [address]}}),
    );
    let web = plane.run_pod(&create_pod(&plane, "default", "web", "web", json!({})), 10);
    let kubeconfig = plane.kubeconfig("chart", &plane.install_chart());
    await_rules_for_dns_service(&plane);
    let mut trace = trace_with(&lab, &[&plane.node, &web], &kubeconfig);
    await_status(&mut trace, IN_STEP, 1);

    an_empty_service_is_followed_through_its_states(&plane, &web, &mut trace);
    a_policy_drop_names_the_policies_and_the_far_pod(&plane, &web, &mut trace);
    a_stale_entry_is_checked_against_the_endpoints(&plane, &web, &mut trace);
    trace.stop();
}

/// It ends with CoreDNS ready on node2, at 10.233.65.2.
fn an_empty_service_is_followed_through_its_states(
    plane: &ControlPlane,
    web: &Host,
    trace: &mut Trace,
) {
    ask_until(
        trace,
        web,
        SERVICE,
        explains("no pod in kube-system matches"),
    )
    .assert(json!({"cause": "service-no-endpoints", "pod": {"name": "web"}}));

    let pod = create_pod(
        plane,
        "kube-system",
        "dns-a",
        "coredns",
        json!({"nodeName": "node2"}),
    );
    let state = json!({"waiting": {"reason": "CrashLoopBackOff"}});
    let container = json!({"name": "main", "restartCount": 4, "state": state, "image": "none"});
    plane.set_status(
        &pod,
        json!({"phase": "Running", "containerStatuses": [container]}),
    );
    ask_until(
        trace,
        web,
        SERVICE,
        explains("kube-system/dns-a is crashing"),
    )
    .assert_says("fix", &["logs dns-a -c main --previous"]);

    let container =
        json!({"name": "main", "restartCount": 4, "state": {"running": {}}, "image": "none"});
    plane.set_status(&pod, json!({"containerStatuses": [container]}));
    ask_until(
        trace,
        web,
        SERVICE,
        explains("kube-system/dns-a is not ready"),
    );
    plane.report_running(&pod, "10.233.65.2");
}

fn a_policy_drop_names_the_policies_and_the_far_pod(
    plane: &ControlPlane,
    web: &Host,
    trace: &mut Trace,
) {
    let add = |name: &str, pods: &str, protocol: &str| {
        let egress = json!([{"ports": [{"port": 53, "protocol": protocol}]}]);
        let spec = json!({"podSelector": {"matchLabels": {"app": pods}}, "egress": egress});
        let path = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies";
        plane.create(path, json!({"metadata": {"name": name}, "spec": spec}));
    };
    add("tcp-only", "web", "TCP");
    add("for-others", "db", "UDP");
    // No CNI runs here, so these stand in for the chains that Calico would write.
    plane.sh(
        "iptables -N cali-fw-veth10; iptables -A FORWARD -s 10.233.64.10 -j cali-fw-veth10
         iptables -A cali-fw-veth10 -m comment --comment 'Drop if no policies passed packet' -j DROP",
    );
    ask_until(
        trace,
        web,
        SERVICE,
        explains("NetworkPolicy tcp-only isolates default/web for egress"),
    )
    .assert(json!({
        "cause": "network-policy",
        "service": {"name": "coredns"},
        "dst_pod": {"namespace": "kube-system", "name": "dns-a"},
        "src_node": "node1",
        "dst_node": "node2",
        "evidence": {"network_policies": "default/tcp-only"},
    }))
    .assert_says("fix", &["UDP port 53 to kube-system/dns-a"]);

    add("dns", "web", "UDP");
    ask_until(
        trace,
        web,
        SERVICE,
        explains("No Kubernetes NetworkPolicy forbids this"),
    );
    plane.sh("iptables -F cali-fw-veth10");
}

fn a_stale_entry_is_checked_against_the_endpoints(
    plane: &ControlPlane,
    web: &Host,
    trace: &mut Trace,
) {
    let old = "/api/v1/namespaces/kube-system/pods/dns-a?gracePeriodSeconds=0";
    plane.request("DELETE", old, &Value::Null).unwrap();
    let new = create_pod(
        plane,
        "kube-system",
        "dns-b",
        "coredns",
        json!({"nodeName": "node2"}),
    );
    plane.report_running(&new, "10.233.65.3");
    wait_until("kube-proxy has moved on", || {
        let rules = plane.sh("iptables-save -t nat");
        rules.contains("10.233.65.3") && !rules.contains("10.233.65.2")
    });

    // This kube-proxy clears such entries itself, so put back the one that an older one would miss.
    plane.sh("ip route add blackhole 10.233.65.2");
    let socket = web.enter(|| UdpSocket::bind("0.0.0.0:40053").unwrap());
    wait_until("the entry outlives kube-proxy's sync", || {
        plane.sh(&format!(
            "conntrack -I -p udp -s 10.233.64.10 -d {SERVICE} --sport 40053 --dport 53 -t 120 --dst-nat 10.233.65.2:53 || :"
        ));
        socket.send_to(&[0; 12], (SERVICE, 53)).unwrap();
        plane
            .sh("conntrack -L -p udp --sport 40053")
            .contains("10.233.65.2")
    });
    trace
        .wait_for(json!({"sport": 40053, "dst": "10.233.65.2"}))
        .assert(json!({
            "cause": "stale-conntrack",
            "confidence": "confirmed",
            "evidence": {"endpoints": "10.233.65.3"},
        }));
}
