//! Plots of a [`PlotData`]: an HTML page, or an SVG or PNG image that needs no browser.

mod options;
mod page;
mod page_findings;
mod page_tracks;
mod png;
mod svg;

use anyhow::{Result, ensure};

pub use self::options::{Format, Kind, Metric, Palette, Style};
use crate::analysis::{FunctionRow, PlotData, PlotDetails, Point};

const MAX_PIXELS: f64 = 1e8;

pub fn render(data: &PlotData, kind: Kind, format: Format, style: &Style) -> Result<Vec<u8>> {
    render_with(data, &PlotDetails::default(), kind, format, style)
}

/// Like [`render`], with the histories and the variables that hold the memory.
pub(crate) fn render_with(
    data: &PlotData,
    details: &PlotDetails,
    kind: Kind,
    format: Format,
    style: &Style,
) -> Result<Vec<u8>> {
    ensure!(
        !data.tracks.is_empty(),
        "there is nothing to plot, as no process's memory was recorded. Record again while the job runs"
    );
    ensure!(
        !matches!(kind, Kind::Comparison | Kind::Heatmap) || !functions(data).is_empty(),
        "there are no functions or ranges to plot. Record at level tensor, or use --kind timeline"
    );
    let has_value = |it: &Point| it.allocated_bytes.or(it.used_bytes).is_some();
    let has_samples = data.tracks.iter().flat_map(|it| details.points(it)).any(has_value);
    ensure!(
        has_samples || details.stretch.is_none(),
        "no memory was measured between --from and --to. Give a later or a longer stretch"
    );
    ensure!(
        has_samples || kind != Kind::Timeline,
        "there are no samples for a timeline. Use --kind comparison or heatmap"
    );
    ensure!(
        style.size.0 * style.size.1 * style.dpi.powi(2) <= MAX_PIXELS,
        "that image would have over 100 million pixels. Lower --size or --dpi"
    );
    match format {
        Format::Html => page::html(data, details, kind, style).map(String::into_bytes),
        Format::Svg => {
            svg::render(data, details, functions(data), kind, style).map(String::into_bytes)
        }
        Format::Png => {
            let svg = svg::render(data, details, functions(data), kind, style)?;
            png::rasterize(&svg, style.dpi / svg::DPI)
        }
    }
}

/// The dashboard in the default style. Unlike [`render`], this succeeds with nothing to plot, as
/// the page still shows the findings and caveats.
pub fn dashboard(data: &PlotData) -> Result<String> {
    dashboard_with(data, &PlotDetails::default())
}

/// Like [`dashboard`], with the histories and the variables that hold the memory.
pub(crate) fn dashboard_with(data: &PlotData, details: &PlotDetails) -> Result<String> {
    page::html(data, details, Kind::Dashboard, &Style::default())
}

/// The functions and ranges of the main track or, if it has none, of the first track that has any.
pub fn functions(data: &PlotData) -> &[FunctionRow] {
    let tracks = data.main_track().map(|index| &data.tracks[index]).into_iter().chain(&data.tracks);
    tracks.map(|track| &track.functions[..]).find(|rows| !rows.is_empty()).unwrap_or_default()
}

#[cfg(test)]
mod tests;
