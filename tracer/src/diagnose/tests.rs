use std::path::Path;

use super::*;
use crate::record::{Confidence, samples};

fn diagnosed(event: &Event, signs: &Signs, facts: &dyn Facts) -> (Cause, Diagnosis) {
    diagnose(&Case {
        event,
        signs,
        verdict: None,
        here: facts,
        home: facts,
        resolver: facts,
        nat: facts,
    })
    .unwrap()
}

struct Settings(i64);

impl Facts for Settings {
    fn sysctl(&self, name: &str) -> Option<i64> {
        name.contains("/conf/").then_some(self.0).or(Some(1))
    }
}

#[test]
fn forwarding_is_confirmed_only_by_reading_the_setting() {
    let (event, signs) = (
        samples::forwarding_drop(),
        Signs {
            arrived: true,
            ..Signs::default()
        },
    );
    let confidence = |facts: &dyn Facts| diagnosed(&event, &signs, facts).1.confidence;
    assert_eq!(
        [
            confidence(&Settings(0)),
            confidence(&Settings(1)),
            confidence(&NoFacts)
        ],
        [
            Confidence::Confirmed,
            Confidence::Likely,
            Confidence::Likely
        ]
    );
    assert!(
        diagnosed(&event, &signs, &NoFacts)
            .1
            .explanation
            .starts_with("Probably")
    );
}

#[test]
fn a_hostile_interface_name_stays_one_word_of_the_fix() {
    let event = Event {
        interface: Some("a;reboot\x1b".into()),
        ..samples::forwarding_drop()
    };
    let (_, diagnosis) = diagnosed(
        &event,
        &Signs {
            arrived: true,
            ..Signs::default()
        },
        &Settings(0),
    );
    let words = shlex::split(diagnosis.fix[0].strip_prefix("Now: ").unwrap()).unwrap();
    assert!(
        words.len() == 3 && words[2].starts_with("net.ipv4.conf.a;reboot"),
        "{words:?}"
    );
    assert!(!diagnosis.fix.concat().contains('\x1b') && !diagnosis.explanation.contains('\x1b'));
}

#[test]
fn a_netfilter_drop_with_no_evidence_is_unknown() {
    let event = Event {
        netfilter: None,
        location: Some("nf_hook_slow".into()),
        ..samples::rule_drop()
    };
    assert_eq!(
        diagnosed(&event, &Signs::default(), &NoFacts).0,
        Cause::UNKNOWN
    );
}

#[test]
fn every_cause_that_a_reason_refers_to_exists() {
    let references = kernel_reasons::all()
        .filter_map(|(_, meaning)| meaning.split_once(" See "))
        .map(|(_, causes)| causes);
    let unknown: Vec<_> = references
        .flat_map(|causes| causes.split([' ', ',', '.']))
        .filter(|id| !["", "and"].contains(id) && !manual::cause_ids().contains(id))
        .collect();
    assert!(unknown.is_empty(), "{unknown:?}");
}

#[test]
fn the_page_of_causes_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/causes.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, manual::page()).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == manual::page(),
        "run this test with UPDATE_DOCS=1"
    );
}
