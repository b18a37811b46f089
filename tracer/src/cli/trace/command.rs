//! The command that `trace -- COMMAND` runs.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::kernel::clock;
use crate::node::processes::{self, ResolvConf};
use crate::pods::LocalPods;

/// A pod's network, and its `resolv.conf` if that could be read.
pub struct PodView {
    netns: File,
    resolv_conf: Option<ResolvConf>,
}

impl PodView {
    pub fn find(pods: &LocalPods, namespace: &str, name: &str) -> Result<Self> {
        let pids = pods.processes(namespace, name);
        ensure!(
            !pids.is_empty(),
            "no pod {namespace}/{name} runs on this node: give its whole name, as in `kubectl get pods -o wide`"
        );
        let netns = pids
            .iter()
            .find_map(|&pid| File::open(processes::netns_path(pid)).ok());
        // The newest first: the sandbox, which comes first, may have none.
        let resolv_conf = pids.iter().rev().find_map(|&pid| ResolvConf::of(pid));
        if resolv_conf.is_none() {
            log::warn!(
                "{namespace}/{name} has no readable /etc/resolv.conf, so the command gets this node's"
            );
        }
        Ok(Self {
            netns: netns.with_context(|| {
                format!("cannot open the network namespace of {namespace}/{name}")
            })?,
            resolv_conf,
        })
    }
}

pub struct Running {
    child: Child,
    /// When it was seen to have ended.
    pub ended: Option<u64>,
}

impl Running {
    pub fn start(words: &[OsString], pod: Option<PodView>) -> Result<Self> {
        let mut command = Command::new(&words[0]);
        // Standard output is the records'.
        command
            .args(&words[1..])
            .stdout(std::io::stderr().as_fd().try_clone_to_owned()?);
        // A file of another mount namespace cannot be bound, so the command gets a copy.
        let mut copy = None;
        if let Some(PodView { netns, resolv_conf }) = pod {
            if let Some(ResolvConf(text)) = resolv_conf {
                let file = copy.insert(
                    tempfile::NamedTempFile::new().context("cannot copy the pod's resolv.conf")?,
                );
                file.write_all(text.as_bytes())?;
                file.as_file()
                    .set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
            }
            let source = copy.as_ref().map(|file| file.path().to_owned());
            let enter = move || {
                setns(&netns, CloneFlags::CLONE_NEWNET)?;
                let Some(source) = &source else { return Ok(()) };
                unshare(CloneFlags::CLONE_NEWNS)?;
                mount(
                    None::<&str>,
                    "/",
                    None::<&str>,
                    MsFlags::MS_REC | MsFlags::MS_PRIVATE,
                    None::<&str>,
                )?;
                Ok(mount(
                    Some(source),
                    "/etc/resolv.conf",
                    None::<&str>,
                    MsFlags::MS_BIND,
                    None::<&str>,
                )?)
            };
            // SAFETY: the closure makes only system calls, with short paths that nix keeps on the stack.
            unsafe { command.pre_exec(enter) };
        }
        let child = command
            .spawn()
            .with_context(|| format!("cannot run {}", words[0].display()))?;
        Ok(Self { child, ended: None })
    }

    pub fn poll(&mut self) {
        if self.ended.is_none()
            && let Ok(Some(status)) = self.child.try_wait()
        {
            log::debug!("the command ended with {status}");
            self.ended = Some(clock::now());
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.poll();
        if self.ended.is_none() {
            let _ = kill(Pid::from_raw(self.child.id() as i32), Signal::SIGTERM);
        }
    }
}
