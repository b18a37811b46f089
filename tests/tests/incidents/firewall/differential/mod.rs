//! Sends packets through random rulesets, and takes the kernel's own counters as the truth.
//!
//! `DNSDROP_DIFFERENTIAL_DROPS` sets how many drops to check, and `DNSDROP_DIFFERENTIAL_SEED` which.

mod counters;
mod rules;
mod traffic;

use dnsdrop_tests::{Record, Trace};
use fastrand::Rng;
use serde_json::{Value, json};

use super::{Backend, Gateway};
use rules::{Generator, SENTINEL_PORT};
use traffic::Traffic;

const EXCHANGES_PER_RULESET: u16 = 20;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// A ruleset that has been loaded.
pub struct Round {
    pub ipv6: bool,
    backends: Vec<Backend>,
    chancy: bool,
    pub text: String,
}

pub struct Bench<'a> {
    gateway: &'a Gateway,
    traffic: Traffic<'a>,
    rng: Rng,
    port: u16,
    names: u32,
    loaded: Vec<(Backend, bool)>,
}

impl<'a> Bench<'a> {
    pub fn new(gateway: &'a Gateway) -> Self {
        let rng = Rng::with_seed(setting("DNSDROP_DIFFERENTIAL_SEED", 53));
        Self {
            gateway,
            traffic: Traffic::new(gateway),
            rng,
            port: 10_000,
            names: 0,
            loaded: Vec::new(),
        }
    }

    /// Replaces the router's rules with random ones in one or two of these backends.
    pub fn load(&mut self, backends: &[Backend]) -> Round {
        let router = &self.gateway.router;
        for (backend, ipv6) in self
            .loaded
            .drain(..)
            .filter(|(backend, _)| *backend == Backend::IptablesLegacy)
        {
            let open = ":INPUT ACCEPT\n:FORWARD ACCEPT\n:OUTPUT ACCEPT\n";
            backend.load(
                router,
                ipv6,
                &format!("*raw\nCOMMIT\n*mangle\nCOMMIT\n*nat\nCOMMIT\n*filter\n{open}COMMIT"),
            );
        }
        router.nft(&format!(
            "flush ruleset
             table inet sentinel {{ chain c {{ type filter hook prerouting priority -500; udp dport {SENTINEL_PORT} drop; }}; }}"
        ));
        let mut backends = backends.to_vec();
        self.rng.shuffle(&mut backends);
        backends.truncate(if self.rng.u8(..3) == 0 { 2 } else { 1 });
        let mut round = Round {
            ipv6: self.rng.bool(),
            backends,
            chancy: self.rng.u8(..6) == 0,
            text: String::new(),
        };
        let mut generator = Generator {
            rng: &mut self.rng,
            ipv6: round.ipv6,
            chancy: round.chancy,
            names: self.names,
        };
        for &backend in &round.backends {
            let rules = if backend == Backend::Nftables {
                generator.nftables()
            } else {
                generator.iptables(backend)
            };
            backend.load(router, round.ipv6, &rules);
            self.loaded.push((backend, round.ipv6));
            round.text += &format!("# {}\n{rules}", backend.name());
        }
        self.names = generator.names;
        round
    }

    fn next_port(&mut self) -> u16 {
        self.port += 1;
        self.port
    }

    /// Sends a packet and its reply, and gives the port that marks them.
    pub fn exchange(&mut self, round: &Round) -> u16 {
        let port = self.next_port();
        self.traffic.exchange(&mut self.rng, round.ipv6, port);
        port
    }

    /// Waits until the tracer has explained all that came before, and has seen the present rules.
    pub fn settle(&mut self, round: &Round, traces: &mut [&mut Trace]) {
        let port = self.next_port();
        self.traffic.sentinel(round.ipv6, port, SENTINEL_PORT);
        for trace in traces {
            trace.wait_for(json!({"type": "drop", "sport": port}));
        }
    }
}

/// The netfilter drops of one exchange, in order.
pub fn drops_of(records: &[Record], port: u16) -> Vec<&Record> {
    let has_port = |record: &Record| {
        [
            &record["sport"],
            &record["dport"],
            &record["original"]["sport"],
        ]
        .contains(&&Value::from(port))
    };
    records
        .iter()
        .filter(|record| record["reason"] == "NETFILTER_DROP" && has_port(record))
        .collect()
}

#[derive(Debug, Default)]
struct Tally {
    drops: u64,
    exact: u64,
}

#[test]
fn no_wrong_rule_is_named() {
    let gateway = Gateway::new();
    let mut bench = Bench::new(&gateway);
    let mut trace = gateway.trace(&["--all", "--drops-only"]);
    let (mut rounds, mut truths, mut counted) = (Vec::new(), Vec::new(), 0);
    while counted < setting("DNSDROP_DIFFERENTIAL_DROPS", 300) {
        let round = bench.load(&Backend::ALL);
        bench.settle(&round, &mut [&mut trace]);
        let mut before = counters::read(&gateway.router, &round.backends, round.ipv6);
        for _ in 0..EXCHANGES_PER_RULESET {
            let port = bench.exchange(&round);
            let after = counters::read(&gateway.router, &round.backends, round.ipv6);
            let risen: Vec<_> = after
                .clone()
                .into_iter()
                .filter(|(name, counter)| counter.packets > before[name].packets)
                .collect();
            counted += risen.len() as u64;
            truths.push((rounds.len(), port, risen));
            before = after;
        }
        bench.settle(&round, &mut [&mut trace]);
        rounds.push(round);
    }

    let records = trace.stop().records;
    let mut tallies = [Tally::default(), Tally::default()];
    for (round, port, risen) in truths {
        let (round, drops) = (&rounds[round], drops_of(&records, port));
        let context = || format!("counters: {risen:?}\nrecords: {drops:?}\n{}", round.text);
        assert_eq!(drops.len(), risen.len(), "{}", context());
        for record in &drops {
            let netfilter = &record["netfilter"];
            let named = netfilter["candidates"]
                .as_array()
                .map_or(std::slice::from_ref(netfilter), Vec::as_slice);
            let truth = named.iter().find_map(|rule| {
                Some((
                    rule,
                    &risen
                        .iter()
                        .find(|(name, _)| *name == counters::name(rule))?
                        .1,
                ))
            });
            let (rule, counter) = truth
                .unwrap_or_else(|| panic!("the rule that dropped it is not named\n{}", context()));
            assert!(
                counter
                    .listed
                    .as_ref()
                    .is_none_or(|listed| rule["rule"] == *listed),
                "listed otherwise\n{}",
                context()
            );
            let tally = &mut tallies[usize::from(round.chancy)];
            tally.drops += 1;
            tally.exact += u64::from(netfilter["evidence"] == "evaluated");
        }
    }
    let [deterministic, chancy] = tallies;
    println!(
        "{} rulesets; deterministic: {deterministic:?}; with chance: {chancy:?}; no wrong rule",
        rounds.len()
    );
    assert!(
        deterministic.exact * 100 >= deterministic.drops * 98,
        "{deterministic:?}"
    );
}
