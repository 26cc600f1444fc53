//! Names the files that `memprof export` writes.

use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context as _, Result};
use clap::ValueEnum as _;

use super::output;
use crate::export::Format;
use crate::ledger::Ledger;

pub fn format_of(path: &Path) -> Result<Format> {
    let name = path.to_string_lossy().to_lowercase();
    let others = [
        (".pftrace", Format::Perfetto),
        (".perfetto-trace", Format::Perfetto),
        (".pb.gz", Format::Pprof),
        (".pickle", Format::TorchSnapshot),
        (".pkl", Format::TorchSnapshot),
    ];
    let by_name = || Format::from_str(name.rsplit_once('.')?.1, true).ok();
    let found = others.into_iter().find(|it| name.ends_with(it.0)).map(|it| it.1).or_else(by_name);
    found.with_context(|| format!("cannot tell the export format of {}. Give --format csv, json, parquet, perfetto, pprof or torch-snapshot", path.display()))
}

/// Creates the trace's partition. Its file is named by the start time, so a second export replaces it.
pub fn partition(directory: &Path, ledger: &Ledger) -> Result<PathBuf> {
    let session = ledger.session.as_ref().context("the recording does not say when it began")?;
    let host: String = session
        .hostname
        .as_deref()
        .unwrap_or("unknown")
        .chars()
        .map(|c| if c.is_alphanumeric() || "-.".contains(c) { c } else { '_' })
        .collect();
    let started = session.started.saturating_add(ledger.resumed.unwrap_or(0));
    let date = &humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(started))
        .to_string()[..10];
    let directory = directory.join(format!("host={host}")).join(format!("date={date}"));
    output::create_directory(&directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    Ok(directory.join(format!("{started}.parquet")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Level;
    use crate::testing::Trace;

    #[test]
    fn the_extension_gives_the_format() {
        let formats = ["a.CSV", "a.pb.gz", "a.pkl", "a.pftrace", "a.gz", "csv"]
            .map(|name| format_of(Path::new(name)).ok());
        let expected = [Format::Csv, Format::Pprof, Format::TorchSnapshot, Format::Perfetto];
        assert_eq!(formats[..4], expected.map(Some));
        assert_eq!(formats[4..], [None, None]);
    }

    #[test]
    fn a_hostname_cannot_leave_its_partition() {
        let (root, mut trace) = (tempfile::tempdir().unwrap(), Trace::new(Level::Counters, 0, 0));
        trace.session().hostname = Some("../a b".into());
        assert_eq!(
            partition(root.path(), &trace.ledger()).unwrap(),
            root.path().join("host=.._a_b/date=2023-11-14/1700000000000000000.parquet")
        );
    }
}
