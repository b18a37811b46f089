//! `sys_exit`: what a sender was told, and the sends that fail before any packet exists.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::bpf_probe_read_user;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use tracer_common::{Addr, Errno, Flow, PACKET_BYTES, Place, Slot, TCP, UDP, kind};

use crate::fields::{Regs, Task, Typed, at_most, peek_user};
use crate::output::{self, Context, now};
use crate::parse::Role;
use crate::scratch::{self, Scratch};
use crate::words;
use crate::{fold, report, scope, sender};

const EPERM: i64 = 1;
/// From a prohibit route, and from a blackhole route.
const EACCES: i64 = 13;
const EINVAL: i64 = 22;
/// No source address or port is to be had.
const EADDRNOTAVAIL: i64 = 99;
const ENETUNREACH: i64 = 101;
const EHOSTUNREACH: i64 = 113;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const SOCK_STREAM: u16 = 1;
const SOCK_DGRAM: u16 = 2;

#[btf_tracepoint(function = "sys_exit")]
pub fn on_syscall_exit(context: BtfTracePointContext) -> i32 {
    let errno = context.arg::<i64>(1).wrapping_neg();
    let Some((mark, thread)) = sender::mark() else {
        return 0;
    };
    let Some(regs) = Typed::new(context.arg(0)).map(Regs) else {
        return 0;
    };
    if mark.thread == thread {
        // A drop already stands for this call.
        mark.thread = 0;
        if mark.event != 0 {
            let (syscall, global_pid) = (regs.syscall(), (thread >> 32) as u32);
            let event = Errno {
                kind: kind::ERRNO,
                errno: errno.max(0) as u32,
                time: mark.event,
                syscall,
                global_pid,
            };
            output::send(context.as_ptr(), &event, size_of::<Errno>());
        }
    } else if matches!(
        errno,
        EPERM | EACCES | EINVAL | EADDRNOTAVAIL | ENETUNREACH | EHOSTUNREACH
    ) {
        scratch::with(Slot::Syscall, |scratch| {
            refused(context.as_ptr(), scratch, regs, errno as u32)
        });
    }
    0
}

/// The user-space addresses of a call's `sockaddr` and data.
struct Arguments {
    address: u64,
    data: u64,
    len: u64,
}

#[inline(always)]
fn arguments(regs: Regs) -> Option<Arguments> {
    let (syscall, arg1) = (regs.syscall(), regs.arg1());
    let from_iovec = |address, iovec| {
        let [data, len] = peek_user(iovec);
        Arguments { address, data, len }
    };
    Some(if syscall == config!(syscalls.connect) {
        Arguments {
            address: arg1,
            data: 0,
            len: 0,
        }
    } else if syscall == config!(syscalls.sendto) {
        Arguments {
            address: regs.arg4(),
            data: arg1,
            len: regs.arg2(),
        }
    } else if syscall == config!(syscalls.write) {
        Arguments {
            address: 0,
            data: arg1,
            len: regs.arg2(),
        }
    } else if syscall == config!(syscalls.writev) {
        from_iovec(0, arg1)
    } else if syscall == config!(syscalls.sendmsg) || syscall == config!(syscalls.sendmmsg) {
        let [name, _, iovec]: [u64; 3] = peek_user(arg1);
        from_iovec(name, iovec)
    } else {
        return None;
    })
}

#[inline(always)]
fn read_sockaddr(address: u64) -> Option<(Addr, u16)> {
    let [family, port]: [u16; 2] = peek_user(address);
    let ip = match family {
        AF_INET => Addr::v4(peek_user(address + 4)),
        AF_INET6 => peek_user(address + 8),
        _ => return None,
    };
    Some((ip, u16::from_be(port)))
}

#[inline(always)]
fn refused(context: Context, scratch: &mut Scratch, regs: Regs, errno: u32) {
    let Some(arguments) = arguments(regs) else {
        return;
    };
    let failure = &mut scratch.failure;
    failure.syscall = regs.syscall();
    if !describe_socket(
        &mut failure.place,
        &mut failure.flow,
        regs,
        arguments.address,
    ) || !scope::is_traced(&failure.place, &mut scratch.traced)
        || !(scope::is_watched(failure.flow.dport) || enabled!(all) && !enabled!(ports_only))
    {
        return;
    }
    (failure.location, failure.reason, failure.flags, failure.iif) = (0, errno, 0, 0);
    scratch.packet.role = Role::Other;
    if !fold::admit(scratch, 0) {
        return;
    }

    let failure = &mut scratch.failure;
    (failure.kind, failure.time) = (kind::SOCKET_ERROR, now());
    sender::describe_current(
        &mut failure.sender,
        &mut scratch.named_cgroups,
        &mut scratch.cgroup,
    );
    let len = if scope::is_watched(failure.flow.dport) {
        at_most::<PACKET_BYTES>(arguments.len)
    } else {
        0
    };
    // SAFETY: `len` is within the buffer.
    let result = unsafe {
        bpf_probe_read_user(
            failure.packet.as_mut_ptr().cast(),
            len as u32,
            arguments.data as _,
        )
    };
    failure.captured = if result == 0 { len as u32 } else { 0 };
    report::send(context, scratch);
}

/// False unless the call was on a UDP socket, or was a TCP connect.
#[inline(never)]
fn describe_socket(place: &mut Place, flow: &mut Flow, regs: Regs, address: u64) -> bool {
    let Some(socket) = Task::current()
        .file(regs.fd())
        .and_then(|file| file.socket())
    else {
        return false;
    };
    let family = socket.family();
    words::clear(flow);
    flow.proto = match (family, socket.kind()) {
        (AF_INET | AF_INET6, SOCK_DGRAM) => UDP,
        (AF_INET | AF_INET6, SOCK_STREAM) if regs.syscall() == config!(syscalls.connect) => TCP,
        _ => return false,
    };
    (flow.dst, flow.dport) =
        read_sockaddr(address).unwrap_or_else(|| socket.peer(family == AF_INET6));
    socket.locate(place);
    true
}
