//! Attaching programs. Nothing is pinned, so all of it ends with the process, however that ends.

use std::collections::HashMap;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow};
use aya::programs::{BtfTracePoint, ProgramError};
use aya::{Btf, Ebpf};

use super::sys;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tracepoint {
    pub name: &'static str,
    program: &'static str,
    /// What is lost without it.
    pub purpose: &'static str,
}

impl Tracepoint {
    pub const DROPS: Self = Self {
        name: "kfree_skb",
        program: "on_drop",
        purpose: "dropped packets",
    };
    pub const RECEIVE: Self = Self {
        name: "netif_receive_skb",
        program: "on_receive",
        purpose: "timeouts and DNS errors",
    };
    pub const TRANSMIT: Self = Self {
        name: "net_dev_start_xmit",
        program: "on_transmit",
        purpose: "timeouts and DNS errors",
    };
    pub const NEIGHBOURS: Self = Self {
        name: "neigh_event_send_done",
        program: "on_neighbour_wait",
        purpose: "the sender of a query that waits for ARP",
    };
    pub const SYSCALLS: Self = Self {
        name: "sys_exit",
        program: "on_syscall_exit",
        purpose: "socket errors",
    };
    pub const WIREGUARD: Self = Self {
        name: "consume_skb",
        program: "on_consume",
        purpose: "inbound AllowedIPs refusals",
    };
    const CALIBRATE: Self = Self {
        name: "kfree_skb",
        program: "calibrate",
        purpose: "packet data held in pages",
    };
}

pub struct Hooks {
    pub(super) ebpf: Ebpf,
    loaded: Vec<Tracepoint>,
    /// The hooks that this kernel refused, and why.
    refused: Vec<(Tracepoint, String)>,
    /// How many of those have had their line.
    reported: usize,
    /// Runs skipped by programs that have been unloaded since.
    skipped_before: u64,
}

impl Hooks {
    pub(super) fn new(ebpf: Ebpf) -> Self {
        Self {
            ebpf,
            loaded: Vec::new(),
            refused: Vec::new(),
            reported: 0,
            skipped_before: 0,
        }
    }

    fn program(&mut self, hook: Tracepoint) -> Result<&mut BtfTracePoint> {
        let program = self
            .ebpf
            .program_mut(hook.program)
            .with_context(|| format!("the kernel object lacks {}", hook.program))?;
        Ok(program.try_into()?)
    }

    fn load(&mut self, hook: Tracepoint, btf: &Btf) -> Result<()> {
        verify(self.program(hook)?, hook, btf)?;
        self.loaded.push(hook);
        Ok(())
    }

    /// Verifying is most of start-up, so each program gets a thread. Only drops are essential.
    pub(super) fn load_all(&mut self, hooks: &[Tracepoint], btf: &Btf) -> Result<()> {
        let mut programs: HashMap<_, _> = self.ebpf.programs_mut().collect();
        let results: Vec<_> = std::thread::scope(|scope| {
            let start = |&hook: &Tracepoint| {
                let program = programs.remove(hook.program);
                scope.spawn(move || {
                    verify(
                        program.context("the kernel object lacks it")?.try_into()?,
                        hook,
                        btf,
                    )
                })
            };
            let threads: Vec<_> = hooks.iter().map(start).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("loading does not panic"))
                .collect()
        });
        self.loaded.extend(hooks);
        hooks
            .iter()
            .zip(results)
            .try_for_each(|(&hook, result)| self.settle(hook, result))
    }

    /// A refused hook costs its feature, and the hooks that are of no use without it.
    fn settle(&mut self, hook: Tracepoint, result: Result<()>) -> Result<()> {
        let following = [
            Tracepoint::RECEIVE,
            Tracepoint::TRANSMIT,
            Tracepoint::NEIGHBOURS,
        ];
        match result {
            Err(error) if hook == Tracepoint::DROPS => {
                return Err(error.context("the kernel refused the program for kfree_skb"));
            }
            Err(error) if self.has(hook) && following[..2].contains(&hook) => {
                self.give_up(&following, &error)
            }
            Err(error) if self.has(hook) => self.give_up(&[hook], &error),
            _ => {}
        }
        Ok(())
    }

    fn give_up(&mut self, hooks: &[Tracepoint], error: &anyhow::Error) {
        for &hook in hooks {
            self.unload(hook);
        }
        self.refused.push((hooks[0], format!("{error:#}")));
    }

    fn unload(&mut self, hook: Tracepoint) {
        self.loaded.retain(|loaded| *loaded != hook);
        if let Ok(program) = self.program(hook) {
            let _ = program.unload();
        }
    }

    /// See the `calibrate` program.
    pub(super) fn calibrate(&mut self, word: u64, btf: &Btf) -> Result<()> {
        self.load(Tracepoint::CALIBRATE, btf)?;
        self.program(Tracepoint::CALIBRATE)?.attach()?;
        let (mut writer, reader) = UnixStream::pair()?;
        // The kernel puts whole pages' worth in pages, and the rest in the linear part.
        writer.write_all(&word.to_ne_bytes().repeat((sys::page_size() + 512) / 8))?;
        drop(reader);
        self.unload(Tracepoint::CALIBRATE);
        Ok(())
    }

    /// Starts tracing, in the order of loading: drops first, so that none is taken for a timeout.
    pub fn attach(&mut self) -> Result<()> {
        for hook in self.loaded.clone() {
            if self.has(hook) {
                let attached = self.program(hook)?.attach().map(drop);
                self.settle(hook, attached.map_err(Into::into))?;
            }
        }
        Ok(())
    }

    /// Adds the WireGuard hook once that module is in the kernel: it runs for every packet, so it is
    /// not attached before. True if this call tried to.
    pub fn follow_wireguard(&mut self) -> bool {
        let hook = Tracepoint::WIREGUARD;
        if self.has(hook) || self.refusal(hook).is_some() || !wireguard_is_loaded() {
            return false;
        }
        let attach = |hooks: &mut Self| {
            hooks.load(hook, &Btf::from_sys_fs()?)?;
            anyhow::Ok(hooks.program(hook)?.attach()?)
        };
        if let Err(error) = attach(self) {
            self.give_up(&[hook], &error);
        }
        sys::release_freed_memory();
        true
    }

    pub fn refusal(&self, hook: Tracepoint) -> Option<&str> {
        self.refused
            .iter()
            .find(|(refused, _)| *refused == hook)
            .map(|(_, why)| why.as_str())
    }

    /// Gives each new refusal its one line.
    pub fn report_refusals(&mut self) {
        for (hook, why) in &self.refused[self.reported..] {
            log::warn!(
                "going on without {}: the kernel refused {}: {why}",
                hook.purpose,
                hook.name
            );
        }
        self.reported = self.refused.len();
    }

    pub fn has(&self, hook: Tracepoint) -> bool {
        self.loaded.contains(&hook)
    }

    pub fn names(&self) -> Vec<String> {
        self.loaded
            .iter()
            .map(|hook| hook.name.to_owned())
            .collect()
    }

    /// How many runs of these hooks the kernel has skipped.
    pub fn skipped(&self, among: impl Fn(Tracepoint) -> bool) -> u64 {
        let programs = self
            .loaded
            .iter()
            .filter(|&&hook| among(hook))
            .filter_map(|hook| self.ebpf.program(hook.program));
        programs
            .filter_map(|program| Some(sys::recursion_misses(program.fd().ok()?.as_fd())))
            .sum()
    }

    pub fn all_skipped(&self) -> u64 {
        self.skipped_before + self.skipped(|_| true)
    }

    /// Ends tracing. Lookups stop being begun before they stop being settled.
    pub fn detach(&mut self) {
        self.skipped_before = self.all_skipped();
        for hook in self.loaded.clone().into_iter().rev() {
            self.unload(hook);
        }
    }
}

pub(super) fn wireguard_is_loaded() -> bool {
    std::path::Path::new("/sys/module/wireguard").exists()
}

/// Has the verifier check a program.
fn verify(program: &mut BtfTracePoint, hook: Tracepoint, btf: &Btf) -> Result<()> {
    program.load(hook.name, btf).map_err(|error| match error {
        ProgramError::LoadError {
            io_error,
            verifier_log,
        } => {
            let log = verifier_log.to_string();
            let lines: Vec<_> = log
                .lines()
                .filter(|line| !line.starts_with("subprog "))
                .collect();
            for line in &lines[lines.len().saturating_sub(60)..] {
                log::debug!("{line}");
            }
            anyhow!("{io_error}; -v shows the end of the verifier's log")
        }
        other => other.into(),
    })?;
    let verified = program
        .info()
        .ok()
        .and_then(|info| info.verified_instruction_count());
    log::debug!(
        "{} loaded; {} instructions verified",
        hook.program,
        verified.unwrap_or(0)
    );
    Ok(())
}
