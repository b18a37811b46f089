//! A real OpenVPN tunnel.

use crate::{Daemon, Host, Lab, wait_until};

pub const VPN_SERVER: &str = "10.240.0.1";
pub const VPN_CLIENT: &str = "10.240.0.6";

/// Joins `client` to `server`, which it can already reach at `address`, over `tun0` on both, and
/// routes `networks` (separated by spaces) through it. The IPv6 ends are fd00:240::1 and ::6.
pub fn openvpn(
    lab: &Lab,
    server: &Host,
    address: &str,
    client: &Host,
    networks: &str,
) -> [Daemon; 2] {
    if crate::in_guest() {
        server.sh("modprobe tun");
    }
    let key = lab.path("openvpn.key").display().to_string();
    server.sh(&format!("openvpn --genkey secret {key}"));
    let common = format!("openvpn --dev tun0 --secret {key} --cipher AES-256-CBC --verb 0");
    let listening = server.spawn(&format!(
        "{common} --ifconfig {VPN_SERVER} {VPN_CLIENT} --ifconfig-ipv6 fd00:240::1/64 fd00:240::6"
    ));
    server.await_udp(1194);
    let calling = client.spawn(&format!("{common} --remote {address} --ifconfig {VPN_CLIENT} {VPN_SERVER} --ifconfig-ipv6 fd00:240::6/64 fd00:240::1"));
    wait_until("the tunnel is up", || {
        client
            .try_sh(&format!("ping -c1 -W0.3 -I tun0 {VPN_SERVER}"))
            .status
            .success()
    });
    client.sh(&format!(
        "for network in {networks}; do ip route add $network dev tun0; done"
    ));
    [listening, calling]
}
