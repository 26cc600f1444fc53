//! Replays each change, for what it saves and for whether it gets the job past its OOM.

use std::borrow::Cow;

use anyhow::Result;

use super::changes::{Change, ChangeKind, Effect};
use super::edits::{Edit, Scene};
use super::job::Card;
use super::lane::{Lane, Outcome};
use super::projection;
use super::sizing::Sizer;
use super::tape::Tape;
use super::turn::{Op, Turn};
use crate::model::{Role, total};

const ADAM_MOMENTS: u64 = 2;

pub(super) struct Replayed {
    pub change: Change,
    /// How much lower the peak is: of reserved for a setting, and else of allocated.
    pub saves: u64,
    /// Whether the replay fails nowhere on the recorded card.
    pub fits: bool,
    /// Whether it also fails nowhere in what the job would do next, if that can be projected.
    pub completes: Option<bool>,
}

pub(super) struct Savings {
    /// The replay with no change, on the recorded card.
    pub baseline: Outcome,
    /// The peak of allocated, including a request that failed.
    pub peak: u64,
    pub changes: Vec<Replayed>,
}

/// The replays of one change, or of none.
#[derive(Clone)]
struct Trial<'a> {
    edit: Option<&'a Edit>,
    /// The edit has changed nothing yet, so its lanes would only repeat those with no change.
    is_idle: bool,
    on_card: Lane,
    /// A replay that fails has no peak to compare, so a job that failed also gets a roomy card.
    roomy: Option<Lane>,
    /// Replays what the job would do next: the rest of the failed turn, or a later step.
    projected: Option<Lane>,
}

impl Trial<'_> {
    fn ops<'a>(&self, scene: Scene<'a>) -> Cow<'a, [Op]> {
        self.edit.map_or(Cow::Borrowed(&scene.turn.ops), |edit| edit.apply(scene).into())
    }

    fn wake(&mut self, unchanged: &Self) {
        if self.is_idle {
            *self = Self { edit: self.edit, ..unchanged.clone() };
        }
    }

    fn run(&mut self, step: u32, ops: &[Op], with_projected: bool) {
        let projected = self.projected.as_mut().filter(|_| with_projected);
        let lanes = [&mut self.on_card].into_iter().chain(&mut self.roomy).chain(projected);
        lanes.for_each(|lane| lane.run(step, ops));
    }

    fn unconstrained(&self) -> Outcome {
        self.roomy.as_ref().unwrap_or(&self.on_card).outcome()
    }
}

impl Tape<'_> {
    pub fn savings(&self, changes: Vec<Change>) -> Result<Savings> {
        let mut trials: Vec<_> = changes.iter().map(|it| self.trial(Some(&it.effect))).collect();
        let mut unchanged = self.trial(None);
        self.run_trials(&mut trials, &mut unchanged)?;
        let (baseline, peak) =
            (unchanged.on_card.outcome(), unchanged.unconstrained().peak_allocated);
        // How much a pool reserves depends on its card, so that is always the recorded one.
        let reserved = baseline.failure.map_or(baseline.peak_reserved, |it| it.wanted);
        let result = |(change, trial): (&Change, &Trial)| {
            let trial = if trial.is_idle { &unchanged } else { trial };
            let saves = match (change.kind, trial.on_card.outcome(), trial.unconstrained()) {
                (ChangeKind::Settings, Outcome { failure: Some(_), .. }, _) => 0,
                (ChangeKind::Settings, after, _) => reserved.saturating_sub(after.peak_reserved),
                (.., Outcome { failure: Some(_), .. }) => 0,
                (.., after) => peak.saturating_sub(after.peak_allocated),
            };
            let fits = |lane: &Lane| lane.outcome().failure.is_none();
            (saves, fits(&trial.on_card), trial.projected.as_ref().map(fits))
        };
        let results: Vec<_> = changes.iter().zip(&trials).map(result).collect();
        let replayed =
            |(change, (saves, fits, completes))| Replayed { change, saves, fits, completes };
        Ok(Savings {
            baseline,
            peak,
            changes: changes.into_iter().zip(results).map(replayed).collect(),
        })
    }

    fn trial<'a>(&self, effect: Option<&'a Effect>) -> Trial<'a> {
        let (settings, edit) = match effect {
            Some(Effect::Settings(settings)) => (settings, None),
            Some(Effect::Edit(edit)) => (&self.survey.settings, Some(edit)),
            None => (&self.survey.settings, None),
        };
        let roomy = self.survey.fatal.map(|_| self.lane(settings, Card::ROOMY));
        let card = self.recorded_card();
        let tighter =
            self.future_state().map(|it| Card { room: card.room.saturating_sub(it), ..card });
        let tighter = tighter.map(|card| self.lane(settings, card));
        Trial {
            edit,
            is_idle: edit.is_some(),
            on_card: self.lane(settings, card),
            roomy,
            projected: tighter,
        }
    }

    /// What Adam would add in later steps, if the job died before its first optimizer step.
    fn future_state(&self) -> Option<u64> {
        let model = &self.survey.model;
        self.survey.fatal.filter(|it| it.step <= 1 && !it.is_in_optimizer)?;
        let trained = &model
            .at_oom
            .as_ref()
            .filter(|_| model.with_role(Role::OptimizerState).next().is_none())?
            .heap
            .trained;
        let bytes = total(trained.iter().map(|&(size, _, count)| size.saturating_mul(count)));
        Some(bytes.saturating_mul(ADAM_MOMENTS)).filter(|&it| it > 0)
    }

    fn run_trials<'a>(&self, trials: &mut [Trial<'a>], unchanged: &mut Trial<'a>) -> Result<()> {
        let (survey, stacks) = (&self.survey, &self.job.view.ledger.stacks);
        let sizer = Sizer::new(stacks, &survey.model);
        let (mut previous, is_replayed) = (None::<Turn>, self.future_state().is_some());
        self.play(|turn| {
            let fatal = survey
                .fatal
                .filter(|it| it.turn == turn.number)
                .zip(previous.take().filter(|_| !is_replayed));
            let completed = fatal.and_then(|(oom, previous)| {
                projection::completed(&previous, turn, oom.block, &sizer)
            });
            if let Some(turn) = &completed {
                let scene = Scene { turn, sizings: &sizer.sizings(turn), stacks, survey };
                for trial in &mut *trials {
                    trial.wake(unchanged);
                    let ops = trial.ops(scene);
                    trial.projected.insert(trial.on_card.clone()).run(turn.step, &ops);
                }
            }
            let scene = Scene { turn, sizings: &sizer.sizings(turn), stacks, survey };
            for trial in &mut *trials {
                let ops = trial.ops(scene);
                if !trial.is_idle || *ops != turn.ops {
                    trial.wake(unchanged);
                    trial.run(turn.step, &ops, is_replayed);
                }
            }
            unchanged.run(turn.step, &turn.ops, is_replayed);
            previous = survey.fatal.filter(|it| it.turn == turn.number + 1).map(|_| turn.clone());
        })
    }
}
