//! systemd-resolved's servers and domains for each link, from the state that it keeps in `/run`.

use std::net::IpAddr;

use crate::node::processes;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LinkDns {
    pub link: u32,
    pub servers: Vec<IpAddr>,
    /// Search and routing domains alike, without the `~`; the root is empty.
    pub domains: Vec<String>,
}

/// What the resolved with this pid was told about a link, by `resolvectl` or by networkd.
pub fn link(pid: u32, link: u32) -> Option<LinkDns> {
    ["resolve/netif", "netif/links"].iter().find_map(|folder| {
        let state = processes::file(pid, &format!("run/systemd/{folder}/{link}"), 16 << 10);
        parse(link, &String::from_utf8_lossy(&state.ok()?))
    })
}

fn parse(link: u32, state: &str) -> Option<LinkDns> {
    let values = |keys: [&'static str; 2]| {
        let settings = state.lines().filter_map(|line| line.split_once('='));
        let wanted = settings.filter(move |(key, _)| keys.contains(key));
        wanted.flat_map(|(_, values)| values.split_whitespace())
    };
    let servers: Vec<_> = values(["SERVERS", "DNS"])
        .filter_map(|server| server.split(['%', '#']).next()?.parse().ok())
        .collect();
    let domains = values(["DOMAINS", "ROUTE_DOMAINS"])
        .map(|domain| domain.trim_matches(['~', '.']).to_ascii_lowercase());
    (!servers.is_empty()).then(|| LinkDns {
        link,
        servers,
        domains: domains.collect(),
    })
}
