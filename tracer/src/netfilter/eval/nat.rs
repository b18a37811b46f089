//! What the NAT rules would do with a connection that does not exist yet.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use super::imagined::imagine;
use super::packet::{address, octets};
use super::walk::Walk;
use super::{Fact, Ruleset, Stop};
use crate::netfilter::model::*;
use crate::netfilter::print::words::interface_pattern;
use crate::netfilter::{NatTarget, NewFlow, Ruling};
use crate::node::netlink::Struct;
use crate::record::Hook;

/// An SNAT rule, the interface that it needs, and whether the flow fits it otherwise.
pub type SourceRule = (Stop, Option<String>, bool);

pub fn source_rules(ruleset: &mut dyn Ruleset, flow: &NewFlow) -> Result<Vec<SourceRule>> {
    let reached = Walk::until_settled(ruleset, imagine(flow, Hook::Postrouting)?)?.translations;
    let mut found = Vec::new();
    for table in ruleset.tables() {
        let is_source_nat =
            |base: &&BaseChain| base.kind == ChainKind::Nat && base.hook == Hook::Postrouting;
        // Chains to look into, each with the interface that the jumps to it require.
        let mut queue: Vec<_> = table
            .base_chains
            .iter()
            .filter(is_source_nat)
            .map(|base| (vec![base.name.clone()], None))
            .collect();
        let mut next = 0;
        while let Some((path, inherited)) = queue.get(next).cloned() {
            next += 1;
            let chain = ruleset.chain(&table, &path[path.len() - 1])?;
            for (index, rule) in chain.rules.iter().enumerate() {
                let interface = out_interface(rule, ruleset).or_else(|| inherited.clone());
                for ending in endings(rule, &table, ruleset)? {
                    match ending {
                        FinalAction::Jump(to) | FinalAction::Goto(to)
                            if !queue.iter().any(|(path, _)| path.last() == Some(&to)) =>
                        {
                            queue.push(([path.clone(), vec![to]].concat(), interface.clone()));
                        }
                        FinalAction::Nat(_) => {
                            let fits = reached.iter().any(|stop| {
                                Arc::ptr_eq(&stop.chain, &chain) && stop.rule == Some(index)
                            });
                            let (table, chain) = (Arc::clone(&table), Arc::clone(&chain));
                            let stop = Stop {
                                path: path.clone(),
                                ..Stop::new(
                                    Hook::Postrouting,
                                    table,
                                    chain,
                                    Some(index),
                                    Ruling::NoRule,
                                )
                            };
                            found.push((stop, interface.clone(), fits));
                        }
                        _ => {}
                    }
                }
            }
        }
    }
    Ok(found)
}

fn endings(rule: &Rule, table: &Table, ruleset: &mut dyn Ruleset) -> Result<Vec<FinalAction>> {
    let mut endings = Vec::new();
    for step in &rule.steps {
        match &step.op {
            Op::End(ending) => endings.push(ending.clone()),
            Op::Dispatch { map, .. } => endings.extend(
                ruleset
                    .set(table, map)?
                    .elements()
                    .filter_map(|element| element.ending.clone()),
            ),
            _ => {}
        }
    }
    Ok(endings)
}

fn out_interface(rule: &Rule, ruleset: &mut dyn Ruleset) -> Option<String> {
    rule.steps.iter().find_map(|step| match &step.op {
        Op::Test(Test::Compare {
            value: Value::Meta(key),
            how: Comparison::Equal,
            with,
        }) => match key {
            Meta::Name(Side::Out) => Some(interface_pattern(with, '+')),
            Meta::Index(Side::Out) => {
                let index = Struct(with).u32(0)?;
                Some(
                    ruleset
                        .link(index)
                        .map_or_else(|| format!("if{index}"), |link| link.name),
                )
            }
            _ => None,
        },
        _ => None,
    })
}

/// Each target with its rule, and whether those are all.
pub fn destinations(
    ruleset: &mut dyn Ruleset,
    flow: &NewFlow,
) -> Result<(BTreeMap<NatTarget, Stop>, bool)> {
    let scene = imagine(
        flow,
        if flow.local {
            Hook::Output
        } else {
            Hook::Prerouting
        },
    )?;
    let (mut found, mut complete) = (BTreeMap::new(), true);
    for stop in Walk::until_settled(ruleset, scene.clone())?.translations {
        let steps = stop
            .rule
            .map_or(&[][..], |index| &stop.chain.rules[index].steps);
        let Some(Op::End(FinalAction::Nat(nat))) = steps.last().map(|step| &step.op) else {
            continue;
        };
        match Walk::new(ruleset, scene.clone(), Arc::clone(&stop.table)).targets(nat, flow) {
            Some(targets) => {
                for target in targets {
                    found.entry(target).or_insert_with(|| stop.clone());
                }
            }
            None => complete = false,
        }
    }
    Ok((found, complete))
}

impl Walk<'_> {
    fn targets(&mut self, nat: &Nat, flow: &NewFlow) -> Option<Vec<NatTarget>> {
        let state = *self.scene.entry_states().first()?;
        let to = nat.address.as_ref()?;
        // The address, with what follows it in a map's element.
        let choices: Vec<Vec<u8>> = match (self.value(to, state), to) {
            (Fact::Known(register), _) => vec![register.to_vec()],
            (Fact::Absent, _) => Vec::new(),
            (_, Value::Mapped { map, .. }) => self
                .steady_set(map)?
                .elements()
                .filter_map(|element| Some(element.data.as_ref()?.to_vec()))
                .collect(),
            _ => return None,
        };
        let target = |choice: &Vec<u8>| {
            let port = match &nat.port {
                None => flow.tuple.dport,
                Some(Value::Constant(port)) => u16::from_be(Struct(port).u16(0)?),
                Some(Value::Slice { of, offset, .. }) if **of == *to => {
                    u16::from_be(Struct(choice).u16(*offset)?)
                }
                Some(_) => return None,
            };
            Some(NatTarget {
                address: address(choice.get(..octets(flow.tuple.dst).len())?)?,
                port,
            })
        };
        choices.iter().map(target).collect()
    }
}
