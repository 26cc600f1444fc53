//! The events that open every imported trace.

use crate::model::{
    Event, Extension, Fact, Gpu, Identity, Level, ProcessId, Provenance, SessionInfo, Vendor,
};

/// No node has more GPUs, so a higher index is a misread.
pub const MAX_GPUS: usize = 128;
/// Stands for the time between two samples, where a file has none.
pub const UNTIMED_INTERVAL_NS: u64 = 1_000_000_000;
/// PyTorch's pool asks once, again without its oversize blocks, and again with no cache.
pub const ATTEMPTS_BEFORE_OOM: usize = 3;

pub fn gpu(name: Option<String>, total_bytes: Option<u64>) -> Gpu {
    Gpu { vendor: Vendor::Nvidia, name, uuid: None, pci_address: None, minor: None, total_bytes }
}

/// `started` is in nanoseconds since 1970.
pub fn session(layout: &str, started: u64, level: Level, gpus: Vec<Gpu>) -> SessionInfo {
    SessionInfo {
        started,
        level,
        memprof_version: env!("CARGO_PKG_VERSION").into(),
        hostname: None,
        kernel: None,
        host_total_bytes: None,
        gpus,
        imported_from: Some(layout.into()),
        clock_error: None,
    }
}

pub fn opening(session: SessionInfo, provenance: Provenance, notes: &[String]) -> Vec<Event> {
    let notes = notes.iter().map(|text| Fact::Note { text: text.clone() });
    let facts = [Fact::Session(session), Extension::Imported(provenance).into()];
    facts.into_iter().chain(notes).map(|fact| Event::fact(0, ProcessId::NODE, fact)).collect()
}

/// A process's id. The PID is 0 if the file has none, and `number` tells apart those with one PID.
pub fn process_id(pid: u64, number: u64) -> ProcessId {
    const MAX_PID: u64 = 1 << 22;
    ProcessId::new(if pid < MAX_PID { pid as u32 } else { 0 }, number.saturating_add(1))
}

/// The ranks of imported files count as one job.
pub fn rank_identity(rank: Option<u32>) -> Fact {
    let job = rank.map(|_| "imported".into());
    Fact::Identity(Box::new(Identity { job, rank, ..Identity::default() }))
}
