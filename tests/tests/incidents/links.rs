//! Interfaces that cannot take a packet.

use dnsdrop_tests::*;
use serde_json::json;

#[test]
fn the_vpn_program_has_ended_and_left_its_tun_device() {
    let lab = Lab::new();
    let scene = Scene::new(&lab);
    let office = scene.node.uplink();
    scene.node.sh(&format!(
        "ip tuntap add tun0 mode tun; ip link set tun0 up; ip route add {VPN_SERVER} dev tun0"
    ));
    let mut trace = scene.trace(&[]);
    let ping = || scene.client.try_sh(&format!("ping -c1 -W1 {VPN_SERVER}"));
    assert!(!ping().status.success());
    trace
        .first_failure()
        .assert(json!({"cause": "link-down", "confidence": "confirmed", "out_interface": "tun0", "pod": {"name": "web-0"}}))
        .assert_says("explanation", &["tun0", "no program has it open"]);
    trace.stop().only_failure();
    let _tunnel = openvpn(&lab, &office, "198.51.100.254", &scene.node, "");
    wait_until("the tunnel passes a ping", || ping().status.success());
}

/// A client, and a resolver at 10.1.0.1 whose link address it knows.
fn pair(lab: &Lab) -> (Host, Host) {
    let (server, client) = (lab.host("server"), lab.host("client"));
    lab.link(
        (&server, "eth0", "10.1.0.1/24"),
        (&client, "eth0", "10.1.0.2/24"),
    );
    server.sh("ip link set eth0 address 02:00:00:00:00:01");
    client.sh("ip neigh replace 10.1.0.1 lladdr 02:00:00:00:00:01 dev eth0");
    (server, client)
}

#[test]
fn the_other_end_of_a_veth_is_down() {
    let lab = Lab::new();
    let (server, client) = pair(&lab);
    let _dnsmasq = server.dnsmasq(53, "");
    client.await_dns("10.1.0.1", "");
    let mut trace = lab.trace(&[&client], &[]);
    server.sh("ip link set eth0 down");
    client.dig("10.1.0.1", "api.example.test");
    trace
        .first_failure()
        .assert(json!({"cause": "link-down", "confidence": "confirmed"}))
        .assert_says("explanation", &["eth0", "its other end is down"]);
    server.sh("ip link set eth0 up");
    client.await_dns("10.1.0.1", "");
}

#[test]
fn the_ends_of_a_veth_differ_in_mtu() {
    let lab = Lab::new();
    let (server, client) = pair(&lab);
    server.sh("ip link set eth0 mtu 1280");
    let resolver = server.udp("0.0.0.0:53");
    let mut trace = lab.trace(&[&client], &[]);
    let mut query = dns::query(1, "api.example.test");
    query.resize(1372, 0);
    let send = || client.udp("0.0.0.0:0").send_to(&query, "10.1.0.1:53");
    // The sender hears of it or not, by the kernel's version.
    let _ = send();
    trace
        .first_failure()
        .assert(json!({"cause": "mtu-exceeded", "confidence": "confirmed", "length": 1400}))
        .assert_says("explanation", &["1400", "the other end of eth0", "1280"]);
    server.sh("ip link set eth0 mtu 1500");
    send().unwrap();
    wait_until("it arrives", || resolver.recv(&mut [0; 1500]).is_ok());
}

#[test]
fn a_bridge_port_has_a_smaller_mtu() {
    let lab = Lab::new();
    let [bridge, client, server] = ["bridge", "client", "server"].map(|name| lab.host(name));
    lab.link(
        (&bridge, "in", "10.8.0.1/32"),
        (&client, "eth0", "10.1.0.2/24"),
    );
    lab.link(
        (&bridge, "out", "10.8.0.2/32"),
        (&server, "eth0", "10.1.0.1/24"),
    );
    bridge.sh("ip link add br0 up type bridge; ip link set in master br0; ip link set out master br0 mtu 1280");
    let ping = |size| {
        client
            .try_sh(&format!("ping -c1 -W1 -s {size} 10.1.0.1"))
            .status
            .success()
    };
    wait_until("the bridge forwards", || ping(56));
    let mut trace = lab.trace(&[&bridge], &["--all", "--ip", "10.1.0.1"]);
    assert!(!ping(1372));
    trace
        .first_failure()
        .assert(json!({"cause": "mtu-exceeded", "length": 1400}))
        .assert_says("explanation", &["the bridge port out", "1280"]);
    bridge.sh("ip link set out mtu 1500");
    assert!(ping(1372));
}
