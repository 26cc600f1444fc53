//! The map of a pool's segments and their blocks, with the segments that have holes first.

use serde::Serialize;

use super::site_name::site_name;
use crate::analysis::device_view::DeviceView;
use crate::model::{BlockState, Segment};

const MAX_BARS_IN_ALL: usize = 8000;
/// Past this many bars, the rest of a segment becomes one live bar and one free bar.
const MAX_BARS: usize = 1600;
/// Live blocks below one part in this many of the largest segment are merged.
const RESOLUTION: u64 = 400;

#[derive(Serialize)]
pub struct SegmentMap {
    pub stream: u64,
    /// Each block's size and, unless it is free, its call site.
    pub blocks: Vec<(u64, Option<String>)>,
}

pub(super) fn segments(view: &DeviceView) -> Vec<SegmentMap> {
    let read = view.account.pool.table.as_ref().map(|it| it.1.clone());
    let table = read.or_else(|| view.process.probed_table(view.device()));
    let mut segments = table.unwrap_or_default().segments;
    let min_size = segments.iter().map(Segment::size).max().unwrap_or(0) / RESOLUTION;
    segments.sort_by_cached_key(|segment| {
        let (free, size) = (segment.bytes_in(BlockState::Inactive), segment.size());
        std::cmp::Reverse((0 < free && free < size, free, size))
    });
    let mut bars = 0;
    let maps = segments.iter().map(|segment| draw(view, segment, min_size));
    maps.take_while(|map| {
        bars += map.blocks.len();
        bars <= MAX_BARS_IN_ALL
    })
    .collect()
}

fn draw(view: &DeviceView, segment: &Segment, min_size: u64) -> SegmentMap {
    let mut blocks: Vec<(u64, Option<String>)> = Vec::new();
    let mut rest = [(0_u64, Some("other live blocks".into())), (0, None)];
    for (address, block) in segment.placed_blocks() {
        let is_free = block.state == BlockState::Inactive;
        if blocks.len() == MAX_BARS {
            let bytes = &mut rest[usize::from(is_free)].0;
            *bytes = bytes.saturating_add(block.size);
            continue;
        }
        let site = view.account.pool.tensors.site_of(address);
        let label =
            (!is_free).then(|| site.map_or("live".into(), |it| site_name(view.ledger, Some(it))));
        match blocks.last_mut() {
            Some((size, Some(known))) if !is_free && *size < min_size && block.size < min_size => {
                *size += block.size;
                if label.as_ref() != Some(known) {
                    *known = "several sites".into();
                }
            }
            _ => blocks.push((block.size, label)),
        }
    }
    blocks.extend(rest.into_iter().filter(|&(bytes, _)| bytes > 0));
    SegmentMap { stream: segment.stream, blocks }
}
