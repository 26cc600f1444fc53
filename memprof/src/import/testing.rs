//! What the importers' tests share.

use std::io::Read as _;
use std::path::Path;

use anyhow::Result;
use proptest::prelude::*;

use super::{Content, from_reader};
use crate::analysis::{Detail, DeviceSummary, Report};
use crate::ledger::Ledger;

pub const MIB: u64 = 1 << 20;

/// A file in `tests/imported`, unpacked.
pub fn real_file(name: &str) -> Vec<u8> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/imported").join(name);
    let bytes = std::fs::read(path).unwrap();
    let mut unpacked = Vec::new();
    flate2::read::GzDecoder::new(&bytes[..])
        .read_to_end(&mut unpacked)
        .map_or(bytes.clone(), |_| unpacked)
}

pub fn try_report(bytes: impl AsRef<[u8]>) -> Result<Report> {
    let Content::Traces(traces) = from_reader(Path::new("/nowhere/file"), bytes.as_ref())? else {
        anyhow::bail!("it is a recording")
    };
    let mut report = Report::default();
    for trace in traces {
        let mut ledger = Ledger::default();
        trace.play(&mut |event| ledger.apply(event));
        report.add(None, &ledger, Detail::default());
    }
    report.finish();
    Ok(report)
}

pub fn report(bytes: impl AsRef<[u8]>) -> Report {
    try_report(bytes).unwrap()
}

#[track_caller]
pub fn assert_refused(bytes: impl AsRef<[u8]>, cause: &str) {
    let error = format!("{:#}", try_report(bytes).unwrap_err());
    assert!(error.contains(cause), "{error}");
}

/// Allocated and reserved of the first GPU, each at the end and at its peak.
pub fn totals(report: &Report) -> [Option<u64>; 4] {
    let gpu: &DeviceSummary = &report.processes[0].devices[0];
    [gpu.allocated_bytes, gpu.peak_allocated_bytes, gpu.reserved_bytes, gpu.peak_reserved_bytes]
}

/// Each finding's name and line.
pub fn findings(report: &Report) -> Vec<(&str, Option<u32>)> {
    report.findings.iter().map(|it| (it.name(), it.site.as_ref().and_then(|it| it.line))).collect()
}

/// `bytes`, with a few of them replaced.
pub fn damaged(bytes: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), b'0'..=b'9'];
    prop::collection::vec((0..bytes.len(), byte), 1..4).prop_map(move |changes| {
        let mut bytes = bytes.clone();
        changes.into_iter().for_each(|(position, byte)| bytes[position] = byte);
        bytes
    })
}
