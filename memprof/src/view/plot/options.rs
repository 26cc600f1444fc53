//! What to plot, and how. The doc comments of the enums' variants are `--help` text.

use clap::ValueEnum;
use serde::Serialize;

use crate::analysis::FunctionRow;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// An overview of the run; as HTML, with findings, flame graphs and every other plot
    Dashboard,
    /// Allocated, reserved and used memory over time
    Timeline,
    /// A bar chart that ranks functions and ranges by --metric
    Comparison,
    /// A heatmap of time and memory per function and range
    Heatmap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// An interactive page in one file, which works offline
    Html,
    /// A raster image
    Png,
    /// A vector image
    Svg,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Metric {
    /// Total bytes allocated in the function or range
    MemoryAllocated,
    /// Time spent in the range, or an estimate of it for a function
    ExecutionTime,
    /// Peak live bytes allocated in the function or range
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
    /// Width and height, in inches.
    pub size: (f64, f64),
    pub dpi: f64,
    /// Font sizes in points: tick labels and values, titles, and axis labels.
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

impl Palette {
    /// Colors for series, ordered so that neighbors contrast.
    pub(super) fn colors(self) -> Vec<[u8; 3]> {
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

    /// A heatmap cell's color, for a `share` from 0 to 1.
    pub(super) fn heat(self, share: f64) -> [u8; 3] {
        match self {
            Self::Viridis => colorous::VIRIDIS.eval_continuous(share).into_array(),
            _ => self.colors()[0].map(|full| (245.0 + (f64::from(full) - 245.0) * share) as u8),
        }
    }
}

impl Metric {
    pub(super) fn of(self, row: &FunctionRow) -> f64 {
        match self {
            Self::MemoryAllocated => row.allocated_bytes as f64,
            Self::ExecutionTime => row.seconds,
            Self::PeakMemory => row.peak_bytes as f64,
        }
    }
}
