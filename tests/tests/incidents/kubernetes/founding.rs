//! A host-network controller cannot resolve, because CoreDNS waits behind a taint that only that
//! controller can lift.

use dnsdrop_tests::kubernetes::ControlPlane;
use dnsdrop_tests::{Lab, SERVICE, Trace, wait_until};
use serde_json::{Value, json};

use super::*;

const TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";

#[test]
fn eperm_is_explained_in_full_in_iptables_mode() {
    explained_in_full("iptables");
}

#[test]
fn eperm_is_explained_in_full_in_nftables_mode() {
    explained_in_full("nftables");
}

fn explained_in_full(mode: &str) {
    let lab = Lab::new();
    let mut plane = ControlPlane::start(&lab);
    let taints =
        json!({"spec": {"taints": [{"key": TAINT, "value": "true", "effect": "NoSchedule"}]}});
    plane
        .request("PATCH", "/api/v1/nodes/node1", &taints)
        .unwrap();
    plane.start_controllers();
    plane.start_proxy(mode);
    create_dns_service(&plane);
    deploy(&plane, "coredns", json!({}));
    let spec = json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet", "tolerations": [{"key": TAINT, "operator": "Exists"}]});
    deploy(&plane, "cloud-controller", spec);
    let token = plane.install_chart();
    let is_scheduled = |pod: &Value| pod["spec"]["nodeName"] == "node1";
    let controller = plane.run_pod(&await_pod(&plane, "cloud-controller", is_scheduled), 9);
    let pending = await_pod(&plane, "coredns", |pod| {
        pod["status"]["conditions"][0]["reason"] == "Unschedulable"
    });
    await_rules_for_dns_service(&plane);

    // Behind its Service, as in the DaemonSet.
    let account = plane.as_service_account(&token, "10.233.0.1", 443);
    let wrapper = account.each_ref().map(String::as_str);
    let mut trace = Trace::start(&mut trace_command(&lab, &[&plane.node], &wrapper));
    await_status(&mut trace, IN_STEP, 1);
    controller.dig(SERVICE, "iam.example.test");
    let record = trace.first_failure();
    let coredns = pending["metadata"]["name"].as_str().unwrap();
    record
        .assert(json!({
            "cause": "service-no-endpoints",
            "confidence": "confirmed",
            "errno": "EPERM",
            "service": {"namespace": "kube-system", "name": "coredns"},
            "pod": {"namespace": "kube-system", "workload": "Deployment/cloud-controller"},
            "netfilter": {"owner": "kube-proxy"},
        }))
        .assert_says(
            "explanation",
            &[coredns, "Pending", TAINT, "ClusterFirstWithHostNet"],
        )
        .assert_says("fix", &["dnsPolicy: Default"]);

    let fix = record["fix"].as_str().unwrap();
    plane.sh(fix
        .lines()
        .find_map(|line| line.strip_prefix("Now: "))
        .unwrap());
    await_pod(&plane, "cloud-controller", |pod| {
        pod["spec"]["dnsPolicy"] == "Default"
    });
    // Freed, the controller would now do this.
    plane
        .request(
            "PATCH",
            "/api/v1/nodes/node1",
            &json!({"spec": {"taints": null}}),
        )
        .unwrap();
    let scheduled = await_pod(&plane, "coredns", is_scheduled);
    let _coredns = plane.coredns(&plane.run_pod(&scheduled, 2));
    wait_until("the controller resolves", || {
        controller
            .dig(SERVICE, "+short kubernetes.default.svc.cluster.local")
            .trim()
            == "10.233.0.1"
    });
    let stderr = trace.stop().stderr;
    assert!(!stderr.contains("warning: the API server"), "{stderr}");
}

fn deploy(plane: &ControlPlane, app: &str, mut pod: Value) {
    pod["containers"] = json!([{"name": "main", "image": "none"}]);
    let labels = json!({"app": app});
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let deployment = json!({"metadata": {"name": app}, "spec": spec});
    plane.create(
        "/apis/apps/v1/namespaces/kube-system/deployments",
        deployment,
    );
}

fn await_pod(plane: &ControlPlane, app: &str, test: impl Fn(&Value) -> bool) -> Value {
    let path = format!("/api/v1/namespaces/kube-system/pods?labelSelector=app%3D{app}");
    let mut found = None;
    wait_until(&format!("a pod of {app} is as expected"), || {
        let pods = plane.request("GET", &path, &Value::Null).unwrap();
        found = pods["items"]
            .as_array()
            .unwrap()
            .iter()
            .find(|pod| test(pod))
            .cloned();
        found.is_some()
    });
    found.unwrap()
}
