//! A history as the dashboard's `history.js` reads it.

use std::io::BufWriter;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;

use super::coarse;
use super::contents::Contents;
use crate::analysis::plot_data::{SegmentMap, Track};

/// JSON, in gzip and then Base64. Millions of numbers would not fit the page as text.
#[derive(Clone, Serialize)]
pub(crate) struct History(String);

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    contents: &'a Contents,
    ranges: &'a [(String, f64, f64)],
    /// The last block table that was read, for the moments that have no map.
    table: &'a [SegmentMap],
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
