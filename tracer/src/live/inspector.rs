//! Answers a diagnosis's questions by entering the namespace.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use crate::diagnose::{Facts, quote};
use crate::netfilter::{DestinationNat, NamespaceKey, NewFlow, Rulesets, SourceNat};
use crate::node::cgroups::{self, SocketHook};
use crate::node::links::{self, Link};
use crate::node::processes::{self, ResolvConf};
use crate::node::procfs::{self, Listener};
use crate::node::routes::{self, Route};
use crate::node::tc::{self, Queue, Side};
use crate::node::wireguard::{self, Peer};
use crate::node::{Namespace, NetnsId, ipvs, neighbours};
use crate::pods::LocalPods;
use crate::record::{Pod, Proto};

pub fn ruleset_key(id: NetnsId) -> NamespaceKey {
    NamespaceKey(if id.cookie == 0 {
        id.inode.0.into()
    } else {
        id.cookie
    })
}

pub struct Inspector<'a> {
    /// `None` for one that was never found.
    pub namespace: Option<&'a Namespace>,
    pub pod: Option<Pod>,
    pub root: &'a Path,
    pub rulesets: &'a RefCell<Rulesets>,
}

impl Inspector<'_> {
    fn inside<T>(&self, read: impl FnOnce() -> Option<T>) -> Option<T> {
        self.namespace?.enter(read)?
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        self.namespace
            .iter()
            .flat_map(|namespace| &namespace.addresses)
            .map(|address| address.ip)
            .collect()
    }

    pub fn ask_rules<T>(&self, ask: impl FnOnce(&mut Rulesets, NamespaceKey) -> T) -> Option<T> {
        let namespace = self.namespace?;
        namespace.enter(|| ask(&mut self.rulesets.borrow_mut(), ruleset_key(namespace.id)))
    }

    fn with_addresses(&self, flow: NewFlow) -> NewFlow {
        NewFlow {
            local_addresses: self.addresses(),
            ..flow
        }
    }
}

impl Facts for Inspector<'_> {
    fn label(&self) -> String {
        let container = || LocalPods::occupant(self.namespace?)?.0.container;
        match (&self.pod, self.namespace) {
            (Some(pod), _) if pod.name.is_some() => format!("pod {pod}"),
            (Some(pod), _) => pod.to_string(),
            (None, Some(Namespace { is_host: true, .. })) => "this node".into(),
            (
                None,
                Some(Namespace {
                    name: Some(name), ..
                }),
            ) => format!("namespace {name}"),
            (None, Some(namespace)) => container().map_or_else(
                || format!("namespace {}", namespace.id.inode),
                |id| format!("container {}", &id[..12]),
            ),
            (None, None) => "a namespace that has ended".into(),
        }
    }

    fn is_pod(&self) -> bool {
        self.pod.is_some()
    }

    fn shell_prefix(&self) -> String {
        let Some(namespace) = self.namespace.filter(|namespace| !namespace.is_host) else {
            return if self.namespace.is_some() {
                String::new()
            } else {
                "nsenter -t PID -n ".into()
            };
        };
        match (
            LocalPods::occupant(namespace),
            &namespace.name,
            namespace.residents.first(),
        ) {
            (Some((_, pid)), ..) => format!("nsenter -t {pid} -n "),
            (None, Some(name), _) => format!("ip netns exec {} ", quote(name)),
            (None, None, Some(resident)) => format!("nsenter -t {} -n ", resident.pid),
            (None, None, None) => namespace
                .path()
                .map_or("nsenter -t PID -n ".into(), |path| {
                    format!("nsenter --net={} ", quote(&path.to_string_lossy()))
                }),
        }
    }

    fn links(&self) -> &[Link] {
        self.namespace.map_or(&[], |namespace| &namespace.links)
    }

    fn has_address(&self, address: IpAddr) -> bool {
        address.is_loopback()
            || self
                .namespace
                .is_some_and(|namespace| namespace.addresses.iter().any(|own| own.ip == address))
    }

    fn sysctl(&self, name: &str) -> Option<i64> {
        self.inside(|| procfs::sysctl(name))
    }

    fn route(&self, destination: IpAddr, mark: u32) -> Option<Route> {
        self.inside(|| routes::route(destination, mark))
    }

    fn route_from(&self, source: IpAddr, destination: IpAddr) -> Option<Route> {
        self.inside(|| routes::route_from(source, destination))
    }

    fn neighbour_is_unanswered(&self, address: IpAddr, link: u32) -> Option<bool> {
        self.inside(|| neighbours::is_unanswered(address, link))
    }

    fn neighbour_limit(&self, like: IpAddr) -> Option<u32> {
        self.inside(|| neighbours::limit(like))
    }

    fn conntrack_insert_failed(&self) -> Option<u64> {
        self.inside(procfs::conntrack_insert_failed)
    }

    fn xfrm_counter(&self, name: &str) -> Option<u64> {
        self.inside(|| procfs::xfrm_counter(name))
    }

    fn ipvs_servers(&self, proto: &Proto, service: SocketAddr) -> Option<usize> {
        self.inside(|| ipvs::usable_servers(proto, service))
    }

    fn listeners(&self, proto: &Proto, port: u16) -> Option<Vec<Listener>> {
        self.inside(|| Some(procfs::listeners(proto, port)))
    }

    fn holds_socket(&self, pid: u32, inode: u64) -> bool {
        processes::holds_socket(pid, inode)
    }

    fn wireguard_peers(&self, link: &Link) -> Option<Vec<Peer>> {
        self.inside(|| wireguard::peers(link.index))
    }

    fn tc_filters(&self, link: u32, side: Side) -> Vec<String> {
        self.inside(|| Some(tc::filters(link, side)))
            .unwrap_or_default()
    }

    fn is_running(&self, link: u32) -> Option<bool> {
        self.inside(|| links::is_running(link))
    }

    fn peer_mtu(&self, veth: u32) -> Option<u32> {
        self.inside(|| links::peer_mtu(veth))
    }

    fn queue(&self, link: u32) -> Option<Queue> {
        self.inside(|| tc::queue(link))
    }

    fn cgroup_programs(&self, cgroup: &str, hook: SocketHook) -> Option<Vec<String>> {
        cgroups::programs(self.root, cgroup, hook)
    }

    fn nameservers(&self, pid: u32) -> Vec<IpAddr> {
        ResolvConf::of(pid)
            .map(|conf| conf.nameservers())
            .unwrap_or_default()
    }

    fn source_nat(&self, flow: NewFlow) -> Option<Vec<SourceNat>> {
        self.ask_rules(|rulesets, key| rulesets.source_nat(key, &self.with_addresses(flow)))?
            .ok()
    }

    fn destination_nat(&self, flow: NewFlow) -> Option<DestinationNat> {
        self.ask_rules(|rulesets, key| rulesets.destination_nat(key, &self.with_addresses(flow)))?
            .ok()
    }
}
