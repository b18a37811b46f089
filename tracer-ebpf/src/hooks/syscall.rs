//! The hooks at the end of a connect or a send. `kernel/hooks/calls.rs` chooses among them.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{btf_tracepoint, fexit};
use aya_ebpf::programs::{BtfTracePointContext, FExitContext};
use tracer_common::{Addr, Metered};

use crate::call::{self, Call, Named};
use crate::fields::{OpenSocket, Regs, Task, Typed, peek};
use crate::meter;

/// It runs for every system call on the machine.
#[btf_tracepoint(function = "sys_exit")]
pub fn on_syscall_exit(context: BtfTracePointContext) -> i32 {
    meter::run(Metered::Syscalls, || {
        let result = context.arg::<i64>(1);
        let Some(regs) = Typed::new(context.arg(0)).map(Regs) else {
            return;
        };
        let is_connect = regs.syscall() == config!(syscalls.connect);
        if (is_connect || !enabled!(send_hook) && call::sends(regs))
            && call::is_of_note(result)
            && let Some(socket) = Task::current().file(regs.fd()).and_then(|f| f.socket())
        {
            let call = Call {
                socket,
                is_connect,
                named: Named::InArguments,
                regs: Some(regs),
            };
            call::ended(context.as_ptr(), call, result);
        }
    })
}

/// `(sk, result, flags)`, for a send on any kind of socket.
#[btf_tracepoint(function = "sock_send_length")]
pub fn on_send(context: BtfTracePointContext) -> i32 {
    meter::run(Metered::Following, || {
        let result = i64::from(context.arg::<u64>(1) as i32);
        // It is null for a socket that has no protocol yet.
        if call::is_of_note(result)
            && let socket @ 1.. = context.arg::<u64>(0)
        {
            let call = Call::current(OpenSocket(socket), false, Named::InArguments);
            call::ended(context.as_ptr(), call, result);
        }
    })
}

#[fexit(function = "inet_dgram_connect")]
pub fn on_udp_connect(context: FExitContext) -> i32 {
    connected(&context)
}

#[fexit(function = "inet_stream_connect")]
pub fn on_tcp_connect(context: FExitContext) -> i32 {
    connected(&context)
}

/// `(socket, address, length, flags)`
#[inline(always)]
fn connected(context: &FExitContext) -> i32 {
    let result = i64::from(context.arg::<u64>(4) as i32);
    if call::is_refusal(result) {
        let socket = OpenSocket::of_socket(context.arg(0));
        let call = Call::current(socket, true, Named::At(context.arg(1)));
        call::ended(context.as_ptr(), call, result);
    }
    0
}

#[fexit(function = "udp_sendmsg")]
pub fn on_udp_send(context: FExitContext) -> i32 {
    sent(&context, false)
}

#[fexit(function = "udpv6_sendmsg")]
pub fn on_udp6_send(context: FExitContext) -> i32 {
    sent(&context, true)
}

/// `(sk, message, length)`
#[inline(always)]
fn sent(context: &FExitContext, v6: bool) -> i32 {
    const SOCKADDR_IN: u32 = 16;
    const SIN6_ADDR: u32 = 8;
    meter::run(Metered::Following, || {
        let result = i64::from(context.arg::<u64>(3) as i32);
        if !call::is_of_note(result) {
            return;
        }
        let (socket, message) = (OpenSocket(context.arg(0)), context.arg::<u64>(1));
        let name: u64 = peek(message, offset!(message_name));
        // The IPv6 function hands what is for IPv4 to the other, whose own hook has run.
        let was_handed_on = || match name {
            0 => socket.peer(true).0.is_v4(),
            // For a mapped address it passes one of its own, and may have put the first back since.
            _ => {
                peek::<u32>(message, offset!(message_name_len)) == SOCKADDR_IN
                    || peek::<Addr>(name, SIN6_ADDR).is_v4()
            }
        };
        if !(v6 && was_handed_on()) {
            let call = Call::current(socket, false, Named::At(name));
            call::ended(context.as_ptr(), call, result);
        }
    })
}
