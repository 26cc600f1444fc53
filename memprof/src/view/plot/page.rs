//! The dashboard: one HTML file that needs no network. Its script draws the JSON embedded here.

use anyhow::Result;
use serde_json::{Value, json};

use super::options::{Kind, Style};
use crate::analysis::{DeviceHolders, Heaps, PlotData, Track};
use crate::view::{holders, modules};

const SCRIPTS: [&str; 3] =
    [include_str!("page/common.js"), include_str!("page/charts.js"), include_str!("page/page.js")];
const MAX_FINDINGS: usize = 50;
const MAX_RECORDINGS: usize = 64;
/// Nothing may be fetched, whatever a name in the data says.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:";

pub fn html(data: &PlotData, heaps: &Heaps, kind: Kind, style: &Style) -> Result<String> {
    let summary = &data.summary;
    let hex = |[red, green, blue]: [u8; 3]| format!("#{red:02x}{green:02x}{blue:02x}");
    let earliest = summary.recordings.iter().map(|it| it.started).min().unwrap_or(0);
    let recordings = summary.recordings.iter().enumerate().map(|(index, recording)| {
        let is_shown = index < MAX_RECORDINGS || data.tracks.iter().any(|track| track.recording == index);
        let offset = if style.overlay { 0.0 } else { (recording.started - earliest) as f64 / 1e9 };
        json!({ "hostname": recording.hostname, "offset": offset, "summary": is_shown.then_some(recording) })
    });
    let process = |track: &Track| {
        summary.processes.iter().find(|it| (it.recording, it.pid) == (track.recording, track.pid))
    };
    let devices = data
        .tracks
        .iter()
        .map(|track| process(track)?.devices.iter().find(|device| device.device == track.device));
    let holders = data
        .tracks
        .iter()
        .map(|track| heaps.device(process(track)?, track.device).map(heap_tables));
    let findings = summary.findings.iter().take(MAX_FINDINGS).map(|it| heaps.finding_json(it));
    let page_data = json!({
        "kind": kind,
        "overlay": style.overlay,
        "metric": style.metric,
        "fontSizes": style.font_sizes,
        "height": style.size.1 * 75.0,
        "colors": style.palette.colors().into_iter().map(hex).collect::<Vec<_>>(),
        "heat": (0..=10).map(|step| hex(style.palette.heat(f64::from(step) / 10.0))).collect::<Vec<_>>(),
        "lostEvents": summary.lost_events,
        "findings": findings.collect::<Vec<_>>(),
        "heaps": holders.collect::<Vec<_>>(),
        "recordings": recordings.collect::<Vec<_>>(),
        "jobs": summary.jobs.iter().map(crate::view::jobs::notes).collect::<Vec<_>>(),
        "tracks": data.tracks,
        "devices": devices.collect::<Vec<_>>(),
        "mainTrack": data.main_track(),
        "omittedTracks": data.omitted_tracks,
    });
    // A name that contains `</script>` must not end the element that holds the JSON.
    let page_data = page_data.to_string().replace('<', "\\u003c");
    let sources = plotly::Plot::offline_js_sources();
    let plotly = sources.split_inclusive("</script>").next().unwrap_or_default();
    Ok(format!(
        "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
         <meta http-equiv=\"Content-Security-Policy\" content=\"{CONTENT_SECURITY_POLICY}\">\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\
         <title>memprof</title><link rel=\"icon\" href=\"data:,\"><style>{}</style></head>\n\
         <body><main></main><script type=\"application/json\" id=\"data\">{page_data}</script>\n{plotly}\n<script>{}</script></body></html>\n",
        include_str!("page/page.css"),
        SCRIPTS.concat()
    ))
}

/// The rows of the text report, so that both say the same.
fn heap_tables(device: &DeviceHolders) -> Value {
    let holder = |it: holders::HolderRow| json!([it.bytes, it.path, it.contents, it.note]);
    let modules = device.modules.iter().flat_map(modules::rows);
    json!({
        "occasion": holders::occasion(&device.shown().walk).trim_start_matches(", "),
        "caveat": holders::caveat(&device.shown().walk),
        "holders": holders::rows(device.shown()).into_iter().map(holder).collect::<Vec<_>>(),
        "isAtPeak": device.modules.as_ref().map(|tree| tree.is_at_peak),
        "columns": modules::COLUMNS,
        "modules": modules.map(|(bytes, label)| json!([bytes.columns(), label])).collect::<Vec<_>>(),
    })
}
