//! A recording of one stretch of a trace, such as a notebook's cell.

use std::path::Path;

use anyhow::{Context as _, Result};

use crate::files::output;
use crate::model::{Event, Extension, Fact, HeapWalk, Nanos, ProcessId, WITHOUT_EBPF, WalkFailure};
use crate::recording::Recorder;
use crate::session::pipeline::EventPipeline;

/// A stretch that has ended, and whose recording is still open.
pub struct Excerpt {
    recorder: Recorder,
    end: Nanos,
}

impl Excerpt {
    /// From now on, `pipeline` records to `path`.
    pub fn start(pipeline: &mut EventPipeline, path: &Path) -> Result<()> {
        let checkpoint = pipeline.ledger.checkpoint(pipeline.ledger.duration);
        // A higher peak from before the stretch would be shown in place of its own.
        let is_own = |it: &Event| !matches!(it.as_fact(), Some(Fact::EarlierPeaks { .. }));
        let checkpoint: Vec<_> =
            checkpoint.into_iter().filter(is_own).map(without_advice_on_flags).collect();
        let start = || Recorder::start(output::create_recording(path)?, &checkpoint);
        pipeline.record_to(start().with_context(|| format!("cannot write {}", path.display()))?);
        Ok(())
    }

    pub fn stop(pipeline: &mut EventPipeline) -> Option<Self> {
        Some(Self { recorder: pipeline.take_recorder()?, end: pipeline.ledger.duration })
    }

    /// The job has waited for `walk`, so that describes the end, and its time is left out.
    pub fn close(self, process: ProcessId, walk: Result<Box<HeapWalk>, WalkFailure>) -> Result<()> {
        let Self { mut recorder, end } = self;
        let at_the_end = |walk: Box<_>| Extension::Heap(HeapWalk { started: end, ..*walk }.into());
        let walk = walk.map_or_else(Extension::HeapUnreadable, at_the_end);
        recorder.record(vec![
            Event::fact(end, process, walk.into()),
            Event::fact(end, ProcessId::NODE, Fact::Closed),
        ]);
        recorder.close()
    }
}

/// The note on a missing eBPF recommends `--sudo`, which the Python package has no way to give.
fn without_advice_on_flags(event: Event) -> Event {
    match event.as_fact() {
        Some(Fact::Note { text }) if text.starts_with(WITHOUT_EBPF) => {
            let text = format!("{WITHOUT_EBPF}, so other libraries' memory has no call sites.");
            Event::fact(event.time, event.process, Fact::Note { text })
        }
        _ => event,
    }
}
