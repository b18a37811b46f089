//! What only a live run does: it says what it watches, that it is alive, and what it found.

use std::net::SocketAddr;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use crate::cli::output_args::Mode;
use crate::findings::Findings;
use crate::output::metrics::{self, Metrics};
use crate::output::phrases;
use crate::record::{Record, Stats};

/// Files and JSON get one of the pipeline's `stats` records in this time.
const STATS_INTERVAL: SignedDuration = SignedDuration::from_secs(10);
/// The sign of life comes soon at first, and then less and less often.
const FIRST_SIGN: SignedDuration = SignedDuration::from_secs(5);
const RAREST_SIGN: SignedDuration = SignedDuration::from_mins(5);

pub struct Live {
    pub findings: Findings,
    pub metrics: Option<Metrics>,
    mode: Mode,
    drops_only: bool,
    last_sign: Timestamp,
    sign_interval: SignedDuration,
    last_kept: Timestamp,
    /// The latest `stats`, if it was not kept. The last of a run is, after all.
    pub skipped_stats: Option<Stats>,
}

impl Live {
    pub fn new(mode: Mode) -> Self {
        Self {
            findings: Findings::default(),
            metrics: None,
            mode,
            drops_only: false,
            last_sign: Timestamp::UNIX_EPOCH,
            sign_interval: FIRST_SIGN,
            last_kept: Timestamp::UNIX_EPOCH,
            skipped_stats: None,
        }
    }

    pub fn serve_metrics(&mut self, address: SocketAddr) -> Result<()> {
        let metrics = Metrics::default();
        let address = metrics::serve(address, metrics.registry())?;
        log::info!("serving metrics at http://{address}/metrics");
        self.metrics = Some(metrics);
        Ok(())
    }

    /// Returns whether the record belongs in files and on stdout.
    pub fn add(&mut self, record: &Record) -> bool {
        self.findings.add(0, record);
        if let Some(metrics) = &mut self.metrics {
            metrics.add(record);
        }
        match record {
            Record::Header(header) => {
                (self.last_sign, self.last_kept) = (header.time, header.time);
                self.drops_only = header.scope.drops_only;
                if self.mode != Mode::Tui {
                    log::info!(
                        "watching {} on {}; times are UTC",
                        phrases::scope(header),
                        header.node
                    );
                }
            }
            Record::Stats(stats) => return self.add_stats(stats),
            Record::Event(_) | Record::Summary(_) => {}
        }
        true
    }

    fn add_stats(&mut self, stats: &Stats) -> bool {
        // The clock may be set back.
        let since = |time| stats.time.duration_since(time).abs();
        // The TUI and JSON have their own signs of life.
        if matches!(self.mode, Mode::Text | Mode::None)
            && since(self.last_sign) >= self.sign_interval
        {
            log::info!("{}", phrases::totals(&stats.totals, self.drops_only));
            self.last_sign = stats.time;
            self.sign_interval = RAREST_SIGN.min(self.sign_interval * 2);
        }
        let keep = since(self.last_kept) >= STATS_INTERVAL;
        if keep {
            self.last_kept = stats.time;
        }
        self.skipped_stats = (!keep).then(|| stats.clone());
        keep
    }
}
