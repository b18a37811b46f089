//! What a diagnosis may ask about one network namespace.

use std::net::{IpAddr, SocketAddr};

use crate::netfilter::{DestinationNat, NewFlow, SourceNat};
use crate::node::cgroups::SocketHook;
use crate::node::links::Link;
use crate::node::procfs::Listener;
use crate::node::routes::Route;
use crate::node::tc::{Queue, Side};
use crate::node::wireguard::Peer;
use crate::record::Proto;
use crate::text::safe;

/// Each fact is read when it is asked for. `None` means that it could not be: the namespace may be gone.
pub trait Facts {
    /// Such as `pod vpn/openvpn-0` or `this node`.
    fn label(&self) -> String {
        "its network namespace".into()
    }
    fn is_pod(&self) -> bool {
        false
    }
    /// What to put before a command, typed on the node, so that it runs in this namespace.
    fn shell_prefix(&self) -> String {
        String::new()
    }
    fn links(&self) -> &[Link] {
        &[]
    }
    fn has_address(&self, _address: IpAddr) -> bool {
        false
    }
    /// `name` is a path under `/proc/sys`.
    fn sysctl(&self, _name: &str) -> Option<i64> {
        None
    }
    fn route(&self, _destination: IpAddr, _mark: u32) -> Option<Route> {
        None
    }
    fn route_from(&self, _source: IpAddr, _destination: IpAddr) -> Option<Route> {
        None
    }
    fn neighbour_is_unanswered(&self, _address: IpAddr, _link: u32) -> Option<bool> {
        None
    }
    fn neighbour_limit(&self, _like: IpAddr) -> Option<u32> {
        None
    }
    fn conntrack_insert_failed(&self) -> Option<u64> {
        None
    }
    fn xfrm_counter(&self, _name: &str) -> Option<u64> {
        None
    }
    /// `None` also if there is no such virtual service.
    fn ipvs_servers(&self, _proto: &Proto, _service: SocketAddr) -> Option<usize> {
        None
    }
    fn listeners(&self, _proto: &Proto, _port: u16) -> Option<Vec<Listener>> {
        None
    }
    fn holds_socket(&self, _pid: u32, _inode: u64) -> bool {
        false
    }
    fn wireguard_peers(&self, _link: &Link) -> Option<Vec<Peer>> {
        None
    }
    fn tc_filters(&self, _link: u32, _side: Side) -> Vec<String> {
        Vec::new()
    }
    fn queue(&self, _link: u32) -> Option<Queue> {
        None
    }
    fn is_running(&self, _link: u32) -> Option<bool> {
        None
    }
    fn peer_mtu(&self, _veth: u32) -> Option<u32> {
        None
    }
    fn cgroup_programs(&self, _cgroup: &str, _hook: SocketHook) -> Option<Vec<String>> {
        None
    }
    fn nameservers(&self, _pid: u32) -> Vec<IpAddr> {
        Vec::new()
    }
    fn source_nat(&self, _flow: NewFlow) -> Option<Vec<SourceNat>> {
        None
    }
    fn destination_nat(&self, _flow: NewFlow) -> Option<DestinationNat> {
        None
    }
}

pub struct NoFacts;

impl Facts for NoFacts {}

impl dyn Facts + '_ {
    /// A command line for this namespace. Quote untrusted words with [`quote`].
    pub fn shell(&self, command: impl AsRef<str>) -> String {
        self.shell_prefix() + command.as_ref()
    }

    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links().iter().find(|link| link.index == index)
    }

    pub fn link_named(&self, name: Option<&str>) -> Option<&Link> {
        self.links()
            .iter()
            .find(|link| Some(link.name.as_str()) == name)
    }

    /// The interface and the next hop by which this namespace would reach an address.
    pub fn way_to(&self, destination: IpAddr, mark: u32) -> Option<(&Link, IpAddr)> {
        let Route::Via { link, gateway, .. } = self.route(destination, mark)? else {
            return None;
        };
        Some((self.link(link)?, gateway.unwrap_or(destination)))
    }
}

/// One shell word, whatever it holds.
pub fn quote(word: &str) -> String {
    shlex::try_quote(&safe(word))
        .unwrap_or_default()
        .into_owned()
}

/// A setting's path as `sysctl` takes it: with dots, unless an interface's name has one.
pub fn sysctl_name(path: &str) -> String {
    if path.contains('.') {
        quote(path)
    } else {
        quote(&path.replace('/', "."))
    }
}
