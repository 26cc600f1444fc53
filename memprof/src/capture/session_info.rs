//! Describes the node, for the first event of a trace.

use std::time::{SystemTime, UNIX_EPOCH};

use super::clock;
use crate::host::Gpus;
use crate::model::{HostInfo, HostMemory, Level, SessionInfo};

pub fn describe_session(level: Level, started: SystemTime, gpus: &Gpus) -> SessionInfo {
    let host = HostInfo::describe();
    SessionInfo {
        started: started.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
        level,
        memprof_version: env!("CARGO_PKG_VERSION").into(),
        hostname: host.hostname,
        kernel: host.kernel,
        host_total_bytes: HostMemory::read().map(|memory| memory.total),
        gpus: gpus.list.clone(),
        imported_from: None,
        clock_error: clock::wall_clock_error(),
    }
}
