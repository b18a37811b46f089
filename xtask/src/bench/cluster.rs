//! A large cluster on a real API server: the memory that it adds to a node's tracer.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use dnsdrop_tests::kubernetes::ControlPlane;
use dnsdrop_tests::{Lab, Trace};
use serde_json::{Value, json};

use super::verdict;

const PODS: usize = 20_000;
const SERVICES: usize = 5_000;
const NODES: usize = 500;
const NAMESPACES: usize = 100;
const TARGET_MIB: f64 = 10.0;

/// Prints a table. `dnsdrop` is a release build.
pub fn run(dnsdrop: &Path) -> Result<()> {
    crate::setup::for_tests()?;
    let lab = Lab::new();
    let mut plane = ControlPlane::start(&lab);
    let token = plane.install_chart();
    let kubeconfig = format!("KUBECONFIG={}", plane.kubeconfig("chart", &token).display());
    let account = plane.as_service_account(&token, "198.51.100.1", 6443);
    eprintln!("making {PODS} pods and {SERVICES} Services; this takes some minutes");
    fill(&plane);

    let node = plane.node.clone();
    let trace = |wrapper: &[String], flags: &[&str]| {
        let mut command = node.command("env");
        command.args(wrapper).arg(dnsdrop);
        command.args(["trace", "-o", "json", "--netns", &node.netns]);
        Trace::start(command.args(["--node-name", &node_name(0)]).args(flags))
    };
    let alone = trace(&[], &["--no-api-server"]);
    let mut traces = [
        ("As the DaemonSet", trace(&account, &[])),
        ("With a kubeconfig", trace(&[kubeconfig], &[])),
    ];
    println!(
        "| {PODS} pods, {SERVICES} Services, {NODES} nodes | Resident MiB | Added | Of that, not code | {TARGET_MIB} MiB |"
    );
    println!("|---|--:|--:|--:|---|");
    await_listing(&mut traces[1].1, 1)?;
    let alone = memory(&alone)?;
    println!("| No API server | {:.1} | | | |", alone[0]);
    for (listings, when) in [(1, "the first listing"), (2, "the API server restarts")] {
        if listings > 1 {
            plane.kill_api_server();
            plane.start_api_server();
        }
        for (name, trace) in &mut traces {
            await_listing(trace, listings)?;
            let [resident, own] = memory(trace)?;
            let (added, own) = (resident - alone[0], own - alone[1]);
            let met = verdict(added <= TARGET_MIB);
            println!("| {name}, after {when} | {resident:.1} | {added:.1} | {own:.1} | {met} |");
        }
    }
    Ok(())
}

fn await_listing(trace: &mut Trace, times: usize) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(600);
    // The API server has a Service of its own.
    let whole = format!(
        "({} pods on this node {} Services)",
        PODS / NODES,
        SERVICES + 1
    );
    while trace.stderr().replace(',', "").matches(&whole).count() < times {
        ensure!(
            Instant::now() < deadline,
            "no full listing:\n{}",
            trace.stderr()
        );
        sleep(Duration::from_millis(200));
    }
    Ok(())
}

/// All that is resident, and the part that no file backs, in MiB.
fn memory(trace: &Trace) -> Result<[f64; 2]> {
    Ok([
        trace.process.resident_mib()?,
        trace.process.anonymous_mib()?,
    ])
}

/// Each Service has a Deployment's four pods, and an EndpointSlice of them.
fn fill(plane: &ControlPlane) {
    let space = |app: usize| format!("namespaces/team-{}", app % NAMESPACES);
    let namespace = |n| json!({"metadata": {"name": format!("team-{n}")}});
    let pods = |n: usize| format!("/api/v1/{}/pods", space(n % SERVICES));
    let slices = |n| format!("/apis/discovery.k8s.io/v1/{}/endpointslices", space(n));
    plane.in_bulk("POST", NAMESPACES, |n| {
        ("/api/v1/namespaces".into(), namespace(n))
    });
    plane.in_bulk("POST", NODES, |n| ("/api/v1/nodes".into(), node(n)));
    plane.in_bulk("POST", SERVICES, |n| {
        (format!("/api/v1/{}/services", space(n)), service(n))
    });
    plane.in_bulk("POST", SERVICES, |n| (slices(n), slice(n)));
    plane.in_bulk("POST", PODS, |n| (pods(n), pod(n)));
    plane.in_bulk("PATCH", PODS, |n| {
        (format!("{}/{}/status", pods(n), pod_name(n)), running(n))
    });
}

fn app(n: usize) -> String {
    format!("checkout-service-{}", n % SERVICES)
}

fn template_hash(n: usize) -> String {
    format!("7d9f8{:05}", n % SERVICES)
}

fn pod_name(n: usize) -> String {
    format!("{}-{}-{n:05}", app(n), template_hash(n))
}

fn node_name(n: usize) -> String {
    format!("worker-{}.zone-a.example.test", n % NODES)
}

fn address(network: u8, n: usize) -> String {
    format!("10.{network}.{}.{}", n / 250, n % 250 + 1)
}

fn node(n: usize) -> Value {
    let labels = json!({"kubernetes.io/hostname": node_name(n), "kubernetes.io/os": "linux"});
    json!({
        "metadata": {"name": node_name(n), "labels": labels},
        "status": {"addresses": [{"type": "InternalIP", "address": address(1, n)}]},
    })
}

fn service(n: usize) -> Value {
    let ports = json!([{"name": "http", "port": 80, "targetPort": "http"}, {"name": "metrics", "port": 9090}]);
    json!({"metadata": {"name": app(n)}, "spec": {"selector": {"app": app(n)}, "ports": ports}})
}

fn slice(n: usize) -> Value {
    let endpoint = |pod| json!({"addresses": [address(2, pod)], "nodeName": node_name(pod)});
    json!({
        "metadata": {"name": format!("{}-x7k2p", app(n)), "labels": {"kubernetes.io/service-name": app(n)}},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 8080}, {"name": "metrics", "port": 9090}],
        "endpoints": (n..PODS).step_by(SERVICES).map(endpoint).collect::<Vec<_>>(),
    })
}

fn pod(n: usize) -> Value {
    let setting = |k| json!({"name": format!("SETTING_{k}"), "value": format!("{n:040}")});
    let owner = format!("{}-{}", app(n), template_hash(n));
    json!({
        "metadata": {
            "name": pod_name(n),
            "labels": {
                "app": app(n),
                "pod-template-hash": template_hash(n),
                "app.kubernetes.io/name": app(n),
                "app.kubernetes.io/instance": format!("{}-production", app(n)),
                "app.kubernetes.io/version": format!("1.{}.0", n % 50),
                "app.kubernetes.io/component": "backend",
                "app.kubernetes.io/managed-by": "Helm",
                "helm.sh/chart": format!("{}-2.3.1", app(n)),
            },
            "annotations": {"checksum/config": format!("{n:064}")},
            "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": owner, "uid": owner, "controller": true}],
        },
        "spec": {"nodeName": node_name(n), "containers": [{
            "name": "main",
            "image": format!("localhost/{}:1", app(n)),
            "env": (0..12).map(setting).collect::<Vec<_>>(),
            "ports": [{"name": "http", "containerPort": 8080}, {"name": "metrics", "containerPort": 9090}],
        }]},
    })
}

fn running(n: usize) -> Value {
    let conditions = ["PodScheduled", "Initialized", "ContainersReady", "Ready"];
    json!({"status": {
        "phase": "Running",
        "podIP": address(2, n),
        "podIPs": [{"ip": address(2, n)}],
        "conditions": conditions.map(|name| json!({"type": name, "status": "True"})),
    }})
}
