//! A surveyed job, which can be replayed any number of times.

use anyhow::Result;

use super::allocator::{SegmentOrder, Settings};
use super::extract::Extractor;
use super::job::{Card, Job, UNLIMITED};
use super::lane::{Lane, Outcome, Rules};
use super::survey::Survey;
use super::turn::Turn;
use super::turn_builder::Consumer;
use crate::analysis::harness::Harness;
use crate::model::words::{count, counted};
use crate::model::{ImportedFile, Library};

pub(super) struct Tape<'a> {
    pub job: Job<'a>,
    pub survey: Survey,
}

struct EachTurn<F>(F);

impl<F: FnMut(&Turn)> Consumer for EachTurn<F> {
    fn on_turn(&mut self, turn: Turn) {
        if !turn.ops.is_empty() {
            self.0(&turn);
        }
    }
}

impl<'a> Tape<'a> {
    pub fn open(job: Job<'a>) -> Result<Self> {
        let mut survey = Survey::new(&job);
        Extractor::run(&job, &mut survey)?;
        Ok(Self { job, survey })
    }

    /// Also replays the job, with the recorded settings and card unless others are given. That
    /// shares the survey's pass, unless the survey learns something that changes it.
    pub fn open_and_replay(
        job: Job<'a>,
        settings: Option<&Settings>,
        capacity: Option<u64>,
    ) -> Result<(Self, Outcome)> {
        let mut tape = Self { survey: Survey::new(&job), job };
        let settings = settings.unwrap_or(&tape.survey.settings).clone();
        let (card, rules) = (tape.card(capacity), tape.rules());
        tape.survey.rider = Some(tape.lane(&settings, card));
        Extractor::run(&tape.job, &mut tape.survey)?;
        let outcome = match tape.survey.rider.take() {
            Some(lane) if (card, rules) == (tape.card(capacity), tape.rules()) => lane.outcome(),
            _ => tape.run(vec![tape.lane(&settings, tape.card(capacity))])?[0],
        };
        Ok((tape, outcome))
    }

    /// Plays every turn that has an op.
    pub fn play(&self, sink: impl FnMut(&Turn)) -> Result<()> {
        if self.survey.is_cached() {
            self.survey.turns.iter().for_each(sink);
            return Ok(());
        }
        Extractor::run(&self.job, &mut EachTurn(sink))
    }

    /// The library that ran the request which failed, or else the peak's.
    pub fn harness(&self) -> Option<Harness> {
        let stack = self.survey.fatal.map_or(self.survey.peak_stack, |it| it.stack);
        Harness::of(&self.job.view.ledger.stacks, stack)
    }

    pub fn lane(&self, settings: &Settings, card: Card) -> Lane {
        Lane::new(settings.clone(), card, self.rules())
    }

    fn rules(&self) -> Rules {
        let device_bytes = self.job.view.capacity().map(|_| self.job.own_card().device_bytes);
        Rules {
            order: self.survey.check.order(),
            device_bytes,
            configured_limit: device_bytes.and_then(|it| self.survey.settings.limit(it)),
            fatal: self.survey.fatal.map(|it| it.block),
        }
    }

    /// A card of this capacity, or else the recorded one.
    pub fn card(&self, capacity: Option<u64>) -> Card {
        capacity.map_or_else(|| self.recorded_card(), |it| self.job.card(it))
    }

    /// Replays all the lanes in one pass.
    pub fn run(&self, mut lanes: Vec<Lane>) -> Result<Vec<Outcome>> {
        self.play(|turn| lanes.iter_mut().for_each(|lane| lane.run(turn.step, &turn.ops)))?;
        Ok(lanes.iter().map(Lane::outcome).collect())
    }

    /// The recorded card, beside the other processes. Their samples are from one moment, so the
    /// room is kept between what the driver gave the job and what it refused.
    pub fn recorded_card(&self) -> Card {
        let (card, granted) = (self.job.own_card(), self.survey.peak_footprint.min(UNLIMITED));
        let room = match self.survey.fatal.and_then(|it| it.refused_footprint) {
            // Another process has grown since the job's own peak.
            Some(refused) if granted >= refused => {
                self.sampled_room().min(refused.saturating_sub(1))
            }
            _ if self.is_room_known() => self.sampled_room().max(granted),
            _ => granted,
        };
        Card { room, ..card }
    }

    /// Whether the samples explain why the driver refused the job, if it did.
    pub fn is_room_known(&self) -> bool {
        let refused = self.survey.fatal.and_then(|it| it.refused_footprint);
        refused.is_none_or(|it| self.sampled_room() < it)
    }

    fn sampled_room(&self) -> u64 {
        let sampled = self.job.own_card().room.saturating_sub(self.job.used_by_others());
        self.job.stated_room().unwrap_or(sampled)
    }

    /// Why a replay may differ from a rerun. `None` if it reproduces the recording.
    pub fn inexact_because(&self) -> Option<String> {
        let (view, survey) = (&self.job.view, &self.survey);
        let has_no_request = survey.unknown_requests > 0 && survey.conf.is_none();
        Some(if !self.job.has_caching_allocator() {
            "the job uses another allocator than PyTorch's caching allocator".into()
        } else if view.ledger.imported_file() == Some(ImportedFile::ProfilerTrace) {
            "a profiler trace has no requested sizes or streams".into()
        } else if view.ledger.resumed.is_some() && view.ledger.is_imported() {
            "the snapshot's history lacks the job's start".into()
        } else if view.ledger.resumed.is_some() {
            "the recording is a part of a longer trace, and lacks the pool's history".into()
        } else if view.attached_late(Library::is_framework) {
            "memprof attached late, after the job had begun to allocate".into()
        } else if view.process.has_missed_events() {
            "events were lost".into()
        } else if has_no_request {
            "the recording has no requested sizes or streams, as is true of all in format 1".into()
        } else if survey.unknown_requests > 0 {
            let unknown = counted(survey.unknown_requests, "allocation", "allocations");
            format!("the requested size and stream of {unknown} could not be read")
        } else if let Some(reason) = &survey.unparsed {
            format!("the job's settings are not modelled ({reason})")
        } else if !survey.check.has_passed() {
            let suspects = if survey.has_side_stream { "record_stream(), " } else { "" };
            format!(
                "the replay departs from the recording after {} of {} allocations. The job may use \
                 {suspects}CUDA graphs or a MemPool",
                count(survey.check.agreed),
                count(survey.requests)
            )
        } else if self.job.is_context_in_doubt() {
            "the trace ends while the pool was changing, so the size of the context is uncertain"
                .into()
        } else {
            return None;
        })
    }

    /// Whether a replay that differs from the recording must guess the order of new segments.
    pub fn guesses_addresses(&self, settings: &Settings) -> bool {
        self.survey.check.order() == SegmentOrder::LowestAddress && !settings.expandable_segments
    }
}
