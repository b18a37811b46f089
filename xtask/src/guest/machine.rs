//! Runs one command under another kernel, in QEMU.
//!
//! The guest has no link to this machine's network. It sees this machine's files under a throw-away overlay, so the
//! same binaries and tools run there, and it can change nothing here but its job folder.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};

use super::kernel::Kernel;
use crate::release::Arch;
use crate::shell::{Run, cache_dir};

pub struct Machine<'a> {
    pub kernel: &'a Kernel,
    /// Whether PID 1 is systemd.
    pub systemd: bool,
    /// A tree to lay over the root, so that its programs appear to be installed.
    pub layer: Option<&'a Path>,
    pub timeout: Duration,
    /// Put before each line of its output, to tell it from a guest that runs beside it.
    pub prefix: &'a str,
}

impl Machine<'_> {
    /// Runs `command` as root in `folder`, passing its output on. Fails unless it ends with 0.
    pub fn run(&self, folder: &Path, command: &[String]) -> Result<()> {
        self.boot(folder, command, "none")
    }

    /// The same with one network card, on a tap device in the calling thread's network namespace.
    pub fn run_on_tap(&self, folder: &Path, command: &[String], tap: &str) -> Result<()> {
        let card = format!("tap,ifname={tap},script=no,downscript=no,model=virtio-net-pci");
        self.boot(folder, command, &card)
    }

    fn boot(&self, folder: &Path, command: &[String], card: &str) -> Result<()> {
        let work = tempfile::tempdir()?;
        let job = work.path().join("job");
        fs::create_dir(&job)?;
        fs::write(job.join("run"), job_script(folder, command))?;
        File::create(job.join("output"))?;
        self.write_initramfs(work.path())?;

        let mut qemu = self
            .qemu(work.path())
            .args(["-nic", card])
            .spawn()
            .context("cannot start QEMU")?;
        let ended = self.follow(&mut qemu, &job.join("output"));
        if ended.is_err() {
            qemu.kill()?;
            qemu.wait()?;
        }
        let status =
            ended.and_then(|()| fs::read_to_string(job.join("status")).context("the guest died"));
        let status = status.inspect_err(|_| print_console_end(work.path()))?;
        let status = status.trim();
        ensure!(status == "0", "the guest's command ended with {status}");
        Ok(())
    }

    fn write_initramfs(&self, work: &Path) -> Result<()> {
        let tree = work.join("initramfs");
        for folder in ["bin", "dev", "modules"] {
            fs::create_dir_all(tree.join(folder))?;
        }
        let programs = self
            .layer
            .filter(|_| self.kernel.arch != Arch::NATIVE)
            .unwrap_or(Path::new("/"));
        fs::copy(programs.join("usr/bin/busybox"), tree.join("bin/busybox"))?;
        let root_modules = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];
        self.kernel
            .copy_modules(&root_modules, &tree.join("modules"))?;
        let modules = quote(&self.kernel.modules().to_string_lossy());
        let init = if self.systemd { "systemd" } else { "none" };
        fs::write(
            tree.join("settings"),
            format!(
                "MODULES={modules} INIT={init} LAYER={}\n",
                self.layer.is_some()
            ),
        )?;
        fs::write(tree.join("init"), include_str!("init.sh"))?;
        fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
        Command::new("sh")
            .current_dir(tree)
            .args(["-c", "find . | cpio --create --format=newc --quiet"])
            .stdout(File::create(work.join("initramfs.cpio"))?)
            .run()
    }

    fn qemu(&self, work: &Path) -> Command {
        let (cpu, console): (&[_], _) = match self.kernel.arch {
            Arch::Amd64 => (&["-cpu", "qemu64"], "ttyS0"),
            Arch::Arm64 => (&["-machine", "virt", "-cpu", "cortex-a57"], "ttyAMA0"),
        };
        let mut qemu = Command::new(format!("qemu-system-{}", self.kernel.arch.machine()));
        qemu.current_dir(work)
            .stdin(Stdio::null())
            // Emulation behaves the same everywhere; nested KVM can hang.
            // With a thread for each CPU, QEMU 7.2 now and then runs a breakpoint that the kernel
            // has already removed while switching a tracepoint, and the guest panics in `int3`.
            .args(["-accel", "tcg,thread=single"])
            .args(cpu)
            .args(["-smp", "2", "-m", "2048"])
            .args(["-nodefaults", "-display", "none"])
            .args(["-no-reboot", "-serial", "file:console"])
            .args(["-initrd", "initramfs.cpio", "-kernel"])
            .arg(self.kernel.image())
            .arg("-append")
            .arg(format!(
                "console={console} quiet panic=-1 mitigations=off no_timer_check cryptomgr.notests"
            ))
            .arg("-virtfs")
            .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
            .args([
                "-virtfs",
                "local,path=job,mount_tag=job,security_model=none",
            ]);
        if let Some(layer) = self.layer {
            // QEMU reads a doubled comma as a comma.
            let path = layer.to_string_lossy().replace(',', ",,");
            qemu.arg("-virtfs").arg(format!(
                "local,path={path},mount_tag=layer,security_model=none,readonly=on"
            ));
        }
        qemu
    }

    /// Copies the job's output to ours until QEMU ends.
    fn follow(&self, qemu: &mut Child, output: &Path) -> Result<()> {
        let mut output = File::open(output)?;
        let (start, mut unsaid) = (Instant::now(), Vec::new());
        loop {
            let (ended, is_late) = (qemu.try_wait()?.is_some(), start.elapsed() > self.timeout);
            output.read_to_end(&mut unsaid)?;
            let whole = match unsaid.iter().rposition(|&byte| byte == b'\n') {
                _ if ended || is_late => unsaid.len(),
                last => last.map_or(0, |at| at + 1),
            };
            for line in String::from_utf8_lossy(unsaid.drain(..whole).as_slice()).lines() {
                println!("{}{line}", self.prefix);
            }
            if ended {
                return Ok(());
            }
            if is_late {
                bail!("the guest was still running after {:?}", self.timeout);
            }
            thread::sleep(Duration::from_millis(100));
        }
    }
}

fn job_script(folder: &Path, command: &[String]) -> String {
    let path = quote(&env::var("PATH").unwrap_or_default());
    let cache = quote(&cache_dir().parent().unwrap_or(folder).to_string_lossy());
    let folder = quote(&folder.to_string_lossy());
    let command: Vec<_> = command.iter().map(|word| quote(word)).collect();
    let command = command.join(" ");
    format!(
        "export HOME=/root PATH={path}:/usr/sbin:/sbin XDG_CACHE_HOME={cache} DNSDROP_GUEST=1\n\
         (modprobe br_netfilter && cd {folder} && exec {command}) </dev/null >>/job/output 2>&1\n\
         echo $? >/job/status\n\
         exec /run/busybox reboot -f\n"
    )
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn print_console_end(work: &Path) {
    let console = fs::read(work.join("console")).unwrap_or_default();
    let console = String::from_utf8_lossy(&console);
    let lines: Vec<_> = console.lines().collect();
    let end = &lines[lines.len().saturating_sub(30)..];
    eprintln!("the guest's console ended with:\n{}", end.join("\n"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shell_gets_each_word_unchanged() {
        let word = "it's $HOME `id` \"x\" \\ *\nnext";
        let script = format!("printf %s {}", quote(word));
        let echoed = Command::new("sh").args(["-c", &script]).read().unwrap();
        assert_eq!(echoed, word);
    }
}
