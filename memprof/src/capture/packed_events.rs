//! A batch of events in a message: the frequent ones as rows of words, which cost a fraction of
//! what serde takes to encode and decode them, and then the facts.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::{Event, ProcessId};
use crate::recording::fields::{self, Fields};

/// The tag, the time, the process, the thread with the stack, and the fields.
type Row = [u64; 4 + fields::MAX_FIELDS];

/// The tag of a row that stands for the next fact.
const FACT: u64 = u64::MAX;

/// serde would write a plain slice a byte at a time.
struct Bytes<'a>(&'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

pub fn serialize<S: Serializer>(events: &[Event], serializer: S) -> Result<S::Ok, S::Error> {
    let mut facts = Vec::new();
    let row_of = |event| {
        let &Event { time, process, thread, stack, ref kind } = event;
        let Some((tag, [a, b, c, d, e])) = fields::flatten(kind) else {
            facts.push(event);
            return [FACT; _];
        };
        [tag.into(), time, process.0, u64::from(thread) << 32 | u64::from(stack), a, b, c, d, e]
    };
    let rows: Vec<Row> = events.iter().map(row_of).collect();
    (Bytes(bytemuck::cast_slice(&rows)), facts).serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Event>, D::Error> {
    let (rows, facts) = <(&[u8], Vec<Event>)>::deserialize(deserializer)?;
    let (rows, mut facts) = (rows.chunks_exact(size_of::<Row>()), facts.into_iter());
    let mut events = Vec::with_capacity(rows.len());
    for row in rows {
        let [tag, time, process, place, values @ ..]: Row = bytemuck::pod_read_unaligned(row);
        let rebuild = |values: Fields| {
            let kind = fields::rebuild(tag.try_into().ok()?, values)?;
            let (thread, stack) = ((place >> 32) as u32, place as u32);
            Some(Event { time, process: ProcessId(process), thread, stack, kind })
        };
        let event = if tag == FACT { facts.next() } else { rebuild(values) };
        events.push(event.ok_or_else(|| D::Error::custom("a row is no event"))?);
    }
    Ok(events)
}
