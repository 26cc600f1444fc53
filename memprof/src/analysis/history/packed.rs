//! A finished history, as the dashboard's `history.js` reads it.

use std::collections::BTreeMap;
use std::io::BufWriter;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;

use super::catalog::Catalog;
use super::coarse;
use super::holdings::Holdings;
use super::plan::Turn;
use super::rows::Rows;
use super::sightings::Shape;
use crate::analysis::devices::Point;
use crate::analysis::plot_data::{SegmentMap, Track};
use crate::model::Nanos;

/// An image is drawn from the extremes of this many intervals, or up to twice as many.
const IMAGE_INTERVALS: u64 = 600;

/// JSON, in gzip and then Base64. Millions of numbers would not fit the page as text.
#[derive(Clone, Serialize)]
pub(crate) struct History(String);

#[derive(Default, Serialize)]
pub(in crate::analysis) struct Contents {
    pub(super) rows: Rows,
    pub(super) end: Nanos,
    /// The times in which every change has a row.
    pub(super) exact: Vec<(Nanos, Nanos)>,
    /// At other times, the rows are the extremes of intervals this long.
    pub(super) interval: Nanos,
    pub(super) turn: Option<Turn>,
    /// All the turns in `exact`, and some of the others.
    pub(super) turn_starts: Vec<(u32, Nanos)>,
    pub(super) typical_turn: Option<u32>,
    /// What follows the optimizer's last step is none.
    pub(super) last_turn: u32,
    #[serde(flatten)]
    pub(super) holdings: Holdings,
    #[serde(flatten)]
    pub(super) catalog: Catalog,
    pub(super) shapes: BTreeMap<String, Vec<Shape>>,
    pub(super) special_segments: Vec<(u64, String, bool)>,
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    contents: &'a Contents,
    ranges: &'a [(String, f64, f64)],
    /// The last block table that was read, for the moments that have no map.
    table: &'a [SegmentMap],
}

impl Contents {
    /// Empty if the process had nothing in the stretch.
    pub fn points(&self) -> Vec<Point> {
        if self.rows.flags.is_empty() {
            Vec::new()
        } else {
            self.rows.points(self.end, IMAGE_INTERVALS)
        }
    }
}

impl History {
    pub(in crate::analysis) fn pack(contents: &Contents, track: &Track) -> Result<Self> {
        let mut writer = BufWriter::new(GzEncoder::new(Vec::new(), Compression::new(4)));
        let json = Json { contents, ranges: &track.ranges, table: &track.segments };
        serde_json::to_writer(&mut writer, &json)?;
        let bytes = writer.into_inner().map_err(|it| it.into_error())?.finish()?;
        Ok(Self(BASE64_STANDARD.encode(bytes)))
    }

    /// What `track` itself has: each interval's highest values, the peak and the end.
    pub fn coarse(track: &Track) -> Result<Self> {
        Self::pack(&coarse::contents(track), track)
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }
}
