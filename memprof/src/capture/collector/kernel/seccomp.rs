//! Checks whether a return probe could kill a process that has a seccomp filter.
//!
//! From Linux 6.11 a return probe makes a system call from inside the target. Until 6.12.14 and
//! 6.13.3 seccomp filtered that call like any other, and Docker's profile did not allow it.
//! Distributions backport both the call and the fix, so this tests the kernel instead of reading
//! its version.

use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

const URETPROBE_SYSCALL: u32 = 335;
const CALL_RAN: i32 = 0;
const CALL_RETURNED: i32 = 1;

pub fn return_probes_are_safe() -> bool {
    kernel_runs_call(false) == Some(false) || kernel_runs_call(true) == Some(true)
}

/// Made outside a return probe, the call raises `SIGILL` if the kernel runs it at all.
fn kernel_runs_call(under_filter: bool) -> Option<bool> {
    extern "C" fn on_illegal_call(_: libc::c_int) {
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { libc::_exit(CALL_RAN) }
    }
    // SAFETY: the child makes only system calls, and then exits.
    match unsafe { fork() }.ok()? {
        ForkResult::Parent { child } => match waitpid(child, None).ok()? {
            WaitStatus::Exited(_, code @ (CALL_RAN | CALL_RETURNED)) => Some(code == CALL_RAN),
            _ => None,
        },
        // SAFETY: the handler only exits, and the call touches no memory.
        ForkResult::Child => unsafe {
            let _ = SigSet::empty().thread_set_mask();
            let _ = signal::signal(Signal::SIGILL, SigHandler::Handler(on_illegal_call));
            if under_filter && !deny_call() {
                libc::_exit(2);
            }
            libc::syscall(URETPROBE_SYSCALL.into());
            libc::_exit(CALL_RETURNED)
        },
    }
}

fn deny_call() -> bool {
    let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, URETPROBE_SYSCALL),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the program during the call.
    nix::sys::prctl::set_no_new_privs().is_ok()
        && unsafe {
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
        } == 0
}
