//! Everywhere that the records of one run go.

mod stream;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;

use self::stream::Stream;
use super::EXIT_FINDINGS;
use super::output_args::{Mode, OutputArgs};
use crate::output::files::CaptureFile;
use crate::output::phrases;
use crate::record::capture::Line;
use crate::record::{Kind, Record};

/// Where the records come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Live,
    Replay,
}

pub struct Session {
    files: Vec<CaptureFile>,
    stream: Stream,
    room: u64,
    duration: Option<Duration>,
    started: Option<Instant>,
    left_out: u64,
    failed: bool,
    fail_on_findings: bool,
}

impl Session {
    pub(super) fn open(args: &OutputArgs, mode: Mode, pace: Pace) -> Result<Self> {
        Ok(Self {
            files: args.open_files()?,
            stream: match mode {
                Mode::Json => Stream::json(pace)?,
                Mode::Text | Mode::Tui => Stream::text(pace, args.stack)?,
            },
            room: args.count.unwrap_or(u64::MAX),
            duration: args.duration,
            started: None,
            left_out: 0,
            failed: false,
            fail_on_findings: args.fail_on_findings,
        })
    }

    pub fn write(&mut self, mut record: Record) -> Result<()> {
        if let Some(totals) = record.totals_mut() {
            totals.leave_out(self.left_out);
        }
        match &record {
            Record::Header(header) => {
                self.started = Some(Instant::now());
                log::info!("watching {} on {}", phrases::scope(header), header.node);
            }
            Record::Event(event) if self.room == 0 => {
                self.left_out += if event.kind == Kind::Answer {
                    0
                } else {
                    event.count
                };
                return Ok(());
            }
            Record::Event(event) => {
                self.room -= 1;
                self.failed |= event.is_failure();
            }
            Record::Summary(summary) => log::info!("{}", phrases::totals(&summary.totals, false)),
            Record::Stats(_) => {}
        }
        let line = Line::from(record);
        self.files
            .iter_mut()
            .try_for_each(|file| file.write(&line))?;
        self.stream.write(&line)
    }

    pub fn observe_latency(&mut self, _resolver: SocketAddr, _latency: Duration) {}

    pub fn flush(&mut self) -> Result<()> {
        self.files.iter_mut().try_for_each(CaptureFile::flush)?;
        self.stream.flush()
    }

    pub fn should_stop(&self) -> bool {
        let expired = self
            .started
            .zip(self.duration)
            .is_some_and(|(started, duration)| started.elapsed() >= duration);
        self.room == 0 || expired || self.stream.is_closed()
    }

    pub fn finish(mut self) -> Result<ExitCode> {
        self.files.drain(..).try_for_each(CaptureFile::close)?;
        self.stream.finish()?;
        Ok(if self.failed && self.fail_on_findings {
            ExitCode::from(EXIT_FINDINGS)
        } else {
            ExitCode::SUCCESS
        })
    }
}
