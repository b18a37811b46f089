//! The setting of most incidents: a node with a client pod and a working resolver behind a Service.

use crate::{Daemon, Host, Lab, Node, SERVICE, Trace};

pub const CLIENT: &str = "10.233.64.10";

pub struct Scene<'a> {
    lab: &'a Lab,
    pub node: Node<'a>,
    /// `shop/web-0`, at [`CLIENT`].
    pub client: Host,
    pub resolver: Host,
    /// Take it to stop the resolver.
    pub dnsmasq: Option<Daemon>,
}

impl<'a> Scene<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let node = Node::new(lab);
        let ((resolver, dnsmasq), client) = (node.resolver(), node.pod("shop", "web-0", 10));
        node.service(2, 53);
        Self {
            lab,
            node,
            client,
            resolver,
            dnsmasq: Some(dnsmasq),
        }
    }

    /// Traces the node and both pods.
    pub fn trace(&self, arguments: &[&str]) -> Trace {
        self.lab
            .trace(&[&self.node, &self.client, &self.resolver], arguments)
    }

    /// The client asks the Service once.
    pub fn ask(&self) -> String {
        self.client.dig(SERVICE, "api.example.test")
    }

    /// The client sends the Service this many queries, and waits for none.
    pub fn burst(&self, count: u16) {
        let socket = self.client.udp("0.0.0.0:0");
        for id in 0..count {
            socket
                .send_to(&crate::dns::query(id, "api.example.test"), (SERVICE, 53))
                .unwrap();
        }
    }

    #[track_caller]
    pub fn await_health(&self) {
        self.client.await_dns(SERVICE, "");
    }
}
