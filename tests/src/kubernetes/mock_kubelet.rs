//! Stands in for the kubelets of a [`ControlPlane`](super::ControlPlane), where a real one cannot
//! run: it reports dnsdrop's pods as running, and serves the API server's `exec` requests.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use tungstenite::handshake::server::{Request, Response};
use tungstenite::{Message, WebSocket};

use super::Admin;

const TURN: Duration = Duration::from_millis(20);
const PORT: u16 = 10250;

pub struct MockKubelet {
    is_done: Arc<AtomicBool>,
}

impl MockKubelet {
    /// Without the first, the API server would turn WebSocket into SPDY.
    pub const API_SERVER_FLAGS: &str = "--feature-gates TranslateStreamCloseWebsocketRequests=false \
        --disable-admission-plugins ServiceAccount,TaintNodesByCondition";
    /// A pod of this image never starts.
    pub const MISSING_IMAGE: &str = "localhost/missing:1";

    /// Each `exec` gets a thread, which calls `serve`.
    pub fn start(admin: &Admin, serve: impl Fn(Exec) + Send + Sync + 'static) -> Self {
        let certificate = CertificateDer::from_pem_file(admin.folder.join("api.crt")).unwrap();
        let key = PrivateKeyDer::from_pem_file(admin.folder.join("api.key")).unwrap();
        #[expect(deprecated, reason = "it is the provider that the product has")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder
                    .with_no_client_auth()
                    .with_single_cert(vec![certificate], key)
            });
        let (tls, serve) = (Arc::new(tls.unwrap()), Arc::new(serve));
        let listener = admin
            .host
            .enter(|| TcpListener::bind(("198.51.100.1", PORT)).unwrap());
        listener.set_nonblocking(true).unwrap();
        let mock = Self {
            is_done: Arc::default(),
        };
        mock.repeat(TURN, move || {
            while let Ok((stream, _)) = listener.accept() {
                let (tls, serve) = (Arc::clone(&tls), Arc::clone(&serve));
                thread::spawn(move || Exec::accept(stream, tls).map(&*serve));
            }
        });
        let admin = admin.clone();
        mock.repeat(10 * TURN, move || start_pods(&admin));
        mock
    }

    /// The node object of a Linux node that this mock serves, and whose own address is `address`.
    pub fn node(name: &str, address: &str) -> Value {
        json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/os": "linux"}},
            "status": {
                // The API server calls the first.
                "addresses": [{"type": "Hostname", "address": "198.51.100.1"}, {"type": "InternalIP", "address": address}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": PORT}},
                "capacity": {"cpu": "2", "memory": "4Gi", "pods": "110"},
            },
        })
    }

    fn repeat(&self, pause: Duration, mut work: impl FnMut() + Send + 'static) {
        let is_done = Arc::clone(&self.is_done);
        thread::spawn(move || {
            while !is_done.load(Ordering::Relaxed) {
                work();
                thread::sleep(pause);
            }
        });
    }
}

impl Drop for MockKubelet {
    fn drop(&mut self) {
        self.is_done.store(true, Ordering::Relaxed);
    }
}

fn start_pods(admin: &Admin) {
    let pending = "/api/v1/pods?labelSelector=app.kubernetes.io/name&fieldSelector=status.phase=Pending,spec.nodeName!=";
    let pods = admin
        .request("GET", pending, &Value::Null)
        .unwrap_or_default();
    for pod in pods["items"].as_array().into_iter().flatten() {
        let image = &pod["spec"]["containers"][0]["image"];
        let (phase, state) = match image.as_str() {
            Some(MockKubelet::MISSING_IMAGE) => (
                "Pending",
                json!({"waiting": {"reason": "ImagePullBackOff"}}),
            ),
            _ => ("Running", json!({"running": {}})),
        };
        let container = json!({"name": "dnsdrop", "image": image, "state": state});
        let text = |field: &str| pod["metadata"][field].as_str().unwrap();
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}/status",
            text("namespace"),
            text("name")
        );
        // It may have been deleted meanwhile.
        let _ = admin.request(
            "PATCH",
            &path,
            &json!({"status": {"phase": phase, "containerStatuses": [container]}}),
        );
    }
}

/// One `exec`, in the protocol `v4.channel.k8s.io`.
pub struct Exec {
    pub pod: String,
    pub command: Vec<String>,
    socket: WebSocket<StreamOwned<ServerConnection, TcpStream>>,
}

impl Exec {
    pub const STDOUT: u8 = 1;
    pub const STDERR: u8 = 2;
    const STATUS: u8 = 3;

    fn accept(stream: TcpStream, tls: Arc<ServerConfig>) -> Option<Self> {
        let mut target = String::new();
        let agree = |request: &Request, mut response: Response| {
            target = request.uri().to_string();
            response.headers_mut().insert(
                "Sec-WebSocket-Protocol",
                "v4.channel.k8s.io".parse().unwrap(),
            );
            Ok(response)
        };
        let stream = StreamOwned::new(ServerConnection::new(tls).unwrap(), stream);
        let socket = tungstenite::accept_hdr(stream, agree).ok()?;
        socket.get_ref().sock.set_read_timeout(Some(TURN)).ok()?;
        let (path, query) = target.split_once('?')?;
        let words =
            url::form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| name == "command");
        Some(Self {
            // /exec/NAMESPACE/POD/CONTAINER
            pod: path.rsplit('/').nth(1)?.to_owned(),
            command: words.map(|(_, word)| word.into_owned()).collect(),
            socket,
        })
    }

    /// False if the connection has gone.
    pub fn send(&mut self, channel: u8, bytes: &[u8]) -> bool {
        self.socket
            .send(Message::binary([&[channel], bytes].concat()))
            .is_ok()
    }

    /// Waits a moment for some stdin. `None` if the connection has gone.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        match self.socket.read() {
            Ok(Message::Binary(bytes)) => Some(bytes.get(1..)?.to_vec()),
            Ok(Message::Close(_)) => None,
            Ok(_) => Some(Vec::new()),
            Err(tungstenite::Error::Io(error))
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                Some(Vec::new())
            }
            Err(_) => None,
        }
    }

    pub fn exit(mut self, code: i32) {
        let causes = json!([{"reason": "ExitCode", "message": code.to_string()}]);
        let status = match code {
            0 => json!({"status": "Success"}),
            _ => {
                json!({"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}})
            }
        };
        self.send(Self::STATUS, status.to_string().as_bytes());
        let _ = self.socket.close(None);
        while self.receive().is_some() {}
    }

    /// Connects it to a process, and returns when that has ended. As a container runtime does, it
    /// only closes the process's stdin when the connection goes. `is_cut` makes it go.
    pub fn run(self, command: &mut Command, is_cut: impl Fn() -> bool) {
        let piped = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        let (sender, printed) = mpsc::channel();
        let pipes: [(u8, Box<dyn Read + Send>); 2] = [
            (Self::STDOUT, Box::new(child.stdout.take().unwrap())),
            (Self::STDERR, Box::new(child.stderr.take().unwrap())),
        ];
        for (channel, mut pipe) in pipes {
            let sender = sender.clone();
            thread::spawn(move || {
                let mut buffer = [0; 32 << 10];
                while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                    let _ = sender.send((channel, buffer[..length].to_vec()));
                }
            });
        }
        drop(sender);
        let (mut exec, mut stdin) = (Some(self), child.stdin.take().unwrap());
        while let Some(open) = &mut exec {
            match printed.try_recv() {
                Ok((channel, bytes)) => drop(open.send(channel, &bytes)),
                Err(mpsc::TryRecvError::Disconnected) => break,
                Err(mpsc::TryRecvError::Empty) => match open.receive().filter(|_| !is_cut()) {
                    Some(bytes) => drop(stdin.write_all(&bytes)),
                    None => exec = None,
                },
            }
        }
        let stdin = exec.is_some().then_some(stdin);
        let status = child.wait().unwrap();
        drop(stdin);
        if let Some(exec) = exec {
            exec.exit(
                status
                    .code()
                    .unwrap_or_else(|| 128 + status.signal().unwrap()),
            );
        }
    }
}
