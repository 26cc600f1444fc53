//! A finished history, before it is packed.

use std::collections::BTreeMap;

use serde::Serialize;

use super::catalog::Catalog;
use super::holdings::Holdings;
use super::position::Turn;
use super::rows::Rows;
use super::sightings::Shape;
use crate::analysis::devices::Point;
use crate::model::Nanos;

/// An image is drawn from the extremes of this many intervals, or up to twice as many.
const IMAGE_INTERVALS: u64 = 600;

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
