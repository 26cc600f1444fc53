//! The dashboard: one HTML file that needs no network. Its scripts draw the JSON embedded here.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;
use serde_json::json;

use super::options::{Kind, Palette, Style};
use super::{page_findings, page_tracks};
use crate::analysis::{PlotData, PlotDetails, Summary};
use crate::view::format::{counted, plain};
use crate::view::verdict::write_verdict;
use crate::view::{jobs, recording};

const SCRIPTS: [&str; 14] = [
    include_str!("page/common.js"),
    include_str!("page/history.js"),
    include_str!("page/state.js"),
    include_str!("page/colors.js"),
    include_str!("page/time_charts.js"),
    include_str!("page/pointer.js"),
    include_str!("page/timeline.js"),
    include_str!("page/stacks.js"),
    include_str!("page/moment.js"),
    include_str!("page/segments.js"),
    include_str!("page/heap.js"),
    include_str!("page/totals.js"),
    include_str!("page/findings.js"),
    include_str!("page/page.js"),
];
const MAX_NOTES: usize = 24;
/// Nothing may be fetched, whatever a name in the data says.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:";

pub(super) fn html(
    data: &PlotData,
    details: &PlotDetails,
    kind: Kind,
    style: &Style,
) -> Result<String> {
    let summary = &data.summary;
    let hex = |[red, green, blue]: [u8; 3]| format!("#{red:02x}{green:02x}{blue:02x}");
    // Viridis is a scale, whose neighbors are alike by design, so it colors only the heatmap.
    let colors = (style.palette != Palette::Viridis).then(|| style.palette.colors());
    let recordings = || summary.recordings.iter();
    let notes = recordings()
        .flat_map(|it| it.caveats.iter().map(|&it| it.into()).chain(recording::notes(it)));
    let verdict = fmt::from_fn(|out| write_verdict(out, summary, &details.report)).to_string();
    let page_data = json!({
        "kind": kind,
        "overlay": style.overlay,
        "metric": style.metric,
        "fontSizes": style.font_sizes,
        "height": style.size.1 * 75.0,
        "colors": colors.map(|all| Vec::from_iter(all.into_iter().map(hex))),
        "heat": (0..=10).map(|step| hex(style.palette.heat(f64::from(step) / 10.0))).collect::<Vec<_>>(),
        "title": title(summary),
        "coverage": if style.overlay { "Each run is drawn from its own start.".into() } else { coverage(summary) },
        "files": page_findings::arguments(&details.files),
        "stretch": details.stretch.as_ref().map(|it| [it.start(), it.end()]),
        "verdict": paragraphs(&verdict),
        "warnings": distinct(recordings().flat_map(recording::warnings)),
        "notes": distinct(notes),
        "jobs": distinct(summary.jobs.iter().flat_map(jobs::notes)),
        "findings": page_findings::list(data, details),
        "findingCount": summary.findings.len(),
        "tracks": page_tracks::list(data, details, style)?,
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
        SCRIPTS.concat(),
    ))
}

fn title(summary: &Summary) -> String {
    let paths: BTreeSet<_> = summary.recordings.iter().map(|it| it.path.as_deref()).collect();
    match Vec::from_iter(paths)[..] {
        [Some(_)] => plain(page_tracks::file_name(&summary.recordings[0]).unwrap_or_default()),
        [] | [None] => "live".into(),
        _ => counted(summary.recordings.len() as u64, "recording", "recordings"),
    }
}

fn coverage(summary: &Summary) -> String {
    let started =
        summary.recordings.iter().filter_map(|it| it.started_at.as_deref()?.get(..19)).min();
    let started = started.map(|it| format!(". Started {} UTC", it.replace('T', " ")));
    let hosts: BTreeSet<_> = summary.recordings.iter().flat_map(|it| &it.hostname).collect();
    let covered = match &summary.recordings[..] {
        [only] => recording::coverage(only),
        _ => format!(
            "{} on {}; {} lost",
            counted(summary.processes.len() as u64, "process", "processes"),
            counted(hosts.len().max(1) as u64, "node", "nodes"),
            counted(summary.lost_events, "event", "events")
        ),
    };
    format!("{covered}{}.", started.unwrap_or_default())
}

/// Undoes the wrapping of a report's lines, whose continuations are indented.
fn paragraphs(text: &str) -> Vec<String> {
    let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    text.replace("\n ", " ").lines().map(words).collect()
}

fn distinct(texts: impl Iterator<Item = String>) -> Vec<String> {
    let mut all = Vec::from_iter(indexmap::IndexSet::<_>::from_iter(texts));
    if let more @ 2.. = all.len().saturating_sub(MAX_NOTES) {
        all.splice(MAX_NOTES.., [format!("{more} more like these. `memprof analyze` lists them.")]);
    }
    all
}
