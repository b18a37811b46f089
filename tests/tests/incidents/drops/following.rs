//! Lookups that do not come as one whole packet each, and what is followed through a VPN.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use dnsdrop_tests::*;
use serde_json::json;

const SERVFAIL: u16 = 2;

fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes()[..], message].concat()
}

/// Both ends of a connection to the Service, whose backend has another port.
fn connection(scene: &Scene) -> (TcpStream, TcpStream) {
    scene.node.service(2, 5300);
    let listener = scene
        .resolver
        .enter(|| TcpListener::bind("0.0.0.0:5300").unwrap());
    let client = scene
        .client
        .enter(|| TcpStream::connect((SERVICE, 53)).unwrap());
    let server = listener.accept().unwrap().0;
    for end in [&client, &server] {
        end.set_nodelay(true).unwrap();
    }
    (client, server)
}

/// Sends one segment, and waits until it has arrived.
fn pass(mut from: &TcpStream, mut to: &TcpStream, bytes: &[u8]) {
    from.write_all(bytes).unwrap();
    to.read_exact(&mut vec![0; bytes.len()]).unwrap();
}

#[test]
fn a_length_prefix_in_a_segment_of_its_own_hides_nothing() {
    let lab = Lab::new();
    let scene = Scene::new(&lab);
    let mut trace = scene.trace(&[]);
    let (client, server) = connection(&scene);
    let query = dns::query(7, "split.test");
    let reply = dns::reply(&query, SERVFAIL);
    for (from, to, message) in [(&client, &server, query), (&server, &client, reply)] {
        pass(from, to, &framed(&message)[..2]);
        pass(from, to, &message);
    }
    trace.first_failure().assert(json!({
        "type": "dns_error", "proto": "tcp", "dns": {"id": 7, "name": "split.test", "qtype": "A", "rcode": "SERVFAIL"}, "malformed": null,
    }));
    trace.stop().only_failure();
}

#[test]
fn each_pipelined_query_has_its_own_fate() {
    let lab = Lab::new();
    let scene = Scene::new(&lab);
    let mut trace = scene.trace(&["--dns-timeout", "3s"]);
    let (client, server) = connection(&scene);
    let names = ["one.test", "two.example", "three.invalid", "four.corp"];
    let queries: Vec<_> = (1..).zip(names).map(|(id, n)| dns::query(id, n)).collect();
    let together: Vec<_> = queries[..3].iter().flat_map(|q| framed(q)).collect();
    pass(&client, &server, &together);
    pass(&client, &server, &framed(&queries[3]));
    // Out of order and in one segment. The third gets none.
    let replies = [(3, SERVFAIL), (0, SERVFAIL), (1, 5)];
    let replies = replies.map(|(index, code)| framed(&dns::reply(&queries[index], code)));
    pass(&server, &client, &replies.concat());

    let rcodes = [Some("SERVFAIL"), Some("REFUSED"), None, Some("SERVFAIL")];
    for (name, rcode) in names.into_iter().zip(rcodes) {
        let kind = rcode.map_or("timeout", |_| "dns_error");
        trace
            .wait_for(json!({"dns": {"name": name}}))
            .assert(json!({"type": kind, "dns": {"rcode": rcode}}));
    }
    trace
        .wait_for(json!({"type": "timeout"}))
        .assert(json!({"dst": RESOLVER, "dport": 5300, "lookup": {"fate": "delivered"}}));
    assert_eq!(trace.stop().count(), 4);
}

#[test]
fn a_reply_that_starts_inside_a_segment_is_no_timeout() {
    let lab = Lab::new();
    let scene = Scene::new(&lab);
    let mut trace = scene.trace(&["--dns-timeout", "2s"]);
    let (client, server) = connection(&scene);
    let queries = [dns::query(1, "one.test"), dns::query(2, "two.example")];
    pass(
        &client,
        &server,
        &queries.each_ref().map(|q| framed(q)).concat(),
    );
    let replies = queries
        .map(|query| framed(&dns::reply(&query, SERVFAIL)))
        .concat();
    pass(&server, &client, &replies[..20]);
    pass(&server, &client, &replies[20..]);
    trace.wait_for(json!({"type": "stats", "not_followed": 1, "pending": 0}));
    let capture = trace.stop();
    let is_timeout = |record: &&Record| record["type"] == "timeout";
    assert!(!capture.failures().iter().any(is_timeout), "{capture:?}");
}

/// A resolver whose every reply is a SERVFAIL of 4,000 bytes, in three fragments.
fn fragmenting(lab: &Lab) -> (Host, Host, dns::Stub) {
    let (client, resolver) = (lab.host("client"), lab.host("resolver"));
    lab.link(
        (&client, "eth0", "192.0.2.1/24 2001:db8::1/64"),
        (&resolver, "eth0", "192.0.2.2/24 2001:db8::2/64"),
    );
    let stub = resolver.stub("[::]:53", |socket, query, client| {
        let mut reply = dns::reply(query, SERVFAIL);
        reply.resize(4000, 0);
        let _ = socket.send_to(&reply, client);
    });
    (client, resolver, stub)
}

#[test]
fn a_reply_in_fragments_counts_once_it_is_whole() {
    let lab = Lab::new();
    let (client, _resolver, _stub) = fragmenting(&lab);
    let mut trace = lab.trace(&[&client], &[]);
    for (server, name) in [("192.0.2.2", "four.test"), ("2001:db8::2", "six.example")] {
        client.dig(server, name);
        trace
            .wait_for(json!({"dns": {"name": name}}))
            .assert(json!({"type": "dns_error", "dns": {"rcode": "SERVFAIL"}}));
    }
    trace.stop().summary().assert(json!({"pending": 0}));
}

#[test]
fn a_dropped_later_fragment_is_its_lookups_failure() {
    let lab = Lab::new();
    let (client, _resolver, _stub) = fragmenting(&lab);
    let mut trace = lab.trace(&[&client], &[]);
    // In units of eight bytes: the middle fragment of one, and the last of the other.
    client.nft("table inet t { chain c { type filter hook prerouting priority -450; ip frag-off & 0x1fff == 185 drop; frag frag-off > 300 drop; }; }");
    for server in ["192.0.2.2", "2001:db8::2"] {
        assert!(client.dig(server, "big.test").contains("timed out"));
        trace.wait_for(json!({"src": server})).assert(
            json!({"type": "drop", "reason": "NETFILTER_DROP", "process": {"name": "dig"}}),
        );
    }
    let capture = trace.stop();
    assert_eq!(capture.count(), 2, "{capture:?}");
    capture.summary().assert(json!({"pending": 0}));
}

#[test]
fn a_vpn_clients_chatter_is_routine_but_its_tunnels_real_drops_are_not() {
    let lab = Lab::new();
    let (gateway, laptop) = (lab.router("gateway"), lab.host("laptop"));
    lab.link(
        (&gateway, "vpn0", "10.8.0.1/24"),
        (&laptop, "eth0", "10.8.0.6/24"),
    );
    let office = lab.host("office");
    lab.link(
        (&gateway, "lan", "192.0.2.1/24"),
        (&office, "eth0", "192.0.2.2/24"),
    );
    laptop.sh("ip route add default via 10.8.0.1");
    office.sh("ip route add default via 192.0.2.1");
    let mut trace = lab.trace(&[&gateway], &["--vpn-interface", "vpn0"]);

    let socket = laptop.udp("0.0.0.0:0");
    socket.set_broadcast(true).unwrap();
    for to in [
        "10.8.0.255:137",
        "10.8.0.1:137",
        "10.8.0.1:5351",
        "239.255.255.250:1900",
    ] {
        socket.send_to(b"is anybody out there", to).unwrap();
    }
    laptop.try_sh("ping -c1 -W0.2 -t1 192.0.2.2");
    socket.set_ttl(1).unwrap();
    for to in ["192.0.2.2:33434", "10.8.0.1:33435"] {
        socket.send_to(b"a traceroute's probe", to).unwrap();
    }
    laptop.sh("ping -c1 192.0.2.2");

    socket.set_ttl(64).unwrap();
    socket.send_to(b"for a closed port", "10.8.0.1:9").unwrap();
    trace.wait_for(json!({"dport": 9}));
    let capture = trace.stop();
    capture.only_failure();
    capture.summary().assert(json!({"pending": 0}));
}
