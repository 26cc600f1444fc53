//! Plots of a [`PlotData`]: an HTML page, or an SVG or PNG image that needs no browser.

mod options;
mod page;
mod png;
mod svg;

use anyhow::{Result, ensure};

pub use self::options::{Format, Kind, Metric, Palette, Style};
use crate::analysis::{FunctionRow, Heaps, PlotData, Point};

const MAX_PIXELS: f64 = 1e8;

pub fn render(data: &PlotData, kind: Kind, format: Format, style: &Style) -> Result<Vec<u8>> {
    render_with(data, &Heaps::default(), kind, format, style)
}

/// Like [`render`], and the dashboard names the variables that hold the memory.
pub fn render_with(
    data: &PlotData,
    heaps: &Heaps,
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
    ensure!(
        kind != Kind::Timeline || data.tracks.iter().flat_map(|it| &it.points).any(has_value),
        "there are no samples for a timeline. Use --kind comparison or heatmap"
    );
    ensure!(
        style.size.0 * style.size.1 * style.dpi.powi(2) <= MAX_PIXELS,
        "that image would have over 100 million pixels. Lower --size or --dpi"
    );
    match format {
        Format::Html => page::html(data, heaps, kind, style).map(String::into_bytes),
        Format::Svg => svg::render(data, functions(data), kind, style).map(String::into_bytes),
        Format::Png => {
            let svg = svg::render(data, functions(data), kind, style)?;
            png::rasterize(&svg, style.dpi / svg::DPI)
        }
    }
}

/// The dashboard in the default style. Unlike [`render`], this succeeds with nothing to plot, as
/// the page still shows the findings and caveats.
pub fn dashboard(data: &PlotData) -> Result<String> {
    dashboard_with(data, &Heaps::default())
}

/// Like [`dashboard`], and names the variables that hold the memory.
pub fn dashboard_with(data: &PlotData, heaps: &Heaps) -> Result<String> {
    page::html(data, heaps, Kind::Dashboard, &Style::default())
}

/// The functions and ranges of the main track or, if it has none, of the first track that has any.
pub fn functions(data: &PlotData) -> &[FunctionRow] {
    let tracks = data.main_track().map(|index| &data.tracks[index]).into_iter().chain(&data.tracks);
    tracks.map(|track| &track.functions[..]).find(|rows| !rows.is_empty()).unwrap_or_default()
}

#[cfg(test)]
mod tests;
