//! IPVS virtual services.

use std::net::{Ipv4Addr, SocketAddr};

use crate::record::Proto;

/// How many servers of the service at this address can take new clients. `None` if there is no
/// such service.
pub fn usable_servers(proto: &Proto, address: SocketAddr) -> Option<usize> {
    // The file exists only while the module is loaded.
    count_servers(&super::procfs::table("ip_vs")?, proto, address)
}

fn count_servers(table: &str, proto: &Proto, address: SocketAddr) -> Option<usize> {
    let mut rows = table
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.find(|row| matches!(row[..], [name, at, ..] if name.eq_ignore_ascii_case(proto.as_str()) && parse_address(at) == Some(address)))?;
    let servers = rows.take_while(|row| row.first() == Some(&"->"));
    Some(
        servers
            .filter(|row| row.get(3).is_some_and(|weight| *weight != "0"))
            .count(),
    )
}

fn parse_address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.rsplit_once(':')?;
    let ip = match ip.strip_prefix('[') {
        Some(v6) => v6.strip_suffix(']')?.parse().ok()?,
        None => Ipv4Addr::from(u32::from_str_radix(ip, 16).ok()?).into(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_are_counted_per_service_and_protocol() {
        let table = "Prot LocalAddress:Port Scheduler Flags\n  -> RemoteAddress:Port Forward Weight ActiveConn InActConn\n\
            TCP  0AE90003:0035 rr\n  -> 0AE94002:0035      Masq    1      0          0\n\
            UDP  0AE90003:0035 rr\n  -> 0AE94002:0035      Masq    0      0          0\n\
            UDP  [fd00:0096:0000:0000:0000:0000:0000:0003]:0035 rr\n";
        let count = |proto, address: &str| count_servers(table, &proto, address.parse().unwrap());
        assert_eq!(count(Proto::Tcp, "10.233.0.3:53"), Some(1));
        assert_eq!(count(Proto::Udp, "10.233.0.3:53"), Some(0));
        assert_eq!(count(Proto::Udp, "[fd00:96::3]:53"), Some(0));
        assert_eq!(count(Proto::Udp, "10.233.0.4:53"), None);
    }
}
