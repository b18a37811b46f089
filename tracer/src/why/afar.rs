//! `--from`: a client on another machine, in whose name nothing may be sent.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};

use super::evaluate;
use super::inquiry::{Inquiry, conclude};
use super::lookup::Stub;
use crate::findings::answer::{Answer, Verdict};
use crate::resolver::ResolvConf;

impl Inquiry<'_> {
    /// Evaluates the way of a query from another machine, and asks its server in this node's own name.
    pub(super) fn for_afar(
        &mut self,
        client: IpAddr,
        stub: &Stub,
        answer: &mut Answer,
    ) -> Result<()> {
        let (mut describer, mut supposed) = (self.describer()?, self.supposed(stub)?);
        let (mut journey, mut fails) =
            evaluate::from_afar(&mut describer, supposed.clone(), client);
        let arrival = journey
            .last
            .arrived_on
            .as_deref()
            .and_then(|name| journey.here().link_named(name));
        let arrival = arrival.with_context(|| format!("this node has no route to {client}, or that is its own address, so it is no client of this node"))?;
        if self.question.server.is_none() {
            // A VPN mostly hands out the gateway's own resolver, or else the one that the gateway uses.
            let own = journey
                .here()
                .addresses
                .iter()
                .find(|own| own.link == arrival.index && own.ip.is_ipv4() == client.is_ipv4());
            let used = stub
                .servers
                .iter()
                .find(|server| !server.ip().is_loopback())
                .copied();
            for server in own
                .map(|own| SocketAddr::new(own.ip, 53))
                .into_iter()
                .chain(used)
            {
                supposed.server = server;
                (journey, fails) = evaluate::from_afar(&mut describer, supposed.clone(), client);
                if journey
                    .server
                    .as_ref()
                    .is_some_and(|server| !server.sockets.is_empty())
                {
                    break;
                }
            }
            answer.notes.push(format!(
                "The client's resolver is taken to be {}; name another with --server.",
                supposed.server.ip()
            ));
        }
        answer.notes.push(format!("Nothing was sent in the name of {client}: its way was evaluated from this node's routes and rules."));
        let conf = ResolvConf::parse(None);
        let stub = Stub {
            conf: &conf,
            servers: vec![supposed.server],
            ..self.question.stub(&conf)
        };
        if !fails {
            let lookup = stub.look_up(&self.question.name, &mut self.prober);
            let id = lookup.decisive.context("no query could be sent")?;
            let mut heard = self
                .prober
                .heard(id)
                .context("a query was lost track of")?
                .clone();
            heard.source = Some(SocketAddr::new(client, 49152));
            journey = evaluate::heard(&mut describer, supposed, self.prober.probe(id), &heard);
            journey.nat.unmasqueraded = None;
            (fails, answer.records) = (lookup.records.is_empty(), lookup.records);
            answer.notes.push("The server's reply is to this node's own query; it may treat that client otherwise.".into());
        }
        let failures = if fails { vec![&journey] } else { Vec::new() };
        conclude(
            answer,
            if fails {
                Verdict::Fails
            } else {
                Verdict::Works
            },
            &journey,
            &failures,
            false,
        );
        Ok(())
    }
}
