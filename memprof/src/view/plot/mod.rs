//! Pictures of a [`PlotData`]: a page for a browser, or an SVG or PNG that needs none.

mod drawing;
mod page;
mod raster;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use crate::analysis::{FunctionRow, PlotData};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Dashboard,
    Timeline,
    Comparison,
    Heatmap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Html,
    Png,
    Svg,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Metric {
    MemoryAllocated,
    ExecutionTime,
    PeakMemory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Palette {
    Viridis,
    Deep,
    Muted,
    Bright,
    Pastel,
    Dark,
    Colorblind,
}

#[derive(Clone, Copy, Debug)]
pub struct Style {
    /// In inches.
    pub size: (f64, f64),
    pub dpi: f64,
    /// In points: of the ticks and values, the titles, and the axes' names.
    pub font_sizes: [f64; 3],
    pub palette: Palette,
    pub metric: Metric,
    /// All tracks go on one pair of axes, each from its own start.
    pub overlay: bool,
}

impl Default for Style {
    fn default() -> Self {
        Self {
            size: (12.0, 8.0),
            dpi: 100.0,
            font_sizes: [10.0, 14.0, 12.0],
            palette: Palette::Viridis,
            metric: Metric::MemoryAllocated,
            overlay: false,
        }
    }
}

pub fn render(story: &PlotData, kind: Kind, format: Format, style: &Style) -> Result<Vec<u8>> {
    ensure!(
        !story.tracks.is_empty(),
        "there is nothing to plot, as no process's memory was recorded. Record again while the job runs"
    );
    ensure!(
        !matches!(kind, Kind::Comparison | Kind::Heatmap) || !functions(story).is_empty(),
        "there are no functions or ranges to plot. Record at level tensor, or use --kind timeline"
    );
    let has_figure = |it: &crate::analysis::Point| it.allocated_bytes.or(it.used_bytes).is_some();
    ensure!(
        kind != Kind::Timeline || story.tracks.iter().flat_map(|it| &it.points).any(has_figure),
        "there are no samples for a timeline. Use --kind comparison or heatmap"
    );
    ensure!(
        style.size.0 * style.size.1 * style.dpi.powi(2) <= 1e8,
        "that picture would have over 100 million pixels. Lower --size or --dpi"
    );
    match format {
        Format::Html => page::html(story, kind, style).map(String::into_bytes),
        Format::Svg => drawing::svg(story, kind, style).map(String::into_bytes),
        Format::Png => {
            raster::png(&drawing::svg(story, kind, style)?, style.dpi / drawing::DOTS_AN_INCH)
        }
    }
}

/// Even with nothing to plot, it shows the findings and why.
pub fn dashboard(story: &PlotData) -> Result<String> {
    page::html(story, Kind::Dashboard, &Style::default())
}

pub fn functions(story: &PlotData) -> &[FunctionRow] {
    let tracks =
        story.main_track().map(|index| &story.tracks[index]).into_iter().chain(&story.tracks);
    tracks.map(|track| &track.functions[..]).find(|rows| !rows.is_empty()).unwrap_or_default()
}

impl Palette {
    /// Neighbours differ clearly.
    fn colours(self) -> Vec<[u8; 3]> {
        let named: [u32; 10] = match self {
            Self::Viridis => {
                let stops = [0.3, 0.62, 0.9, 0.12, 0.48, 0.78, 0.2, 0.55, 0.98, 0.4];
                return stops
                    .map(|stop| colorous::VIRIDIS.eval_continuous(stop).into_array())
                    .into();
            }
            Self::Deep => [
                0x4c72b0, 0xdd8452, 0x55a868, 0xc44e52, 0x8172b3, 0x937860, 0xda8bc3, 0x8c8c8c,
                0xccb974, 0x64b5cd,
            ],
            Self::Muted => [
                0x4878d0, 0xee854a, 0x6acc64, 0xd65f5f, 0x956cb4, 0x8c613c, 0xdc7ec0, 0x797979,
                0xd5bb67, 0x82c6e2,
            ],
            Self::Bright => [
                0x023eff, 0xff7c00, 0x1ac938, 0xe8000b, 0x8b2be2, 0x9f4800, 0xf14cc1, 0xa3a3a3,
                0xffc400, 0x00d7ff,
            ],
            Self::Pastel => [
                0xa1c9f4, 0xffb482, 0x8de5a1, 0xff9f9b, 0xd0bbff, 0xdebb9b, 0xfab0e4, 0xcfcfcf,
                0xfffea3, 0xb9f2f0,
            ],
            Self::Dark => [
                0x001c7f, 0xb1400d, 0x12711c, 0x8c0800, 0x591e71, 0x592f0d, 0xa23582, 0x3c3c3c,
                0xb8850a, 0x006374,
            ],
            Self::Colorblind => [
                0x0173b2, 0xde8f05, 0x029e73, 0xd55e00, 0xcc78bc, 0xca9161, 0xfbafe4, 0x949494,
                0xece133, 0x56b4e9,
            ],
        };
        named.map(|rgb| [(rgb >> 16) as u8, (rgb >> 8) as u8, rgb as u8]).into()
    }

    /// From little, at 0, to much, at 1.
    fn heat(self, share: f64) -> [u8; 3] {
        match self {
            Self::Viridis => colorous::VIRIDIS.eval_continuous(share).into_array(),
            _ => self.colours()[0].map(|full| (245.0 + (f64::from(full) - 245.0) * share) as u8),
        }
    }
}

impl Metric {
    fn of(self, row: &FunctionRow) -> f64 {
        match self {
            Self::MemoryAllocated => row.allocated_bytes as f64,
            Self::ExecutionTime => row.seconds,
            Self::PeakMemory => row.peak_bytes as f64,
        }
    }
}
