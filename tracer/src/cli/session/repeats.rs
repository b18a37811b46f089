//! `-o findings`: of all the failures that one change would end, a log needs one now and then.

use jiff::{SignedDuration, Timestamp};
use rustc_hash::FxHashMap;

use crate::findings::GroupId;
use crate::record::Event;

/// A finding that lasts is shown again after this long.
const PERIOD: SignedDuration = SignedDuration::from_hours(1);
/// A program that asks for made-up names must not fill the log, or crowd out another cause.
const PER_CAUSE: usize = 20;

#[derive(Default)]
pub struct Repeats {
    /// By cause, the findings shown in the last period, and when.
    shown: FxHashMap<String, Vec<(GroupId, Timestamp)>>,
}

impl Repeats {
    /// Whether to show this event.
    pub fn is_news(&mut self, event: &Event) -> bool {
        if !event.is_failure() {
            return false;
        }
        let (id, shown) = (
            GroupId::of(event),
            self.shown.entry(event.cause_id().to_string()).or_default(),
        );
        // The clock may be set back.
        shown.retain(|(_, time)| event.time.duration_since(*time).abs() < PERIOD);
        let is_news = shown.len() < PER_CAUSE && shown.iter().all(|(known, _)| *known != id);
        shown.extend(is_news.then_some((id, event.time)));
        is_news
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Kind;

    fn timeout(minute: i64, server: u8) -> Event {
        let mut event = Event::new(Kind::Timeout, Timestamp::from_second(minute * 60).unwrap());
        event.dst = Some([10, 0, 0, server].into());
        event
    }

    #[test]
    fn a_finding_is_shown_once_an_hour() {
        let mut repeats = Repeats::default();
        let shown = [(0, 1), (1, 1), (2, 2), (59, 1), (60, 1)]
            .map(|(minute, server)| repeats.is_news(&timeout(minute, server)));
        assert_eq!(shown, [true, false, true, false, true]);
    }

    #[test]
    fn one_cause_has_only_so_many_lines() {
        let mut repeats = Repeats::default();
        let shown = (0..100).filter(|&server| repeats.is_news(&timeout(0, server)));
        assert_eq!(shown.count(), PER_CAUSE);
    }
}
