//! Replays a recording.

use std::path::Path;
use std::sync::mpsc;
use std::{mem, thread};

use anyhow::{Result, bail};

use super::damage::{Damage, unreadable};
use super::header::is_recording;
use super::replay::{Mode, replay};
use super::row::Kind;
use super::source::Source;
use super::table::Table;
use crate::model::{Event, Request};

const BATCH_EVENTS: usize = 2048;
const MAX_QUEUED_BATCHES: usize = 48;

/// Gives each event to `sink`, in order, in bounded memory. It leaves out
/// [extensions](crate::model::Extension) and [requests](Request).
///
/// A recording that was never closed ends with its last whole write. Damage ends the events, and is
/// an error; [`recover`] reads past it.
pub fn read(path: &Path, sink: impl FnMut(&Event)) -> Result<()> {
    let damage = play(path, Mode::Strict, without_requests(sink))?;
    damage.description().map_or(Ok(()), |cause| Err(unreadable(path, cause)))
}

/// Like [`read`], but includes extensions, and gives every intact event of a damaged recording.
///
/// The stream then reports the damage: a [`Fact::Lost`](crate::model::Fact::Lost) follows each place
/// where a known number of events is missing, and one note of
/// [`Gap::Damage`](crate::model::Gap::Damage) comes after all other events. It is an error if
/// nothing can be read, or not the first event, without which the others would be misread.
pub fn recover(path: &Path, sink: impl FnMut(&Event)) -> Result<()> {
    recover_with_requests(path, without_requests(sink))
}

/// Like [`recover`], but includes the events that carry requests, which are for a
/// [`RequestReader`](crate::model::RequestReader). A ledger ignores them.
pub fn recover_with_requests(path: &Path, mut sink: impl FnMut(&Event)) -> Result<()> {
    play(path, Mode::Recover, &mut sink)?.note().iter().for_each(sink);
    Ok(())
}

fn without_requests(mut sink: impl FnMut(&Event)) -> impl FnMut(&Event) {
    move |event| {
        if !Request::is_encoded_in(&event.kind) {
            sink(event);
        }
    }
}

/// The number of events that [`recover_with_requests`] gives, which is an estimate if the recording
/// was never closed.
pub fn event_count(path: &Path) -> Option<u64> {
    let source = Source::open(Some(path).filter(|path| is_recording(path))?).ok()?;
    let state = source.state?;
    let last = || {
        let query = "SELECT max(rowid) FROM chunks";
        source.connect().ok()?.query_row(query, [], |row| row.get(0)).ok()
    };
    state.end.map(|end| end.events).or(state.closed_at).or_else(last)?.try_into().ok()
}

/// The event that describes the session, without reading the others. `None` if it is unreadable.
pub(crate) fn first_event(path: &Path) -> Option<Event> {
    let source = Source::open(path).ok()?;
    let database = source.connect().ok()?;
    Table::open(Kind::Facts, &source, &database).ok()?.head()?.to_fact()
}

fn play(path: &Path, mode: Mode, mut sink: impl FnMut(&Event)) -> Result<Damage> {
    let source = Source::open(path)?;
    let is_closed = source.is_closed();
    // Decoding takes a third of the time, so it has a core of its own.
    let (sender, batches) = mpsc::sync_channel(MAX_QUEUED_BATCHES);
    // Batches come back for reuse: each new one would cost its page faults.
    let (recycle, empty) = mpsc::channel();
    let decode = move || {
        let mut batch = Vec::<Event>::new();
        let outcome = replay(&source, mode, |event| {
            batch.push(event);
            if batch.len() == BATCH_EVENTS {
                let _ = sender.send(mem::replace(&mut batch, empty.try_recv().unwrap_or_default()));
            }
        });
        let _ = sender.send(batch);
        outcome
    };
    let outcome = thread::scope(|scope| {
        let decoder = scope.spawn(decode);
        for mut batch in batches {
            batch.drain(..).for_each(|event| sink(&event));
            let _ = recycle.send(batch);
        }
        decoder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    let outcome = outcome.map_err(|cause| unreadable(path, cause))?;
    match (outcome.events, outcome.damage.has_places()) {
        (0, true) => Err(unreadable(path, "none of its events can be read")),
        (0, false) if !is_closed => bail!(
            "{} holds no events: memprof was stopped before it wrote any. Record again",
            path.display()
        ),
        _ => Ok(outcome.damage),
    }
}
