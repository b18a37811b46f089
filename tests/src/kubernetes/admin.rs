//! The cluster's administrator, who may work from any thread.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::API_SERVER;
use crate::Host;

#[derive(Clone)]
pub struct Admin {
    /// Where the API server can be reached from.
    pub(super) host: Host,
    /// Has the certificates and kubeconfigs.
    pub(super) folder: PathBuf,
}

impl Admin {
    pub fn report_running(&self, pod: &Value, ip: &str) {
        let ready = json!([{"type": "Ready", "status": "True"}]);
        let status =
            json!({"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": ready});
        self.set_status(pod, status);
    }

    pub fn set_status(&self, pod: &Value, status: Value) {
        let text = |field: &str| pod["metadata"][field].as_str().unwrap();
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}/status",
            text("namespace"),
            text("name")
        );
        self.request("PATCH", &path, &json!({"status": status}))
            .unwrap();
    }

    /// Posts to a collection: a whole path, or one under `/api/v1/`.
    #[track_caller]
    pub fn create(&self, collection: &str, object: Value) -> Value {
        let path = Path::new("/api/v1").join(collection);
        self.request("POST", path.to_str().unwrap(), &object)
            .unwrap()
    }

    /// As the administrator. curl starts much sooner than kubectl.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        let mut curl = self.command(&self.host, "curl");
        curl.args([
            "-sS",
            "--fail-with-body",
            "--max-time",
            "30",
            "--cacert",
            "ca.crt",
        ])
        .args(["-H", "Authorization: Bearer admin", "-X", method])
        .args(["-H", content_type(method)])
        .arg(format!("{API_SERVER}{path}"));
        if !body.is_null() {
            curl.args(["--data", &body.to_string()]);
        }
        let output = curl.output().unwrap();
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into());
        }
        Ok(serde_json::from_slice(&output.stdout).unwrap_or_default())
    }

    /// Makes `count` requests, several at a time. `request` gives each one's path and body.
    pub fn in_bulk(&self, method: &str, count: usize, request: impl Fn(usize) -> (String, Value)) {
        let common = format!(
            "request={method}\ncacert=ca.crt\nfail\noutput=/dev/null\n\
             header=\"Authorization: Bearer admin\"\nheader=\"{}\"\n",
            content_type(method)
        );
        let requests = (0..count).map(request).map(|(path, body)| {
            format!(
                "{common}url={API_SERVER}{path}\ndata={}\n",
                json!(body.to_string())
            )
        });
        fs::write(
            self.folder.join("bulk"),
            requests.collect::<Vec<_>>().join("next\n"),
        )
        .unwrap();
        self.sh(
            "curl -sS --no-progress-meter --fail-early --parallel --parallel-max 8 --config bulk",
        );
    }

    /// Runs a script on the node, where kubectl and helm are the administrator's.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self
            .command(&self.host, "sh")
            .args(["-ec", script])
            .output()
            .unwrap();
        let printed =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{script}\n{printed}");
        printed
    }

    /// With the cached programs, the administrator's kubeconfig and nothing else of our environment.
    pub fn command(&self, host: &Host, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = host.command(program);
        command
            .current_dir(&self.folder)
            .env_clear()
            .env("PATH", super::path())
            .env("HOME", &self.folder)
            .env("KUBECONFIG", self.folder.join("admin.conf"));
        command
    }
}

fn content_type(method: &str) -> &'static str {
    match method {
        "PATCH" => "Content-Type: application/merge-patch+json",
        _ => "Content-Type: application/json",
    }
}
