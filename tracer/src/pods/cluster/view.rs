//! The cluster as last heard of, and how to find things in it.

use std::net::IpAddr;

use super::objects::node::{Namespace, Node};
use super::objects::pod::{Pod, State};
use super::objects::policy::Policy;
use super::objects::service::{Service, ServicePort, Slice};
use super::objects::{Alias, Key};
use super::table::Table;
use crate::record::{self, End, Event, Proto};

/// Plain data in memory: asking it touches nothing else.
#[derive(Default)]
pub struct View {
    pub(super) pods: Table<Pod>,
    pub(super) services: Table<Service>,
    pub(super) slices: Table<Slice>,
    pub(super) nodes: Table<Node>,
    pub(super) namespaces: Table<Namespace>,
    pub(super) policies: Table<Policy>,
}

/// How a pod resolves names.
#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    pub pod: record::Pod,
    pub host_network: bool,
    pub dns_policy: String,
}

/// The Service that a packet was addressed to, or answers for.
pub(super) struct Addressed<'a> {
    pub service: &'a Service,
    /// `None` if the Service does not list the packet's port.
    pub port: Option<&'a ServicePort>,
    pub address: IpAddr,
}

impl View {
    /// The pod that sent `event`.
    pub fn client(&self, event: &Event) -> Option<Client> {
        // With a process, `pod` is that process's, even on the host's network.
        let by_process = event.pod.as_ref().filter(|_| event.process.is_some());
        let pod = self.same_pod(event.src_pod.as_ref().or(by_process)?)?;
        Some(Client {
            pod: pod.to_record(),
            host_network: pod.host_network,
            dns_policy: pod.dns_policy.to_string(),
        })
    }

    /// Never another pod that has since taken its name.
    pub(super) fn same_pod(&self, pod: &record::Pod) -> Option<&Pod> {
        match (&pod.uid, &pod.namespace, &pod.name) {
            (Some(uid), ..) => self.pods.find(&Alias::Uid(uid.as_str().into())).next(),
            (None, Some(namespace), Some(name)) => self.pods.get(&Key::new(namespace, name)),
            _ => None,
        }
    }

    /// Pods' addresses are soon reused, so only a live watch can answer.
    pub(super) fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.pods
            .find(&Alias::Address(address))
            .max_by_key(|pod| (!matches!(pod.state, State::Terminating), pod.created))
            .filter(|_| self.pods.is_current())
    }

    /// Nodes behind one NAT may share an address, which then names none of them.
    pub(super) fn node_at(&self, address: IpAddr) -> Option<&Node> {
        let mut nodes = self.nodes.find(&Alias::Address(address));
        let first = nodes.next()?;
        nodes.all(|other| other.name == first.name).then_some(first)
    }

    pub(super) fn addressed(&self, event: &Event) -> Option<Addressed<'_>> {
        let ends = if event.is_dropped_reply() {
            [event.source(), event.first_source()]
        } else {
            [event.first_destination(), event.destination()]
        };
        let mut ends = ends.into_iter().flatten();
        ends.find_map(|end| self.service_at(end, event.proto.as_ref()))
    }

    fn service_at<'a>(&'a self, end: End, proto: Option<&Proto>) -> Option<Addressed<'a>> {
        let addressed = |service: &'a Service, number: fn(&ServicePort) -> Option<u16>| {
            let is_it = |port: &&ServicePort| port.protocol.is(proto) && number(port) == end.port;
            Addressed {
                service,
                port: service.ports.iter().find(is_it),
                address: end.ip,
            }
        };
        let by_address = self.services.find(&Alias::Address(end.ip));
        let by_address = by_address.map(|service| addressed(service, |port| Some(port.port)));
        let node_port = end.port.filter(|_| self.node_at(end.ip).is_some());
        let by_node_port = node_port
            .into_iter()
            .flat_map(|port| self.services.find(&Alias::NodePort(port)))
            .map(|service| addressed(service, |port| port.node_port));
        by_address
            .chain(by_node_port)
            .find(|found| found.port.is_some() || found.service.cluster_ips.contains(&end.ip))
    }
}

#[cfg(test)]
impl View {
    /// A current view of these API objects.
    pub(crate) fn of(objects: &[serde_json::Value]) -> Self {
        fn list<T: super::objects::Kept>(objects: &[serde_json::Value]) -> Table<T> {
            let kind = <T::Api as kube::Resource>::kind(&());
            let mut table = Table::default();
            for object in objects.iter().filter(|object| object["kind"] == *kind) {
                let (identity, kept) =
                    T::from_wire(serde_json::from_value(object.clone()).unwrap());
                table.insert(identity.key, kept);
            }
            table.finish_listing();
            table
        }
        Self {
            pods: list(objects),
            services: list(objects),
            slices: list(objects),
            nodes: list(objects),
            namespaces: list(objects),
            policies: list(objects),
        }
    }

    /// The same, once the API server has gone.
    pub(crate) fn gone_stale(mut self) -> Self {
        self.pods.lose_watch();
        self.services.lose_watch();
        self.slices.lose_watch();
        self.policies.lose_watch();
        self
    }
}
