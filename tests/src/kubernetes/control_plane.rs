//! etcd, the API server, controllers, the scheduler, kube-proxy and CoreDNS, inside one lab node.
//! There is no kubelet, so [`ControlPlane::run_pod`] does its part.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::{Daemon, Host, Lab, Node, wait_until};

pub const API_SERVER: &str = "https://198.51.100.1:6443";

pub struct ControlPlane<'a> {
    lab: &'a Lab,
    pub node: Node<'a>,
    api_server: Option<Daemon>,
    others: Vec<Daemon>,
}

impl<'a> ControlPlane<'a> {
    /// Starts etcd and the API server, and registers the node as `node1`.
    pub fn start(lab: &'a Lab) -> Self {
        let node = Node::new(lab);
        node.uplink();
        let mut plane = Self {
            lab,
            node,
            api_server: None,
            others: Vec::new(),
        };
        plane.sh(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ca \
                 -keyout ca.key -out ca.crt
             openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=api \
                 -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE \
                 -addext subjectAltName=IP:198.51.100.1,IP:10.233.0.1 -keyout api.key -out api.crt
             printf 'admin,admin,1,system:masters\\nnobody,nobody,2\\n' >tokens",
        );
        plane.kubeconfig("admin", "admin");
        let etcd = plane.daemon(
            &plane.node,
            "etcd --data-dir etcd --heartbeat-interval 20 --election-timeout 100",
        );
        plane.others.push(etcd);
        plane.start_api_server();
        plane.create(
            "nodes",
            json!({
                "metadata": {"name": "node1"},
                "status": {
                    "addresses": [{"type": "InternalIP", "address": "198.51.100.1"}],
                    "capacity": {"cpu": "2", "memory": "4Gi", "pods": "110"},
                },
            }),
        );
        plane
    }

    /// Returns once it is ready.
    pub fn start_api_server(&mut self) {
        let command = "kube-apiserver --etcd-servers http://127.0.0.1:2379 \
            --advertise-address 198.51.100.1 --service-cluster-ip-range 10.233.0.0/18 \
            --token-auth-file tokens --authorization-mode RBAC --allow-privileged \
            --tls-cert-file api.crt --tls-private-key-file api.key \
            --service-account-issuer https://kubernetes.default.svc \
            --service-account-key-file api.crt --service-account-signing-key-file api.key \
            --disable-admission-plugins ServiceAccount,TaintNodesByCondition";
        self.api_server = Some(self.daemon(&self.node, command));
        for path in [
            "/livez",
            "/readyz",
            "/api/v1/namespaces/default/services/kubernetes",
        ] {
            wait_until(&format!("the API server serves {path}"), || {
                self.request("GET", path, &Value::Null).is_ok()
            });
        }
    }

    pub fn kill_api_server(&mut self) {
        self.api_server = None;
    }

    /// The scheduler, and the controllers that make pods from Deployments and endpoints from pods.
    pub fn start_controllers(&mut self) {
        for program in [
            "kube-scheduler",
            "kube-controller-manager --controllers deployment,replicaset,endpointslice",
        ] {
            let command =
                format!("{program} --kubeconfig admin.conf --leader-elect=false --secure-port 0");
            self.others.push(self.daemon(&self.node, &command));
        }
    }

    /// `mode` is `iptables` or `nftables`.
    pub fn start_proxy(&mut self, mode: &str) {
        // The zeros keep it away from settings that are machine-wide.
        let command = format!(
            "kube-proxy --kubeconfig admin.conf --hostname-override node1 --proxy-mode {mode} \
             --cluster-cidr 10.233.64.0/18 --oom-score-adj 0 --conntrack-max-per-core 0 \
             --conntrack-min 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0"
        );
        self.others.push(self.daemon(&self.node, &command));
    }

    /// A real CoreDNS for `cluster.local`, in `pod`.
    pub fn coredns(&self, pod: &Host) -> Daemon {
        let corefile = ".:53 {\n kubernetes cluster.local {\n  kubeconfig admin.conf lab\n }\n}\n";
        fs::write(self.lab.path("Corefile"), corefile).unwrap();
        self.daemon(pod, "coredns -conf Corefile")
    }

    /// Does a kubelet's work for a pod that the API returned: a cgroup, a network namespace at
    /// 10.233.64.`number` unless it is on the host's, and its status. It makes no log folder, so
    /// only the API server can name the pod.
    pub fn run_pod(&self, pod: &Value, number: u8) -> Host {
        let text = |field: &str| pod["metadata"][field].as_str().unwrap();
        let (host, ip) = if pod["spec"]["hostNetwork"] == true {
            (self.node.clone(), "198.51.100.1".to_owned())
        } else {
            let host = self.lab.host(text("name"));
            self.node.attach(&host, number);
            (host, format!("10.233.64.{number}"))
        };
        let cgroup = format!("kubepods/besteffort/pod{}/{number:064x}", text("uid"));
        let roots = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"].map(Path::new);
        let root = roots
            .iter()
            .find(|root| root.join("cgroup.controllers").exists());
        let host = self.lab.container_in(&host, root.unwrap(), &cgroup);
        self.report_running(pod, &ip);
        host
    }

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
        let mut curl = self.command(&self.node, "curl");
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
            self.lab.path("bulk"),
            requests.collect::<Vec<_>>().join("next\n"),
        )
        .unwrap();
        self.sh(
            "curl -sS --no-progress-meter --fail-early --parallel --parallel-max 8 --config bulk",
        );
    }

    /// Installs the chart, and returns a token of its service account.
    pub fn install_chart(&self) -> String {
        self.sh(&format!(
            "helm install dnsdrop {} -n kube-system",
            super::deploy("chart").display()
        ));
        let path = "namespaces/kube-system/serviceaccounts/dnsdrop/token";
        let granted = self.create(path, json!({"spec": {}}));
        granted["status"]["token"].as_str().unwrap().to_owned()
    }

    /// Writes `NAME.conf`. The token `nobody` is valid but has no rights.
    pub fn kubeconfig(&self, name: &str, token: &str) -> PathBuf {
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": API_SERVER, "certificate-authority": "ca.crt"}}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        });
        let path = self.lab.path(&format!("{name}.conf"));
        fs::write(&path, config.to_string()).unwrap();
        path
    }

    /// Runs a script on the node, where kubectl and helm are the administrator's.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self
            .command(&self.node, "sh")
            .args(["-ec", script])
            .output()
            .unwrap();
        let printed =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{script}\n{printed}");
        printed
    }

    fn command(&self, host: &Host, program: &str) -> Command {
        let mut command = host.command(program);
        command
            .current_dir(self.lab.path(""))
            .env_clear()
            .env("PATH", super::path())
            .env("HOME", self.lab.path(""))
            .env("KUBECONFIG", self.lab.path("admin.conf"));
        command
    }

    fn daemon(&self, host: &Host, command_line: &str) -> Daemon {
        let program = command_line.split(' ').next().unwrap();
        let script = format!("exec {command_line} >>{program}.log 2>&1");
        Daemon::start(self.command(host, "sh").args(["-c", &script]))
    }
}

fn content_type(method: &str) -> &'static str {
    match method {
        "PATCH" => "Content-Type: application/merge-patch+json",
        _ => "Content-Type: application/json",
    }
}

impl Drop for ControlPlane<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            super::print_ends(&format!("{}/*.log", self.lab.path("").display()));
        }
    }
}
