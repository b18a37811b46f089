//! Sharpens a diagnosis with what the API server knows. Without one, nothing changes.

mod no_endpoints;
mod policy;
mod stale;
#[cfg(test)]
mod tests;

use super::quote;
use crate::pods::cluster::View;
use crate::record::Event;

/// Call it on an annotated event that has its cause.
pub fn refine(event: &mut Event, cluster: &View) {
    match event.cause_id() {
        "service-no-endpoints" => no_endpoints::say_why(event, cluster),
        "cgroup-bpf" => no_endpoints::suspect_load_balancer(event, cluster),
        "network-policy" => policy::name_policies(event, cluster),
        "stale-conntrack" => stale::check_endpoints(event, cluster),
        "no-route" | "neighbour-unreachable" | "lost-beyond-node" | "no-listener" | "unknown" => {
            stale::note_former_endpoint(event, cluster)
        }
        _ => None,
    };
}

fn add_sentence(event: &mut Event, sentence: &str) {
    event.explanation = Some(match event.explanation.take() {
        Some(so_far) => format!("{so_far} {sentence}"),
        None => sentence.to_owned(),
    });
}

fn add_evidence(event: &mut Event, name: &str, value: String) {
    event.evidence.insert(name.to_owned(), value);
}

/// The first few, and how many more.
fn some_of(items: &[impl ToString]) -> String {
    const SHOWN: usize = 4;
    let shown: Vec<_> = items.iter().take(SHOWN).map(ToString::to_string).collect();
    match items.len().saturating_sub(SHOWN) {
        _ if items.is_empty() => "none".to_owned(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A kubectl command that is safe to paste, whatever the API server called things.
fn kubectl(namespace: &str, words: &[&str]) -> String {
    let words = ["kubectl", "-n", namespace]
        .into_iter()
        .chain(words.iter().copied());
    words.map(quote).collect::<Vec<_>>().join(" ")
}
