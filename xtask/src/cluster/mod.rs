//! A cluster of two guests with real kubelets, under a real control plane in a private network
//! namespace. That namespace also routes between the guests, and so is where their overlay is cut.

mod node;
mod story;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, anyhow, ensure};
use dnsdrop_tests::Lab;
use dnsdrop_tests::kubernetes::ControlPlane;
use serde_json::Value;

use self::node::{NODES, Remote};
use crate::guest::{self, Kernel, Machine, Series};
use crate::shell::{Run, as_root, cache_dir, root};
use crate::{dist, release, setup};

#[derive(clap::Args)]
pub struct Args {
    /// Try this binary instead of a fresh release build
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Only these parts
    #[arg(value_enum)]
    parts: Vec<story::Part>,
    /// Give up after this many seconds
    #[arg(long, default_value_t = guest::TIMEOUT.as_secs())]
    timeout: u64,
    /// What each guest runs: its place among the nodes, and the control plane's folder.
    #[arg(long, hide = true, num_args = 2)]
    be_node: Vec<String>,
}

pub fn run_as_root(binary: &Path) -> Result<()> {
    as_root("env")
        .arg(format!("PATH={}:/usr/sbin:/sbin", env::var("PATH")?))
        .arg(format!(
            "XDG_CACHE_HOME={}",
            cache_dir().with_file_name("").display()
        ))
        .arg(env::current_exe()?)
        .args(["cluster", "--binary"])
        .arg(binary)
        .run()
}

pub fn run(args: &Args) -> Result<()> {
    if let [index, folder] = &args.be_node[..] {
        return node::serve(index.parse()?, folder);
    }
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the cluster needs root: run `cargo xtask test --only cluster`"
    );
    setup::for_tests()?;
    let (kernel, podman) = (Kernel::get(Series::V6_12)?, setup::real_programs()?);
    let binary = fs::canonicalize(args.binary.clone().map_or_else(release::build, Ok)?)?;

    let lab = Lab::new();
    let image = lab.path("image.tar");
    dist::image::write_for_tests(&binary, &image)?;
    let flags = "--kubelet-preferred-address-types InternalIP --disable-admission-plugins TaintNodesByCondition";
    let mut plane = ControlPlane::start_with(&lab, flags);
    plane.start_these_controllers(
        "deployment,replicaset,daemonset,endpointslice,serviceaccount,root-ca-cert-publisher",
    );
    plane
        .request("DELETE", "/api/v1/nodes/node1", &Value::Null)
        .map_err(|error| anyhow!(error))?;
    NODES.iter().for_each(|node| node.plug_into(&plane.node));

    let (router, folder, xtask) = (plane.node.clone(), lab.path(""), env::current_exe()?);
    let boot = |index: usize| {
        let node = &NODES[index];
        let command = [
            "env".to_owned(),
            format!("DNSDROP_IMAGE={}", image.display()),
            xtask.display().to_string(),
            "cluster".into(),
            "--be-node".into(),
            index.to_string(),
            folder.display().to_string(),
        ];
        let machine = Machine {
            kernel: &kernel,
            systemd: false,
            layer: (index == 0).then_some(&podman),
            timeout: Duration::from_secs(args.timeout),
            prefix: &format!("[{}] ", node.name),
        };
        router.enter(|| machine.run_on_tap(root(), &command, node.name))
    };
    thread::scope(|scope| {
        let guests = [0, 1].map(|index| scope.spawn(move || boot(index)));
        // Dropping these ends the guests, also when a part fails.
        let remotes = [0, 1].map(|index| Remote::new(&NODES[index], &router, &guests[index]));
        story::tell(&plane, &remotes, &binary, &args.parts);
        drop(remotes);
        guests.into_iter().try_for_each(|guest| {
            guest
                .join()
                .map_err(|_| anyhow!("a guest's thread panicked"))?
        })
    })
}
