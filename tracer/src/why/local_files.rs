//! What a library consults before DNS: `/etc/hosts`, in the order of `nsswitch.conf`.

use std::net::IpAddr;

use crate::node::processes;
use crate::resolver::Library;

#[derive(Debug, PartialEq)]
pub enum Source {
    /// `/etc/hosts` has it: the first such line, and the addresses.
    Hosts(usize, Vec<IpAddr>),
    Dns {
        /// The library hands it to systemd-resolved directly, not by `resolv.conf`.
        by_resolved: bool,
    },
    /// This `hosts:` line never comes to DNS for it.
    Nowhere(String),
}

pub fn source(pid: u32, name: &str, library: Library) -> Source {
    let read = |path, longest| {
        String::from_utf8_lossy(&processes::file(pid, path, longest).unwrap_or_default())
            .into_owned()
    };
    // musl reads no nsswitch.conf.
    let order = if library == Library::Musl {
        String::new()
    } else {
        read("etc/nsswitch.conf", 64 << 10)
    };
    let hosts = read("etc/hosts", 4 << 20);
    // To musl, a name in another letter case is another name.
    let hosts = if library == Library::Musl {
        hosts
    } else {
        hosts.to_ascii_lowercase()
    };
    decide(name, &order, &hosts)
}

fn uncommented(text: &str) -> impl Iterator<Item = &str> {
    text.lines()
        .map(|line| line.split('#').next().unwrap_or_default())
}

fn decide(name: &str, nsswitch: &str, hosts: &str) -> Source {
    let order = uncommented(nsswitch).find_map(|line| line.trim_start().strip_prefix("hosts:"));
    let order = order.unwrap_or("files dns").trim();
    let stem = name.trim_end_matches('.').strip_suffix(".local");
    let is_link_local = stem.is_some_and(|stem| !stem.contains('.'));
    let mut services = order.split_whitespace().peekable();
    while let Some(service) = services.next() {
        let stops = services
            .peek()
            .is_some_and(|action| action.eq_ignore_ascii_case("[NOTFOUND=return]"));
        match service {
            "dns" | "resolve" => {
                return Source::Dns {
                    by_resolved: service == "resolve",
                };
            }
            "files" => match in_hosts(name, hosts) {
                Some(found) => return found,
                None if stops => break,
                None => {}
            },
            // It takes names of two labels that end in .local, and denies those that it cannot find.
            _ if service.starts_with("mdns") && stops && is_link_local => break,
            _ => {}
        }
    }
    Source::Nowhere(order.split_whitespace().collect::<Vec<_>>().join(" "))
}

fn in_hosts(name: &str, hosts: &str) -> Option<Source> {
    let found = uncommented(hosts).zip(1..).filter_map(|(text, line)| {
        let mut words = text.split_whitespace();
        let address: IpAddr = words.next()?.parse().ok()?;
        words.any(|word| word == name).then_some((line, address))
    });
    let (lines, addresses): (Vec<_>, _) = found.unzip();
    Some(Source::Hosts(*lines.first()?, addresses))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_line_decides_what_comes_before_dns() {
        let hosts = "# old\r\n10.0.0.9 db # moved\r\n10.0.0.7\tcache db\r\n";
        let found = Source::Hosts(2, vec![[10, 0, 0, 9].into(), [10, 0, 0, 7].into()]);
        let (dns, desktop) = (
            Source::Dns { by_resolved: false },
            "hosts: files mdns4_minimal [NOTFOUND=return] dns",
        );
        assert_eq!(decide("db", "", hosts), found);
        assert_eq!(decide("db", "hosts: dns files", hosts), dns);
        assert_eq!(decide("moved", desktop, hosts), dns);
        assert!(matches!(
            decide("nas.local", desktop, hosts),
            Source::Nowhere(_)
        ));
        assert_eq!(
            decide("web", "hosts:   files # dns", hosts),
            Source::Nowhere("files".into())
        );
    }
}
