//! What `/proc` says about a process.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::time::{ClockId, clock_gettime};

pub fn all() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn netns_path(pid: u32) -> PathBuf {
    format!("/proc/{pid}/ns/net").into()
}

fn read(pid: u32, file: &str) -> Option<String> {
    fs::read(format!("/proc/{pid}/{file}"))
        .ok()
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

pub fn name(pid: u32) -> Option<String> {
    Some(read(pid, "comm")?.trim_end().to_owned())
}

/// Its cgroup in each hierarchy, the v2 one last, without repeats.
pub fn cgroups(pid: u32) -> Vec<String> {
    let text = read(pid, "cgroup").unwrap_or_default();
    let mut paths: Vec<_> = text
        .lines()
        .filter_map(|line| line.splitn(3, ':').nth(2))
        .map(str::to_owned)
        .collect();
    paths.dedup();
    paths
}

/// When it began, on the monotonic clock, rounded down.
pub fn started(pid: u32) -> Option<u64> {
    const TICK: Duration = Duration::from_millis(10);
    let stat = read(pid, "stat")?;
    let ticks: u64 = stat
        .rsplit_once(')')?
        .1
        .split_whitespace()
        .nth(19)?
        .parse()
        .ok()?;
    let [awake, up] = [ClockId::CLOCK_MONOTONIC, ClockId::CLOCK_BOOTTIME]
        .map(|clock| clock_gettime(clock).map(Duration::from));
    let asleep = up.ok()?.saturating_sub(awake.ok()?);
    Some((ticks * TICK.as_nanos() as u64).saturating_sub(asleep.as_nanos() as u64))
}

/// The inodes of the sockets that it has open.
pub fn sockets(pid: u32) -> impl Iterator<Item = u64> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"));
    descriptors.into_iter().flatten().filter_map(|entry| {
        let target = fs::read_link(entry.ok()?.path()).ok()?;
        let inode = target.to_str()?.strip_prefix("socket:[")?;
        inode.strip_suffix(']')?.parse().ok()
    })
}

/// Whether a signal or a debugger has stopped it.
pub fn is_stopped(pid: u32) -> bool {
    let stat = read(pid, "stat").unwrap_or_default();
    stat.rsplit_once(") ")
        .is_some_and(|(_, rest)| rest.starts_with(['T', 't']))
}

pub fn arguments(pid: u32) -> Vec<String> {
    let line = read(pid, "cmdline").unwrap_or_default();
    line.split_terminator('\0').map(str::to_owned).collect()
}

/// The inode of its mount namespace.
pub fn mount_namespace(pid: u32) -> Option<u32> {
    Some(fs::metadata(format!("/proc/{pid}/ns/mnt")).ok()?.ino() as u32)
}

/// The ids that its sockets get: its filesystem user and group.
pub fn credentials(pid: u32) -> Option<(u32, u32)> {
    let status = read(pid, "status")?;
    let id = |key| {
        let line = status.lines().find_map(|line| line.strip_prefix(key))?;
        line.split_whitespace().last()?.parse().ok()
    };
    Some((id("Uid:")?, id("Gid:")?))
}

/// The start of a file as the process sees it. The file may be a container's to choose, so a link
/// stays inside its root, and a pipe or a device is never opened.
pub fn file(pid: u32, path: &str, longest: u64) -> io::Result<Vec<u8>> {
    let root = File::open(format!("/proc/{pid}/root"))?;
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
    let handle = openat2(&root, path, how)?;
    start_of(&format!("/proc/self/fd/{}", handle.as_raw_fd()), longest)
}

/// The start of the program that it runs.
pub fn executable(pid: u32, longest: u64) -> io::Result<Vec<u8>> {
    start_of(&format!("/proc/{pid}/exe"), longest)
}

/// Its memory map, which names the libraries that it has loaded.
pub fn mappings(pid: u32, longest: u64) -> io::Result<Vec<u8>> {
    start_of(&format!("/proc/{pid}/maps"), longest)
}

fn start_of(path: &str, longest: u64) -> io::Result<Vec<u8>> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(longest).read_to_end(&mut bytes)?;
    Ok(bytes)
}
