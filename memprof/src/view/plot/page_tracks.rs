//! Each process on each device, as the dashboard shows it.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};

use super::options::Style;
use crate::analysis::{
    History, Holdings, ModuleTree, PlotData, PlotDetails, RecordingSummary, Summary, Track,
};
use crate::model::{AlertKind, total};
use crate::view::format::{plain, shortened};
use crate::view::{holders, modules};

/// These two are for the whole page, and each track has an equal share.
const MAX_WALKS: usize = 64;
const MAX_ALERTS: usize = 2000;
const MAX_PARTS_OF_MODEL: usize = 8;
const MAX_LABEL_CHARS: usize = 120;

pub(super) fn list(data: &PlotData, details: &PlotDetails, style: &Style) -> Result<Vec<Value>> {
    let (summary, offsets) = (&data.summary, data.offsets());
    let describe = |track: &Track| {
        let recording = &summary.recordings[track.recording];
        let began = track.points.first().map(|it| it.seconds);
        let process = summary.processes.iter().find(|it| {
            (it.recording, it.pid, Some(it.first_seen_seconds))
                == (track.recording, track.pid, began)
                && it.devices.iter().any(|it| it.device == track.device)
        });
        let holders = process.and_then(|it| details.report.heaps.device(it, track.device));
        let alerts = recording.alerts.iter().filter(|it| {
            it.device == track.device
                && !matches!(it.kind, AlertKind::Cleared | AlertKind::OutOfMemory)
        });
        let alerts =
            alerts.take(MAX_ALERTS / data.tracks.len()).map(|it| json!([it.seconds, it.message]));
        let walks = details.walks(track).iter().rev().take(MAX_WALKS / data.tracks.len()).rev();
        Ok(json!({
            "label": if style.overlay { plain(&track.label) } else { label(track, summary) },
            "offset": if style.overlay { 0 } else { offsets[track.recording] },
            "pid": track.pid,
            "hasTimes": recording.started_at.is_some(),
            "device": track.device,
            "capacity": track.capacity,
            "failures": track.failures,
            "requests": details.failed_requests(track),
            "alerts": Vec::from_iter(alerts),
            "functions": track.functions,
            "summary": process.and_then(|it| it.devices.iter().find(|it| it.device == track.device)),
            "gpu": recording.devices.iter().find(|it| it.device == track.device).map(|it| &it.ledger),
            "walks": Vec::from_iter(walks.map(walk)),
            "modules": holders.and_then(|it| it.modules.as_ref()).map(module_tree),
            "history": details.history(track).cloned().map_or_else(|| History::coarse(track), Ok)?,
        }))
    };
    data.tracks.iter().map(describe).collect()
}

/// With several recordings, a label says which: by its node, or else by its file.
fn label(track: &Track, summary: &Summary) -> String {
    let hosts: BTreeSet<_> = summary.recordings.iter().flat_map(|it| &it.hostname).collect();
    let names: BTreeSet<_> = summary.recordings.iter().map(file_name).collect();
    let recording = &summary.recordings[track.recording];
    let place = match (hosts.len(), names.len()) {
        (2.., _) => recording.hostname.as_deref(),
        (_, 2..) => file_name(recording),
        _ => None,
    };
    let label = place.map_or(track.label.clone(), |place| format!("{}, {place}", track.label));
    shortened(&plain(&label), MAX_LABEL_CHARS)
}

/// A bundle is known by its directory, since all have files of the same names.
pub(super) fn file_name(recording: &RecordingSummary) -> Option<&str> {
    let mut parts = recording.path.as_deref()?.rsplit(['/', '\\']);
    let name = parts.next()?;
    parts.next().filter(|_| ["manifest.json", "recording.memprof"].contains(&name)).or(Some(name))
}

/// The rows of the text report, so that both say the same, and what is inside each.
fn walk(holdings: &Holdings) -> Value {
    let row = |row: holders::HolderRow| {
        let is_inside =
            |path: &Option<String>| path.as_deref().is_some_and(|it| plain(it) == row.path);
        let parts = holdings.held_by.iter().filter(|it| is_inside(&it.model));
        let parts = parts
            .take(MAX_PARTS_OF_MODEL)
            .map(|it| json!([it.bytes, plain(&it.path), holders::contents(it)]));
        let own =
            holdings.held_by.iter().filter(|it| it.model.is_none() && plain(&it.path) == row.path);
        json!({
            "bytes": row.bytes,
            "path": row.path,
            "contents": row.contents,
            "note": row.note,
            "graphBytes": total(own.map(|it| it.graph_bytes)),
            "parts": Vec::from_iter(parts),
        })
    };
    let walk = &holdings.walk;
    json!({
        "seconds": walk.seconds,
        "occasion": holders::occasion(walk).trim_start_matches(", "),
        "caveat": holders::caveat(walk),
        "isCut": walk.is_cut,
        "explained": walk.explained_bytes,
        "rows": Vec::from_iter(holders::rows(holdings).into_iter().map(row)),
    })
}

fn module_tree(tree: &ModuleTree) -> Value {
    let row = |it: modules::ModuleRow| json!({ "bytes": it.bytes.columns(), "depth": it.depth, "label": it.label, "path": it.path });
    json!({
        "isAtPeak": tree.is_at_peak,
        "columns": modules::COLUMNS,
        "rows": Vec::from_iter(modules::rows(tree).into_iter().map(row)),
    })
}
