//! What `dnsdrop explain` and the manual's page of causes say.

use std::fmt::Write;

use super::{CAUSES, Known, kernel_reasons};

fn sorted() -> Vec<&'static Known> {
    let mut causes: Vec<_> = CAUSES.iter().collect();
    causes.sort_by_key(|known| (known.id == "unknown", known.id));
    causes
}

/// Paragraphs about a cause or a reason, each with its heading, whatever the case and the prefix.
pub fn explain(name: &str) -> Option<Vec<(String, &'static str)>> {
    let about = |known: &Known| {
        [
            (known.id.to_owned(), known.meaning),
            ("Confirm".into(), known.confirm),
            ("Fix".into(), known.remedy),
        ]
    };
    if let Some(known) = CAUSES
        .iter()
        .find(|known| known.id.eq_ignore_ascii_case(name))
    {
        return Some(about(known).into());
    }
    let reason = name
        .to_ascii_uppercase()
        .trim_start_matches("SKB_DROP_REASON_")
        .to_owned();
    let text = kernel_reasons::entry(&reason)?;
    let (meaning, related) = text.split_once(" See ").unwrap_or((text, ""));
    let causes = sorted()
        .into_iter()
        .filter(|known| related.split([' ', ',', '.']).any(|word| word == known.id));
    Some(
        [(reason, meaning)]
            .into_iter()
            .chain(causes.flat_map(about))
            .collect(),
    )
}

pub fn cause_ids() -> Vec<&'static str> {
    sorted().into_iter().map(|known| known.id).collect()
}

/// The text of `docs/causes.md`.
pub fn page() -> String {
    let mut page = String::from(include_str!("manual_intro.md"));
    for known in sorted() {
        let _ = write!(
            page,
            "\n## {}\n\n{}\n\n- Confirm: {}\n- Fix: {}\n",
            known.id, known.meaning, known.confirm, known.remedy
        );
    }
    page
}
