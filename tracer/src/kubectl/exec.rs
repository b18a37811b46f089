//! Runs one `dnsdrop` command in a pod, under its [agent](super::protocol).

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::Api;
use kube::api::AttachParams;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::clock::Clock;
use super::login::ask;
use super::protocol::*;
use super::tracers::CONTAINER;
use super::trouble::{Trouble, quote};
use crate::record::capture::STATUS_PREFIX;

/// A node that has said nothing for this long is shown as slow.
const SLOW: Duration = Duration::from_secs(10);
const PIPE_BYTES: usize = 16 << 10;
/// Of a record, and of a status line. A longer line is cut, and so reads as damaged.
const LONGEST_LINE: usize = 256 << 10;

#[derive(Debug)]
pub enum Output {
    /// Whole lines.
    Stdout(Vec<u8>),
    Warning(String),
    /// How far the node's clock is ahead of ours, whenever that changes.
    Clock(SignedDuration),
    Slow(bool),
}

pub struct Exit {
    pub code: u8,
    /// What the command last called an error.
    pub error: Option<String>,
}

impl Exit {
    pub fn trouble(&self) -> Trouble {
        let text = match (&self.error, self.code) {
            (Some(error), _) => quote(error),
            (None, 137) => {
                "dnsdrop was killed there, as happens when its pod ends or runs out of memory"
                    .into()
            }
            (None, code) => format!("dnsdrop ended there with status {code}"),
        };
        match self.code {
            1 => Trouble::lasting(text),
            2 => Trouble::lasting(format!(
                "{text}; if the node's image is older than this plug-in ({}), upgrade it or give --image",
                env!("CARGO_PKG_VERSION")
            )),
            _ => Trouble::passing(text),
        }
    }
}

/// Once `stop` is set, the command is told to end, and this returns when it has.
pub async fn run(
    pods: &Api<Pod>,
    pod: &str,
    words: &[String],
    mut stop: watch::Receiver<bool>,
    mut output: impl AsyncFnMut(Output),
) -> Result<Exit, Trouble> {
    let params = AttachParams::default()
        .container(CONTAINER)
        .stdin(true)
        .max_stdout_buf_size(PIPE_BYTES);
    let command = ["dnsdrop", AGENT]
        .into_iter()
        .chain(words.iter().map(String::as_str));
    let mut process = ask(&format!("exec in {pod}"), pods.exec(pod, command, &params)).await?;
    let (Some(mut stdin), Some(stdout), Some(stderr), Some(status)) = (
        process.stdin(),
        process.stdout(),
        process.stderr(),
        process.take_status(),
    ) else {
        unreachable!("all four were asked for");
    };
    let (mut stdout, mut stderr) = (Lines::new(stdout), Lines::new(stderr));
    let mut pings = interval(PING_INTERVAL);
    pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut clock, mut error) = (Clock::default(), None);
    let (mut is_ready, mut is_stopping, mut is_slow) = (false, false, false);
    // Counted in ticks, so that the time for which we were held up is not laid to the node.
    let mut silence = Duration::ZERO;
    let began = Instant::now();
    while stdout.is_open || stderr.is_open {
        let mut to_say = None;
        tokio::select! {
            // The clock's line comes before the first record.
            biased;
            _ = pings.tick() => {
                silence = began.elapsed().min(silence + PING_INTERVAL);
                to_say = (is_ready && !is_stopping).then(ping);
            }
            () = until_set(&mut stop), if !is_stopping => {
                is_stopping = true;
                to_say = Some(format!("{STOP}\n"));
            }
            lines = stderr.read(), if stderr.is_open => {
                silence = Duration::ZERO;
                for line in String::from_utf8_lossy(&lines).lines() {
                    let ahead = clock.ahead;
                    match Said::parse(line) {
                        Said::Ready if !is_ready => (is_ready, to_say) = (true, Some(ping())),
                        Said::Pong(sent, theirs) => clock.observe(sent, theirs, Timestamp::now()),
                        Said::Warning(text) => output(Output::Warning(quote(text))).await,
                        Said::Error(text) => error = Some(text.to_owned()),
                        Said::Ready | Said::Other => log::debug!("{pod}: {}", quote(line)),
                    }
                    if clock.ahead != ahead {
                        output(Output::Clock(clock.ahead)).await;
                    }
                }
            }
            lines = stdout.read(), if stdout.is_open => {
                silence = Duration::ZERO;
                if !lines.is_empty() {
                    output(Output::Stdout(lines)).await;
                }
            }
        }
        if let Some(line) = to_say {
            // The pipe fills only if the connection has long been stuck, which the silence shows.
            let _ = timeout(Duration::ZERO, stdin.write_all(line.as_bytes())).await;
        }
        if silence >= LONGEST_SILENCE {
            return Err(Trouble::passing(format!(
                "it has not answered for {} s",
                silence.as_secs()
            )));
        }
        if is_slow != (silence >= SLOW) {
            is_slow = !is_slow;
            output(Output::Slow(is_slow)).await;
        }
    }
    Ok(Exit {
        code: exit_code(status.await)?,
        error,
    })
}

pub async fn until_set(stop: &mut watch::Receiver<bool>) {
    let _ = stop.wait_for(|&is_set| is_set).await;
}

fn ping() -> String {
    format!("{PING}{}\n", Timestamp::now())
}

/// A line of stderr.
enum Said<'a> {
    Ready,
    Pong(Timestamp, Timestamp),
    Warning(&'a str),
    Error(&'a str),
    Other,
}

impl<'a> Said<'a> {
    fn parse(line: &'a str) -> Self {
        let pong = || {
            let (sent, theirs) = line.strip_prefix(PONG)?.split_once(' ')?;
            Some(Self::Pong(sent.parse().ok()?, theirs.parse().ok()?))
        };
        match line
            .strip_prefix(STATUS_PREFIX)
            .and_then(|rest| rest.split_once(": "))
        {
            Some(("warning", text)) => Self::Warning(text),
            Some(("error", text)) => Self::Error(text),
            _ if line == READY => Self::Ready,
            _ => pong().unwrap_or(Self::Other),
        }
    }
}

fn exit_code(status: Option<Status>) -> Result<u8, Trouble> {
    let status = status.ok_or_else(|| Trouble::passing("the connection to it was lost".into()))?;
    if status.status.as_deref() == Some("Success") {
        return Ok(0);
    }
    let causes = status.details.and_then(|details| details.causes);
    let mut causes = causes.into_iter().flatten();
    let code = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"));
    code.and_then(|cause| cause.message?.parse().ok())
        .ok_or_else(|| {
            let said = quote(&status.message.unwrap_or_default());
            Trouble::passing(format!("cannot run dnsdrop in its pod: {said}"))
        })
}

/// Reads whole lines, in bounded memory.
struct Lines<R> {
    reader: R,
    partial: Vec<u8>,
    is_open: bool,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    fn new(reader: R) -> Self {
        Self {
            reader,
            partial: Vec::new(),
            is_open: true,
        }
    }

    /// Those that one read completes, which may be none. It can be cancelled without loss.
    async fn read(&mut self) -> Vec<u8> {
        let old = self.partial.len();
        self.partial.reserve(PIPE_BYTES);
        if !matches!(self.reader.read_buf(&mut self.partial).await, Ok(1..)) {
            self.is_open = false;
            return std::mem::take(&mut self.partial);
        }
        let Some(last) = memchr::memrchr(b'\n', &self.partial[old..]) else {
            self.partial.truncate(LONGEST_LINE);
            return Vec::new();
        };
        self.partial.drain(..=old + last).as_slice().to_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_endless_line_is_cut_and_the_next_is_whole() {
        let endless = tokio::io::repeat(b'x').take(20 << 20);
        let mut lines = Lines::new(endless.chain(&b"\nnext\nlast"[..]));
        let mut all = Vec::new();
        while lines.is_open {
            all.extend(lines.read().await);
        }
        assert_eq!(&all[LONGEST_LINE..], b"\nnext\nlast");
    }
}
