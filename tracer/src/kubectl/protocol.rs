//! What the plug-in and its agent on a node say to each other, a line at a time. The command's
//! stdout passes untouched; the plug-in writes to the agent's stdin, and the agent to stderr.

use std::time::Duration;

/// `dnsdrop agent WORDS` runs `dnsdrop WORDS`.
pub const AGENT: &str = "agent";
/// `dnsdrop agent wait` is a temporary pod's own process.
pub const WAIT: &str = "wait";

/// From the agent, first of all. It starts the command once it has answered a ping.
pub const READY: &str = "dnsdrop-agent: ready";
/// From the plug-in, with its time.
pub const PING: &str = "ping ";
/// From the agent, with the ping's time and its own.
pub const PONG: &str = "dnsdrop-agent: pong ";
/// From the plug-in: end the command as Ctrl-C would.
pub const STOP: &str = "stop";

pub const PING_INTERVAL: Duration = Duration::from_secs(2);
/// After this long without a word, each side takes the other for dead.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// A temporary pod ends when no agent in it has had a ping for this long.
pub const LONGEST_IDLE: Duration = Duration::from_secs(90);
