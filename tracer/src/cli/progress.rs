//! How far the reading of long files has got.

use std::io::{self, IsTerminal, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::output::status;
use crate::text::thousands;

const INTERVAL: Duration = Duration::from_millis(400);

#[derive(Clone, Default)]
pub struct Progress {
    read: Arc<AtomicU64>,
    total: u64,
    /// One of the inputs is a pipe.
    is_open_ended: bool,
}

impl Progress {
    pub fn watch<R: Read>(&mut self, input: R, size: Option<u64>) -> impl Read + use<R> {
        self.total += size.unwrap_or(0);
        self.is_open_ended |= size.is_none();
        Counted(input, Arc::clone(&self.read))
    }

    pub fn text(&self) -> String {
        let read = self.read.load(Ordering::Relaxed);
        if self.is_open_ended {
            return format!("reading: {} MiB", thousands(read >> 20));
        }
        format!(
            "reading: {}% of {} MiB",
            (read * 100 / self.total.max(1)).min(100),
            thousands(self.total >> 20)
        )
    }

    /// Keeps a line up to date on stderr, if that is a terminal, until the result is dropped.
    pub fn show(&self) -> Option<Shown> {
        if !io::stderr().is_terminal() {
            return None;
        }
        let (stop, stopped) = mpsc::channel();
        let progress = self.clone();
        let thread = std::thread::spawn(move || {
            let mut shown = false;
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                status::progress(&progress.text());
                shown = true;
            }
            if shown {
                status::progress("");
            }
        });
        Some(Shown(stop, Some(thread)))
    }
}

pub struct Shown(mpsc::Sender<()>, Option<JoinHandle<()>>);

impl Drop for Shown {
    fn drop(&mut self) {
        let _ = self.0.send(());
        let _ = self.1.take().map(JoinHandle::join);
    }
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.fetch_add(length as u64, Ordering::Relaxed);
        Ok(length)
    }
}
