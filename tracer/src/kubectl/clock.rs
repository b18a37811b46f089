//! How far a node's clock is from ours, by the round trips of pings.

use jiff::{SignedDuration, Timestamp};

/// Less than this is left alone: the node's own times are what its other logs show.
const TOLERANCE: SignedDuration = SignedDuration::from_millis(500);

#[derive(Default)]
pub struct Clock {
    /// The least and the most that it can be ahead, given all pings since it was last set.
    bounds: Option<(SignedDuration, SignedDuration)>,
    pub ahead: SignedDuration,
}

impl Clock {
    /// The node read `theirs` at some moment between `sent` and `received`.
    pub fn observe(&mut self, sent: Timestamp, theirs: Timestamp, received: Timestamp) {
        let new = (theirs.duration_since(received), theirs.duration_since(sent));
        let (least, most) = self
            .bounds
            .map(|(least, most)| (least.max(new.0), most.min(new.1)))
            .filter(|(least, most)| least <= most)
            .unwrap_or(new);
        self.bounds = Some((least, most));
        let fits = |ahead| least - TOLERANCE <= ahead && ahead <= most + TOLERANCE;
        self.ahead = [SignedDuration::ZERO, self.ahead]
            .into_iter()
            .find(|&ahead| fits(ahead))
            .unwrap_or((least + most) / 2);
    }
}

/// Such as `42 s ahead`.
pub fn skew(ahead: SignedDuration) -> String {
    let way = if ahead.is_negative() {
        "behind"
    } else {
        "ahead"
    };
    format!("{:.1} s {way}", ahead.abs().as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_reply_is_no_skew_and_a_clock_that_is_set_is_followed() {
        let mut clock = Clock::default();
        let mut ahead_after = |times: [i64; 3]| {
            let [sent, theirs, received] = times.map(|ms| Timestamp::from_millisecond(ms).unwrap());
            clock.observe(sent, theirs, received);
            clock.ahead.as_millis()
        };
        assert_eq!(ahead_after([0, 9_000, 10_000]), 0);
        assert_eq!(ahead_after([20_000, 20_010, 20_020]), 0);
        assert_eq!(ahead_after([30_000, 330_010, 30_020]), 300_000);
        assert_eq!(ahead_after([40_000, 340_010, 55_000]), 300_000);
        assert_eq!(ahead_after([60_000, 60_010, 60_020]), 0);
    }
}
