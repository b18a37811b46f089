//! Pings and TCP handshakes through a VPN are followed like lookups.

use dnsdrop_tests::*;
use serde_json::json;

use super::*;

#[test]
fn a_missing_route_back_is_found_without_dns() {
    let lab = Lab::new();
    let site = Site::new(&lab);
    let _tunnel = site.connect(&lab);
    let _web = site
        .office
        .enter(|| std::net::TcpListener::bind("0.0.0.0:8080").unwrap());
    let connects = || {
        let address = format!("{OFFICE}:8080").parse().unwrap();
        let second = std::time::Duration::from_secs(1);
        site.laptop
            .enter(|| std::net::TcpStream::connect_timeout(&address, second).is_ok())
    };
    let mut trace = lab.trace(&[&site.gateway], BRIEFLY);
    site.laptop.try_sh(&format!("ping -c3 -i0.2 -W1 {OFFICE}"));
    assert!(!connects());
    let records = ["icmp", "tcp"].map(|proto| trace.wait_for(json!({"proto": proto})));
    for record in &records {
        record.assert(json!({"type": "timeout", "cause": "missing-masquerade", "src": VPN_CLIENT, "dst": OFFICE, "vpn": {"kind": "tun"}}));
        record.assert_says("explanation", &[VPN_CLIENT, "tun0", "route"]);
    }
    records[0].apply_fix(&site.gateway);
    await_ping(&site.laptop, OFFICE);
    wait_until("the laptop connects", connects);
}

#[test]
fn loss_chatter_and_traceroutes_are_quiet() {
    let lab = Lab::new();
    let site = Site::new(&lab);
    let _tunnel = site.connect(&lab);
    site.masquerade();
    site.laptop
        .sh("ip route add 224.0.0.0/4 dev tun0; ip route add 10.240.0.255 dev tun0");
    site.gateway.sh("ip addr add 10.240.0.2/24 dev tun0");
    await_ping(&site.laptop, OFFICE);
    let trace = lab.trace(&[&site.gateway], &[]);

    site.office.nft("table ip lossy { chain in { type filter hook input priority 0; icmp type echo-request numgen inc mod 4 == 3 drop; }; }");
    site.laptop.sh(&format!("ping -c8 -i0.05 -W0.5 {OFFICE}"));
    site.office.sh("nft delete table ip lossy");

    let socket = site.laptop.udp("0.0.0.0:0");
    socket.set_broadcast(true).unwrap();
    for to in [
        "224.0.0.251:5353",
        "239.255.255.250:1900",
        "10.240.0.255:137",
    ] {
        socket.send_to(&[0; 12], to).unwrap();
    }
    assert!(!pings(&site.laptop, &format!("-t1 {OFFICE}")));
    site.laptop.sh(&format!(
        "busybox traceroute -n -q1 -w1 {OFFICE}; busybox traceroute -n -q1 -w1 {VPN_SERVER}"
    ));
    // A closed port is an answer too.
    let refused = site
        .laptop
        .enter(|| std::net::TcpStream::connect((OFFICE, 81)));
    assert!(refused.is_err());
    site.laptop.await_dns(OFFICE, "");
    std::thread::sleep(std::time::Duration::from_secs(4));
    let capture = trace.stop();
    assert!(capture.failures().is_empty(), "{capture:?}");
}
