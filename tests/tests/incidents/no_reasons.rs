//! Before Linux 5.17, `kfree_skb` gives no reason, and the function's name must stand in.

mod guest {
    use dnsdrop_tests::{Lab, Node, RESOLVER, SERVICE};
    use serde_json::json;

    #[test]
    #[ignore = "needs a guest"]
    fn causes_are_found_by_function_name_and_healthy_lookups_stay_quiet() {
        let lab = Lab::new();
        let node = Node::new(&lab);
        let (resolver, dnsmasq) = node.resolver();
        let web = node.pod("shop", "web", 10);
        let _outside = node.uplink();
        node.service(2, 53);
        web.await_dns(SERVICE, "");
        let mut trace = lab.trace(&[&node, &resolver, &web], &[]);
        assert!(trace.stderr().contains("gives no drop reasons"));
        web.await_dns(SERVICE, "+time=5");
        web.await_dns(SERVICE, "+time=5 +tcp");

        let mut expect = |server: &str, name: &str, wanted| {
            web.dig(server, name);
            let record = trace.wait_for(json!({"dns": {"name": name}}));
            assert!(record["location"].is_string(), "{record:?}");
            record
                .assert(json!({"type": "drop", "reason": null, "pod": {"name": "web"}}))
                .assert(wanted);
        };
        web.sh("iptables -A OUTPUT -p udp --dport 53 -m comment --comment wall -j DROP");
        let rule = json!({"hook": "output", "comment": "wall"});
        let wanted = json!({"cause": "firewall-rule", "errno": "EPERM", "netfilter": rule});
        expect(SERVICE, "rule.test", wanted);
        web.sh("iptables -F OUTPUT");

        node.sh("sysctl -qw net.ipv4.ip_forward=0");
        let wanted = json!({"cause": "forwarding-disabled", "location": "ip_error"});
        expect("198.51.100.254", "forward.test", wanted);

        drop(dnsmasq);
        expect(RESOLVER, "dead.test", json!({"cause": "no-listener"}));
        let capture = trace.stop();
        assert_eq!(capture.count(), 3, "{:?}", capture.failures());
    }
}
