//! What the place where memprof runs keeps from it.

use std::sync::LazyLock;

use rustix::thread::CapabilitySet;

use super::job_user::{has_capabilities, may_switch_user};
use super::process;

/// gVisor claims one of several releases of Linux, but always this build.
const GVISOR_BUILD: &[u8] = b"#1 SMP Sun Jan 10 15:06:54 PST 2016";

/// Why there are no probes, and the fix.
pub const NO_PROBES_IN_GVISOR: &str = "this is gVisor, which has no eBPF probes. Start the job with `memprof run`, \
     which traces PyTorch without them, or use another container runtime, such as runc";
const GVISOR_NOTE: &str = "memprof runs in gVisor, so it sees only this sandbox's processes, and neither their private \
     host memory, their peak between samples, nor OOM kills. For those, use another container runtime, such as runc.";
const PID_NAMESPACE_NOTE: &str = "memprof has a PID namespace of its own, so it sees only the processes in that, and a driver \
     before 565 may give their memory under other PIDs. For the whole node, run it in the host's (--pid=host, hostPID).";
const NO_SETUID_NOTE: &str = "memprof cannot become a job's user, so other users' jobs have no source text, and \
     their FUSE images cannot be read. Give it CAP_SETUID and CAP_SETGID.";

pub fn is_in_gvisor() -> bool {
    static IS_IN_GVISOR: LazyLock<bool> = LazyLock::new(|| {
        nix::sys::utsname::uname().is_ok_and(|it| it.version().as_encoded_bytes() == GVISOR_BUILD)
    });
    *IS_IN_GVISOR
}

/// Whether `pid` is gVisor's kernel, as the host sees it. It holds the GPUs of all its jobs.
pub fn is_gvisor_sandbox(pid: u32) -> bool {
    process::command(pid).first().is_some_and(|name| name == "runsc-sandbox")
}

/// A note for each thing that memprof cannot see from here, with the fix.
pub fn notes(has_gpus: bool) -> Vec<&'static str> {
    let is_root_that_reads_others =
        nix::unistd::geteuid().is_root() && has_capabilities(CapabilitySet::SYS_PTRACE);
    let notes = [
        (GVISOR_NOTE, is_in_gvisor()),
        (PID_NAMESPACE_NOTE, has_gpus && !is_in_gvisor() && !process::is_in_root_pid_namespace()),
        (NO_SETUID_NOTE, is_root_that_reads_others && !may_switch_user()),
    ];
    notes.into_iter().filter_map(|(note, applies)| applies.then_some(note)).collect()
}
