//! What only a live run does: it says what it watches, that it is alive, and what it found.

use std::net::SocketAddr;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::thinner::Thinner;
use crate::cli::output_args::Mode;
use crate::findings::Findings;
use crate::output::metrics::{self, Metrics};
use crate::output::phrases;
use crate::record::Record;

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
    pub thinner: Thinner,
}

impl Live {
    pub fn new(mode: Mode) -> Self {
        Self {
            findings: Findings::live(),
            metrics: None,
            mode,
            drops_only: false,
            last_sign: Timestamp::UNIX_EPOCH,
            sign_interval: FIRST_SIGN,
            thinner: Thinner::default(),
        }
    }

    pub fn serve_metrics(&mut self, address: SocketAddr) -> Result<()> {
        let metrics = Metrics::default();
        let address = metrics::serve(address, metrics.registry())?;
        log::info!("serving metrics at http://{address}/metrics");
        self.metrics = Some(metrics);
        Ok(())
    }

    pub fn add(&mut self, record: &Record) {
        self.findings.add(0, record);
        if let Some(metrics) = &mut self.metrics {
            metrics.add(record);
        }
        match record {
            Record::Header(header) => {
                self.last_sign = header.time;
                self.thinner = Thinner::starting(header.time);
                self.drops_only = header.scope.drops_only;
                if self.mode != Mode::Tui {
                    log::info!(
                        "watching {} on {}; times are UTC",
                        phrases::scope(header),
                        header.node
                    );
                }
            }
            // The TUI and JSON have their own signs of life.
            Record::Stats(stats)
                if matches!(self.mode, Mode::Text | Mode::None)
                    && stats.time.duration_since(self.last_sign).abs() >= self.sign_interval =>
            {
                log::info!("{}", phrases::totals(&stats.totals, self.drops_only));
                self.last_sign = stats.time;
                self.sign_interval = RAREST_SIGN.min(self.sign_interval * 2);
            }
            _ => {}
        }
    }
}
