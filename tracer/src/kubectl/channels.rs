//! The streams of a command in a pod: one WebSocket, whose messages begin with a channel's number.
//!
//! `kube`'s own reader zeroes 128 KiB for each read, which for hundreds of nodes is most of our
//! memory and a good part of a core.

use futures_util::{Sink, SinkExt, Stream, StreamExt, future};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::Api;
use kube::api::AttachParams;
use kube::core::Request;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::tracers::CONTAINER;

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const READ_BYTES: usize = 16 << 10;
/// Of a record, and of a status line. A longer line is cut, and so reads as damaged.
const LONGEST_LINE: usize = 256 << 10;

pub enum Heard {
    /// The whole lines that a message completes, which may be none.
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// How the command ended, unless the connection did so first.
    End(Option<Box<Status>>),
}

/// Starts `command` in the tracer's container. Gives its stdin, and what it says.
pub async fn open(
    pods: &Api<Pod>,
    pod: &str,
    command: Vec<String>,
) -> kube::Result<(impl Sink<String> + use<>, impl Stream<Item = Heard> + use<>)> {
    let params = AttachParams::default().container(CONTAINER).stdin(true);
    let request = Request::new(pods.resource_url())
        .exec(pod, command, &params)
        .map_err(kube::Error::BuildRequest)?;
    let connection = pods.clone().into_client().connect(request).await?;
    let (unread, config) = (
        connection.into_stream().into_inner(),
        WebSocketConfig::default().read_buffer_size(READ_BYTES),
    );
    let socket = WebSocketStream::from_raw_socket(unread, Role::Client, Some(config)).await;
    let (sink, messages) = socket.split();
    let stdin = sink.with(|text: String| {
        future::ok::<_, Error>(Message::binary([&[STDIN], text.as_bytes()].concat()))
    });
    Ok((stdin, hear(messages)))
}

fn hear(messages: impl Stream<Item = Result<Message, Error>>) -> impl Stream<Item = Heard> {
    let (mut stdout, mut stderr) = (Lines::default(), Lines::default());
    let until_lost = messages.chain(futures_util::stream::iter([Err(Error::ConnectionClosed)]));
    until_lost.flat_map(move |message| {
        let end = |stdout: &mut Lines, stderr: &mut Lines, status| {
            let last = [Heard::Stdout(stdout.rest()), Heard::Stderr(stderr.rest())];
            last.into_iter().chain([Heard::End(status)]).collect()
        };
        futures_util::stream::iter(match message {
            Ok(Message::Binary(bytes)) => match &bytes[..] {
                [STDOUT, data @ ..] => vec![Heard::Stdout(stdout.add(data))],
                [STDERR, data @ ..] => vec![Heard::Stderr(stderr.add(data))],
                // Each channel opens with an empty message.
                [STATUS, json @ ..] if !json.is_empty() => {
                    end(&mut stdout, &mut stderr, serde_json::from_slice(json).ok())
                }
                _ => Vec::new(),
            },
            Ok(_) => Vec::new(),
            Err(_) => end(&mut stdout, &mut stderr, None),
        })
    })
}

/// Puts lines together, in bounded memory.
#[derive(Default)]
struct Lines {
    partial: Vec<u8>,
}

impl Lines {
    fn add(&mut self, data: &[u8]) -> Vec<u8> {
        let end = memchr::memrchr(b'\n', data).map_or(0, |last| last + 1);
        let whole = match end {
            0 => Vec::new(),
            _ => [&self.rest(), &data[..end]].concat(),
        };
        let room = LONGEST_LINE - self.partial.len();
        self.partial.extend(data[end..].iter().take(room));
        whole
    }

    fn rest(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.partial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_endless_line_is_cut_and_the_next_is_whole() {
        let endless = std::iter::repeat_n(vec![b'x'; 30_000], 700);
        let messages = endless
            .chain([b"\nne".to_vec(), b"xt\nlast".to_vec()])
            .map(|data| Ok(Message::binary([vec![STDOUT], data].concat())));
        let heard: Vec<_> = hear(futures_util::stream::iter(messages)).collect().await;
        assert!(matches!(heard.last(), Some(Heard::End(None))));
        let stdout = heard.into_iter().flat_map(|heard| match heard {
            Heard::Stdout(lines) => lines,
            _ => Vec::new(),
        });
        assert_eq!(&Vec::from_iter(stdout)[LONGEST_LINE..], b"\nnext\nlast");
    }
}
