//! Programs that do nothing, on the hooks that every packet passes: the least that following can cost.

use std::ffi::CStr;
use std::io;

use anyhow::{Context, Result};

const HOOKS: [&CStr; 3] = [
    c"sock_send_length",
    c"net_dev_start_xmit",
    c"netif_receive_skb",
];
const BPF_PROG_LOAD: i32 = 5;
const BPF_RAW_TRACEPOINT_OPEN: i32 = 17;
const BPF_PROG_TYPE_RAW_TRACEPOINT: u64 = 17;
/// `r0 = 0; exit`
static PROGRAM: [u64; 2] = [0xb7, 0x95];

/// Keeps them attached until the process is ended.
pub fn hold() -> Result<()> {
    let kind_and_length = BPF_PROG_TYPE_RAW_TRACEPOINT | (PROGRAM.len() as u64) << 32;
    let (code, licence) = (PROGRAM.as_ptr() as u64, c"GPL".as_ptr() as u64);
    for hook in HOOKS {
        // SAFETY: each is the start of its command's `bpf_attr`, and points only to statics.
        unsafe {
            bpf(BPF_PROG_LOAD, &[kind_and_length, code, licence])
                .and_then(|program| bpf(BPF_RAW_TRACEPOINT_OPEN, &[hook.as_ptr() as u64, program]))
        }
        .with_context(|| format!("cannot attach to {hook:?}"))?;
    }
    println!("watching");
    loop {
        std::thread::park();
    }
}

/// Returns a descriptor.
unsafe fn bpf(command: i32, attributes: &[u64]) -> io::Result<u64> {
    let size = size_of_val(attributes);
    // SAFETY: the caller vouches for the attributes.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size) };
    result.try_into().map_err(|_| io::Error::last_os_error())
}
