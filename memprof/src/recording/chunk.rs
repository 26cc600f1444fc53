//! Frequent events as delta-encoded columns, compressed.
//!
//! A training step repeats the one before, and so do its columns; zstd finds that.

use std::io::{self, Read as _, Write as _};
use std::num::NonZeroU64;

use super::fields::{self, FIELD_COUNTS, MAX_FIELDS, TAGS};
use crate::model::{Event, ProcessId};

pub const MAX_EVENTS: usize = 1 << 16;

/// The columns that every event has: tag, time, process, thread and stack.
const SHARED_COLUMNS: usize = 5;
const COLUMNS: usize = SHARED_COLUMNS + TAGS * MAX_FIELDS;
const MAX_VARINT_BYTES: usize = 10;
/// The size limit of a chunk before compression. A larger one is damaged.
const MAX_CHUNK_BYTES: usize =
    (MAX_EVENTS * (SHARED_COLUMNS + MAX_FIELDS) + COLUMNS) * MAX_VARINT_BYTES;

fn first_column(tag: u8) -> usize {
    SHARED_COLUMNS + usize::from(tag) * MAX_FIELDS
}

/// Facts among `events` are left out.
pub fn encode(events: &[Event]) -> io::Result<Vec<u8>> {
    let mut columns = vec![ColumnWriter::default(); COLUMNS];
    for event in events {
        let Some((tag, fields)) = fields::flatten(&event.kind) else { continue };
        let shared =
            [tag.into(), event.time, event.process.0, event.thread.into(), event.stack.into()];
        columns.iter_mut().zip(shared).for_each(|(column, value)| column.push(value));
        let own = &mut columns[first_column(tag)..][..FIELD_COUNTS[usize::from(tag)]];
        own.iter_mut().zip(fields).for_each(|(column, value)| column.push(value));
    }
    let mut lengths = ColumnWriter::default();
    lengths.push(COLUMNS as u64);
    columns.iter().for_each(|column| lengths.push(column.bytes.len() as u64));

    let mut encoder = zstd::Encoder::new(Vec::new(), zstd::DEFAULT_COMPRESSION_LEVEL)?;
    encoder.include_checksum(true)?;
    for column in [&lengths].into_iter().chain(&columns) {
        encoder.write_all(&column.bytes)?;
    }
    encoder.finish()
}

/// Returns `None` if the chunk is damaged. The checksum is tested before any event goes to `sink`.
pub fn decode(chunk: &[u8], mut sink: impl FnMut(Event)) -> Option<()> {
    let mut bytes = Vec::new();
    zstd::Decoder::with_buffer(chunk)
        .ok()?
        .take(MAX_CHUNK_BYTES as u64)
        .read_to_end(&mut bytes)
        .ok()?;

    let mut header = ColumnReader { bytes: &bytes, previous: 0 };
    let count = header.next().filter(|&count| count <= COLUMNS as u64)?;
    let lengths: Vec<u64> = (0..count).map(|_| header.next()).collect::<Option<_>>()?;
    let mut rest = header.bytes;
    let mut columns = Vec::with_capacity(COLUMNS);
    for length in lengths {
        columns.push(ColumnReader {
            bytes: rest.split_off(..usize::try_from(length).ok()?)?,
            previous: 0,
        });
    }

    for _ in 0..MAX_EVENTS {
        if columns.get(..SHARED_COLUMNS)?[0].bytes.is_empty() {
            break;
        }
        let tag = u8::try_from(columns[0].next()?).ok()?;
        let (time, process) = (columns[1].next()?, ProcessId(columns[2].next()?));
        let (thread, stack) =
            (columns[3].next()?.try_into().ok()?, columns[4].next()?.try_into().ok()?);
        let mut values = [0; MAX_FIELDS];
        let own = columns
            .get_mut(first_column(tag)..)?
            .get_mut(..*FIELD_COUNTS.get(usize::from(tag))?)?;
        for (value, column) in values.iter_mut().zip(own) {
            *value = column.next()?;
        }
        sink(Event { time, process, thread, stack, kind: fields::rebuild(tag, values)? });
    }
    columns.iter().all(|column| column.bytes.is_empty()).then_some(())
}

/// Each value is its difference from the one before, zigzagged, as a LEB128 integer.
#[derive(Clone, Default)]
struct ColumnWriter {
    bytes: Vec<u8>,
    previous: u64,
}

impl ColumnWriter {
    fn push(&mut self, value: u64) {
        let difference = value.wrapping_sub(self.previous) as i64;
        self.previous = value;
        let mut rest = (difference << 1 ^ difference >> 63) as u64;
        while rest >= 0x80 {
            self.bytes.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.bytes.push(rest as u8);
    }
}

struct ColumnReader<'a> {
    bytes: &'a [u8],
    previous: u64,
}

impl ColumnReader<'_> {
    #[inline]
    fn next(&mut self) -> Option<u64> {
        let zigzag = self.short_varint().or_else(|| self.varint())?;
        self.previous = self.previous.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg());
        Some(self.previous)
    }

    /// Reads up to 8 bytes with no branch on their number, which the CPU cannot predict.
    #[inline]
    fn short_varint(&mut self) -> Option<u64> {
        let word = u64::from_le_bytes(*self.bytes.first_chunk()?);
        let last_bytes = !word & 0x8080_8080_8080_8080;
        self.bytes =
            self.bytes.get(NonZeroU64::new(last_bytes)?.trailing_zeros() as usize / 8 + 1..)?;
        let groups = word & (last_bytes ^ (last_bytes - 1));
        let pairs = (groups & 0x007f_007f_007f_007f) | ((groups & 0x7f00_7f00_7f00_7f00) >> 1);
        let quads = (pairs & 0x0000_3fff_0000_3fff) | ((pairs & 0x3fff_0000_3fff_0000) >> 2);
        Some((quads & 0x0fff_ffff) | ((quads & 0x0fff_ffff_0000_0000) >> 4))
    }

    fn varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = *self.bytes.split_off_first()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }
}
