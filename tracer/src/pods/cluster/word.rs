//! Shared strings. Most of a cluster's text is the same few labels, namespaces and node names.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Word(Arc<str>);

#[derive(Default)]
struct Dictionary {
    words: HashSet<Arc<str>>,
    /// At this size, words that nobody else holds are let go.
    sweep_at: usize,
}

thread_local! {
    static DICTIONARY: RefCell<Dictionary> = RefCell::default();
}

impl Word {
    pub fn shared(text: &str) -> Self {
        DICTIONARY.with_borrow_mut(|Dictionary { words, sweep_at }| {
            if let Some(word) = words.get(text) {
                return Self(Arc::clone(word));
            }
            if words.len() >= *sweep_at {
                words.retain(|word| Arc::strong_count(word) > 1);
                *sweep_at = words.len() * 3 / 2 + 1024;
            }
            let word = Arc::from(text);
            words.insert(Arc::clone(&word));
            Self(word)
        })
    }
}

/// A copy of its own, as for a key to search by.
impl From<&str> for Word {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Deref for Word {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Word {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

impl<'de> Deserialize<'de> for Word {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::shared(&String::deserialize(deserializer)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_in_use_stay_shared_while_the_rest_are_let_go() {
        let kept = Word::shared("kube-system");
        for pod in 0..50_000 {
            Word::shared(&format!("job-{pod}"));
        }
        assert!(Arc::ptr_eq(&kept.0, &Word::shared("kube-system").0));
        assert!(DICTIONARY.with_borrow(|dictionary| dictionary.words.len()) < 2_000);
    }
}
