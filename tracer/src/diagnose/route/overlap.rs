//! Two networks share addresses, so a route takes a server's address where the server is not.

use crate::diagnose::{Command, Diagnosis, client, command, network};
use crate::journey::{Journey, SiteKind};
use crate::node::routes::Target;

/// The bridges that a manager numbers by itself, and where to renumber them.
const BRIDGES: [(&str, &str); 6] = [
    ("docker0", "\"bip\" in /etc/docker/daemon.json"),
    (
        "br-",
        "the network's --subnet, and \"default-address-pools\" in /etc/docker/daemon.json",
    ),
    (
        "podman",
        "the network's --subnet, or default_subnet in containers.conf",
    ),
    ("virbr", "`virsh net-edit`"),
    ("lxcbr", "/etc/default/lxc-net"),
    ("lxdbr", "`lxc network set`"),
];

/// A route for the server alone, the way that it would go without the overlap.
fn bypass(journey: &Journey) -> Option<Command> {
    let (site, dst) = (journey.here(), journey.last.destination?);
    let Target::Via { link, gateway, .. } = journey.routing.otherwise.as_ref()?.target else {
        return None;
    };
    let via = gateway.map(|gateway| command!("via {}", gateway));
    let add = command!("ip route add {}", dst).with(via);
    Some(
        add.with([command!("dev {}", site.link(link)?.name)])
            .inside(site),
    )
}

pub fn into_bridge(journey: &Journey) -> Option<Diagnosis> {
    let (dst, site) = (journey.last.destination?, journey.here());
    let (link, _) = journey.last.way().filter(|(_, next)| *next == dst)?;
    let prefix = journey.last.route.as_ref()?.prefix?;
    let is_unreached =
        network::found_no_neighbour(journey) || journey.exit.has_carrier == Some(false);
    // What NAT sends to a bridge is meant for a container.
    if !is_unreached || journey.nat.to.is_some() || journey.routing.destination_is_local {
        return None;
    }
    journey.routing.otherwise.as_ref()?;
    let managed = BRIDGES
        .iter()
        .find(|(name, _)| link.kind == "bridge" && link.name.starts_with(name));
    let setting = match managed {
        Some((_, setting)) => setting,
        None if site.kind == SiteKind::Container && journey.event.dport == Some(53) => {
            "the network's --subnet, or \"bip\" in /etc/docker/daemon.json"
        }
        None => return None,
    };
    let explanation = format!(
        "{dst} lies in {prefix}, the network of {} {}, so the {} was routed there instead of out to the server. No container or guest there has that address: the two networks probably overlap.",
        link.name,
        site.at(),
        journey.thing()
    );
    let diagnosis = Diagnosis::likely(explanation)
        .and(client::who_chose_the_server(journey))
        .now(managed.and_then(|_| bypass(journey)))
        .lasting(format!(
            "move {} to a range that the site does not use, with {setting}.",
            link.name
        ));
    Some(diagnosis.evidence("route", prefix))
}

/// A VPN's route, or its rule, takes an address that is on one of the machine's own subnets.
pub fn into_tunnel(journey: &Journey) -> Option<Diagnosis> {
    let (dst, site) = (journey.last.destination?, journey.here());
    let (tunnel, _) = journey
        .last
        .way()
        .filter(|(link, _)| link.vpn().is_some())?;
    let (lan, own) = site
        .subnets_of(dst)
        .find(|(link, _)| link.vpn().is_none())?;
    if !journey.vanished() || journey.context.reach.answered_before > 0 {
        return None;
    }
    let explanation = format!(
        "{dst} is on {}, the network of {} {}, but the route `{}` took the {} into the tunnel, and nothing came back. The two networks probably overlap.",
        own.network(),
        lan.name,
        site.at(),
        super::describe(&journey.last)?,
        journey.thing()
    );
    let table = journey.last.route.as_ref()?.table?;
    let diagnosis = Diagnosis::likely(explanation)
        .and(super::chosen_by(&journey.last))
        .now(command!("ip route replace {} dev {} table {}", dst, lan.name, table).inside(site))
        .lasting(format!(
            "leave {} out of what is routed to {}, or renumber one of the two.",
            own.network(),
            tunnel.name
        ));
    Some(diagnosis)
}
