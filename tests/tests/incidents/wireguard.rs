//! WireGuard, which needs its module.

pub mod guest {
    use dnsdrop_tests::*;
    use serde_json::json;

    /// A laptop (10.8.0.2) and a gateway (10.8.0.1) that also has 10.9.0.53 and a resolver.
    struct Tunnel {
        laptop: Host,
        gateway: Host,
        gateway_key: String,
        private_keys: Vec<String>,
        _dnsmasq: Daemon,
    }

    fn tunnel(lab: &Lab) -> Tunnel {
        let (laptop, gateway) = (lab.host("laptop"), lab.host("gateway"));
        lab.link(
            (&laptop, "eth0", "192.0.2.2/24"),
            (&gateway, "eth0", "192.0.2.1/24"),
        );
        let (mut private_keys, mut public) = (Vec::new(), Vec::new());
        for (host, n) in [(&laptop, 2), (&gateway, 1)] {
            let file = lab.path(&format!("key{n}")).display().to_string();
            let keys = host.sh(&format!(
                "umask 077; wg genkey | tee {file}; wg pubkey <{file}; ip link add wg0 up type wireguard
                 wg set wg0 private-key {file} listen-port 51820; ip addr add 10.8.0.{n}/24 dev wg0; ip route add 10.9.0.0/24 dev wg0"
            ));
            let (private, key) = keys.trim().split_once('\n').unwrap();
            private_keys.push(private.to_owned());
            public.push(key.to_owned());
        }
        laptop.sh(&format!("wg set wg0 peer {} endpoint 192.0.2.1:51820 allowed-ips 10.8.0.1/32; ip addr add 10.9.0.7/32 dev lo", public[1]));
        gateway.sh(&format!(
            "wg set wg0 peer {} allowed-ips 10.8.0.2/32; ip addr add 10.9.0.53/32 dev lo",
            public[0]
        ));
        Tunnel {
            _dnsmasq: gateway.dnsmasq(53, ""),
            laptop,
            gateway,
            gateway_key: public.remove(1),
            private_keys,
        }
    }

    #[test]
    #[ignore = "needs a guest"]
    fn allowed_ips_refuses_a_destination_and_a_source() {
        let lab = Lab::new();
        let Tunnel {
            laptop,
            gateway,
            gateway_key,
            private_keys,
            _dnsmasq,
        } = tunnel(&lab);
        laptop.await_dns("10.8.0.1", "");
        let mut trace = lab.trace(&[&laptop, &gateway], &["--dns-timeout", "20s"]);
        laptop.await_dns("10.8.0.1", "+tcp");

        laptop.dig("10.9.0.53", "api.example.test");
        let outbound = trace.wait_for(json!({"dst": "10.9.0.53"}));
        outbound.assert(json!({"type": "drop", "cause": "wireguard-allowed-ips", "location": "wg_xmit", "vpn": {"kind": "wireguard", "peer": {"key": gateway_key}}}));
        outbound.apply_fix(&laptop);
        laptop.await_dns("10.9.0.53", "");

        laptop.dig("10.8.0.1", "-b 10.9.0.7 api.example.test");
        let inbound = trace.wait_for(json!({"src": "10.9.0.7"}));
        inbound.assert(json!({
            "type": "drop", "cause": "wireguard-allowed-ips", "interface": "wg0", "netns": {"name": gateway.netns}, "dns": {"name": "api.example.test"},
            "vpn": {"peer": {"endpoint": "192.0.2.2:51820"}},
        }));
        inbound.apply_fix(&gateway);
        laptop.await_dns("10.8.0.1", "-b 10.9.0.7");
        let capture = trace.stop();
        assert_eq!(capture.count(), 2, "{capture:?}");
        assert!(
            !private_keys
                .iter()
                .any(|key| format!("{:?}{}", capture.records, capture.stderr).contains(key))
        );
    }

    #[test]
    #[ignore = "needs a guest"]
    fn the_peer_never_answers() {
        let lab = Lab::new();
        let Tunnel {
            laptop,
            gateway,
            gateway_key,
            _dnsmasq,
            ..
        } = tunnel(&lab);
        gateway.sh("iptables -A INPUT -p udp --dport 51820 -j DROP");
        let (mut near, mut far) = (
            lab.trace(&[&laptop], &["--dns-timeout", "1s"]),
            lab.trace(&[&gateway], &[]),
        );
        laptop.dig("10.8.0.1", "api.example.test");
        let record = near.first_failure();
        record.assert(json!({"type": "timeout", "cause": "wireguard-no-handshake", "vpn": {"peer": {"key": gateway_key, "endpoint": "192.0.2.1:51820"}}}));
        record.assert_says("explanation", &["192.0.2.1:51820", "never"]);
        // WireGuard's own packets are in scope on any port.
        far.first_failure().assert(
            json!({"cause": "firewall-rule", "dport": 51820, "vpn": {"kind": "wireguard"}}),
        );
        gateway.sh("iptables -F INPUT");
        laptop.await_dns("10.8.0.1", "");
        near.stop();
    }
}
