//! Why a Service has no endpoints.

use super::{add_evidence, add_sentence, kubectl, some_of};
use crate::pods::cluster::{Client, Hindrance, Shortage, View};
use crate::record::{Cause, Confidence, Event, Pod, Service};
use crate::text::counted;

struct Account {
    /// A clause about the Service.
    why: String,
    now: String,
    lasting: String,
}

pub fn say_why(event: &mut Event, cluster: &View) -> Option<()> {
    let backends = cluster.backends(event)?;
    let service = event.service.clone()?;
    if !backends.endpoints.is_empty() {
        // A view that has stopped may simply have missed their going.
        backends.current.then_some(())?;
        let endpoints = some_of(&backends.endpoints);
        add_sentence(
            event,
            &format!(
                "Yet the API server lists {endpoints} for it, so this node's proxy is behind."
            ),
        );
        add_evidence(event, "endpoints", endpoints);
        event.fix = Some("Lasting: if this goes on, see why this node's kube-proxy does not sync, and restart it.".into());
        return Some(());
    }

    let shortage = backends.shortage?;
    let mut account = account(&shortage, &service);
    let lead = if backends.current {
        "The API server shows"
    } else {
        "When it last answered, the API server showed"
    };
    add_sentence(event, &format!("{lead} why: {}.", account.why));
    add_evidence(event, "endpoints", some_of(&backends.endpoints));

    let is_dns = event.dns.is_some() || event.first_destination()?.port == Some(53);
    let client = cluster.client(event).filter(|_| is_dns);
    // On the host's network, plain ClusterFirst already means the node's resolver.
    if let Some(client) =
        client.filter(|c| c.host_network && c.dns_policy == "ClusterFirstWithHostNet")
    {
        let pod = &client.pod;
        add_sentence(
            event,
            &format!(
                "{pod} is on the host's network, and depends on this Service through its dnsPolicy, {}.",
                client.dns_policy
            ),
        );
        account.now = free_from_cluster_dns(&client).unwrap_or(account.now);
        account.lasting = format!(
            "set `dnsPolicy: Default` on {pod}, so that it asks the node's resolver (it loses cluster names); or {}",
            account.lasting
        );
    }
    event.fix = Some(format!(
        "Now: {}\nLasting: {}.",
        account.now, account.lasting
    ));
    Some(())
}

/// A socket-level load balancer, such as Cilium's, refuses calls to a Service that has no backend.
pub fn suspect_load_balancer(event: &mut Event, cluster: &View) -> Option<()> {
    let backends = cluster
        .backends(event)
        .filter(|backends| backends.current)?;
    backends
        .shortage
        .filter(|shortage| *shortage != Shortage::PortNotListed)?;
    let service = event.service.clone()?;
    event.cause = Some(Cause::new("service-no-endpoints"));
    event.confidence = Some(Confidence::Likely);
    add_sentence(
        event,
        &format!(
            "That is likely a socket load balancer, because Service {service} has no endpoints."
        ),
    );
    say_why(event, cluster)
}

fn free_from_cluster_dns(client: &Client) -> Option<String> {
    let workload = client.pod.workload.as_deref()?.to_lowercase();
    let (kind, _) = workload.split_once('/')?;
    // Other owners' templates cannot change, or do not replace their pods.
    ["deployment", "daemonset", "statefulset"]
        .contains(&kind)
        .then_some(())?;
    let patch = r#"{"spec":{"template":{"spec":{"dnsPolicy":"Default"}}}}"#;
    Some(kubectl(
        client.pod.namespace.as_deref()?,
        &["patch", &workload, "-p", patch],
    ))
}

fn account(shortage: &Shortage, service: &Service) -> Account {
    let describe = kubectl(&service.namespace, &["describe", "service", &service.name]);
    let (why, now, lasting) = match shortage {
        Shortage::Pod {
            pod,
            hindrance,
            matching,
        } => {
            let mut account = pod_account(pod, hindrance, service);
            if *matching > 1 {
                account.why = format!("it selects {matching} pods, and {}", account.why);
            }
            return account;
        }
        Shortage::NoPodMatches { selector } => (
            format!(
                "no pod in {} matches its selector, {selector}",
                service.namespace
            ),
            kubectl(
                &service.namespace,
                &["get", "pods,deployments,daemonsets", "--show-labels"],
            ),
            format!("start or scale up the workload behind {service}, or correct the selector"),
        ),
        Shortage::NoSelector => (
            "it has no selector, and no EndpointSlice gives it a ready address".to_owned(),
            describe,
            format!("give {service} a selector, or repair what writes its EndpointSlices"),
        ),
        Shortage::OnlyElsewhere { policy } => (
            format!("its {policy} is Local, and all its endpoints are on other nodes"),
            describe,
            format!("run one of its pods on this node, or set `{policy}: Cluster` on {service}"),
        ),
        Shortage::PortNotListed => (
            "it does not list this port and protocol".to_owned(),
            describe,
            format!("add the port to {service}, or correct the client"),
        ),
    };
    Account { why, now, lasting }
}

fn pod_account(pod: &Pod, hindrance: &Hindrance, service: &Service) -> Account {
    let name = pod.name.as_deref().unwrap_or_default();
    let owner = pod.workload.as_deref().unwrap_or(name);
    let mut now = kubectl(&service.namespace, &["describe", "pod", name]);
    let (state, lasting) = match hindrance {
        Hindrance::Unscheduled { taints, .. } if !taints.is_empty() => {
            let places = taints.iter().map(|t| format!("{} (on {})", t.taint, counted(t.nodes as u64, "node")));
            let keys: Vec<_> = taints.iter().map(|taint| &taint.key).collect();
            (
                format!("is Pending, kept off every node by a taint that it does not tolerate: {}", some_of(&places.collect::<Vec<_>>())),
                format!("have a node's taint lifted, or let {owner} tolerate {}", some_of(&keys)),
            )
        }
        Hindrance::Unscheduled { scheduler_says: Some(message), .. } => (
            // What follows is about preemption.
            format!("is Pending: {}", message.split(". ").next().unwrap_or_default().trim_end_matches('.')),
            format!("make room for {owner} on a node, or relax what it asks for"),
        ),
        Hindrance::Unscheduled { .. } => (
            "is Pending, and no scheduler has looked at it".to_owned(),
            "check that the scheduler runs, and that the pod has no scheduling gate".to_owned(),
        ),
        Hindrance::Waiting { container, reason, restarts } if *restarts > 0 => {
            now = kubectl(&service.namespace, &["logs", name, "-c", container, "--previous"]);
            let restarts = counted(u64::from(*restarts), "restart");
            (
                format!("is crashing (container {container}: {reason}, {restarts})"),
                format!("fix what makes {container} exit in {owner}"),
            )
        }
        Hindrance::Waiting { container, reason, .. } => (
            format!("has not started (container {container}: {reason})"),
            format!("clear what the pod's events say holds up {container}"),
        ),
        Hindrance::Unready => (
            "is not ready".to_owned(),
            format!("see why the readiness probe of {owner} fails, or its node is down"),
        ),
        Hindrance::LacksPort(port) => (
            format!("has no port named {port}, the Service's targetPort"),
            format!("name that port in {owner}, or correct the targetPort of {service}"),
        ),
        Hindrance::Unlisted => (
            "is ready, but no EndpointSlice lists it".to_owned(),
            "check that kube-controller-manager runs, and that the pod has an address of this family".to_owned(),
        ),
        Hindrance::Terminating => (
            "is terminating, with no replacement".to_owned(),
            format!("keep a replica of {owner} ready through roll-outs and drains"),
        ),
        Hindrance::Ended => (
            "has ended, with no replacement".to_owned(),
            format!("see why {owner} makes no new pod"),
        ),
    };
    Account {
        why: format!("pod {pod} {state}"),
        now,
        lasting,
    }
}
