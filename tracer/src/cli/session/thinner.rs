//! The pipeline sends `stats` every second. Files and JSON get one for every ten.

use jiff::{SignedDuration, Timestamp};

use crate::record::Stats;

pub const INTERVAL: SignedDuration = SignedDuration::from_secs(10);

pub struct Thinner {
    interval: SignedDuration,
    last_kept: Timestamp,
    /// All since then as one, with rates since then.
    held: Option<Stats>,
}

impl Thinner {
    pub fn starting(time: Timestamp, interval: SignedDuration) -> Self {
        Self {
            interval,
            last_kept: time,
            held: None,
        }
    }

    /// Returns a record to keep, when one is due.
    pub fn add(&mut self, stats: &Stats) -> Option<Stats> {
        // The clock may be set back.
        let since = |time: Timestamp| time.duration_since(self.last_kept).abs();
        let elapsed = since(stats.time);
        let mut merged = stats.clone();
        if let Some(held) = self.held.take().filter(|held| since(held.time) < elapsed) {
            let share = since(held.time).div_duration_f64(elapsed);
            for resolver in &mut merged.resolvers {
                let before = held
                    .resolvers
                    .iter()
                    .find(|other| other.address == resolver.address);
                let rate =
                    before.map_or(0.0, |other| other.rate) * share + resolver.rate * (1.0 - share);
                resolver.rate = (rate * 1000.0).round() / 1000.0;
            }
        }
        self.held = Some(merged);
        if elapsed >= self.interval {
            self.take()
        } else {
            None
        }
    }

    /// What is held, due or not.
    pub fn take(&mut self) -> Option<Stats> {
        self.held
            .take()
            .inspect(|stats| self.last_kept = stats.time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::samples;

    #[test]
    fn a_kept_record_speaks_for_its_whole_interval() {
        let mut thinner = Thinner::starting(samples::stats(0).time, INTERVAL);
        let seconds = (1..=12).map(|second| {
            let mut stats = samples::stats(second);
            if second != 2 {
                stats.resolvers[0].rate = 0.0;
            }
            stats
        });
        let kept: Vec<_> = seconds.filter_map(|stats| thinner.add(&stats)).collect();
        assert_eq!(kept.len(), 1);
        let (busy, resolver) = (&samples::stats(2).resolvers[0], &kept[0].resolvers[0]);
        assert!(
            (resolver.rate - busy.rate / 10.0).abs() < 0.01,
            "{resolver:?}"
        );
        assert_eq!(thinner.take().unwrap().time, samples::stats(12).time);
    }
}
