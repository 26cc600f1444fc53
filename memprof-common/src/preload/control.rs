//! The words through which a process and the collector signal each other.

use core::sync::atomic::{AtomicU32, AtomicU64};

/// A held thread goes on after this long, unless the collector extends the hold.
pub const HOLD_TIMEOUT_NANOS: u64 = 5_000_000_000;

/// Times are `CLOCK_MONOTONIC`, in nanoseconds. The job can write any of these words, so the
/// collector trusts none.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Control {
    // The process writes these.
    pub opened: AtomicU64,
    /// When the process last needed its libraries looked at.
    pub loaded: AtomicU64,
    /// A bit for each of the [`HOOKS`](super::HOOKS) that is installed and reports.
    pub reporting: AtomicU64,
    /// The addresses of `PyCode_Type` and `_PyRuntime`.
    pub code_type: AtomicU64,
    pub runtime: AtomicU64,
    pub lost: AtomicU64,
    /// The interpreter's minor version, or 0 if no Python stacks are taken.
    pub python: AtomicU32,
    /// The PID in the process's own namespace.
    pub pid: AtomicU32,
    /// In that namespace, the process of which this one is a fork, or 0.
    pub forked_from: AtomicU32,
    /// PyTorch was in use before it was hooked.
    pub is_late: AtomicU32,
    /// The next hold is the process's last.
    pub is_exiting: AtomicU32,
    /// The exit code plus one, once it is known.
    pub exit_code: AtomicU32,
    pub holds_requested: AtomicU32,
    /// The last hold that timed out.
    pub overdue_hold: AtomicU32,

    // The collector writes these.
    /// A futex: the last hold that has ended.
    pub holds_released: AtomicU32,
    /// Grows while probes are being attached, which restarts a hold's timeout.
    pub hold_extensions: AtomicU32,
    /// Grows while the collector is at work, which makes a full ring worth waiting for.
    pub heartbeat: AtomicU32,
    pub chunks_read: AtomicU32,
    /// No one reads the ring any more.
    pub is_closed: AtomicU32,
    /// The ring has been received. Threads that race to open it each send it.
    pub is_received: AtomicU32,
}
