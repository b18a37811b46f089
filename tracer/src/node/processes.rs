//! What `/proc` says about a process.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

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

/// Whether it has the socket with this inode open.
pub fn holds_socket(pid: u32, inode: u64) -> bool {
    let wanted = PathBuf::from(format!("socket:[{inode}]"));
    let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten();
    descriptors.any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == wanted))
}

/// The `resolv.conf` that a process sees.
pub struct ResolvConf(pub String);

impl ResolvConf {
    pub fn of(pid: u32) -> Option<Self> {
        use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
        use std::io::Read;
        const LONGEST: u64 = 64 * 1024;
        // The file is the pod's to choose: it may be a link out of its root, a pipe or a device.
        let root = fs::File::open(format!("/proc/{pid}/root")).ok()?;
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT);
        let handle = openat2(&root, "etc/resolv.conf", how).ok()?;
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
        let mut text = String::new();
        if fs::metadata(&path).ok()?.is_file() {
            fs::File::open(&path)
                .ok()?
                .take(LONGEST)
                .read_to_string(&mut text)
                .ok()?;
        }
        Some(Self(text))
    }

    fn values<'a>(&'a self, keywords: &'a [&str]) -> impl Iterator<Item = &'a str> {
        let lines = self.0.lines().map(str::split_whitespace);
        lines
            .filter_map(|mut words| keywords.contains(&words.next()?).then_some(words))
            .flatten()
    }

    pub fn search_domains(&self) -> Vec<String> {
        self.values(&["search", "domain"])
            .map(|domain| domain.trim_end_matches('.').to_ascii_lowercase())
            .collect()
    }

    pub fn nameservers(&self) -> Vec<IpAddr> {
        self.values(&["nameserver"])
            .filter_map(|address| address.parse().ok())
            .collect()
    }
}
