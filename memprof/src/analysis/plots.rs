//! The data of the plots, with what has been added to it since its release.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::attribution::site;
use super::device_name::DeviceName;
use super::device_view::{DeviceView, device_views};
use super::devices::Point;
use super::findings::{self, Finding};
use super::history::{Allowance, History, Plan, Stretch, Survey, collect};
use super::holders::{Holdings, all_holdings};
use super::plot_data::{PlotData, Track, is_about};
use super::report::Report;
use super::units::{nanos, seconds};
use super::whatif::{self, MAX_UNASKED_EVENTS, Play, Run, Scenario, WhatIf};
use crate::ledger::Ledger;
use crate::model::{Keys, Nanos};

/// What the page's limit of 15 MB leaves for histories, beside its scripts and its other data.
const MAX_HISTORY_BYTES: usize = 8_500_000;
/// Histories that are too large are made again, with the next of these shares of the detail.
const SCALES: [f64; 4] = [1.0, 0.5, 0.2, 0.05];
/// Of a job's many recordings that ran out of memory, this many are asked what would fit.
const MAX_ANSWERS: usize = 8;
const WHOLE_RUN: Stretch = 0..=Nanos::MAX;

/// It dereferences to its [`PlotData`], which cannot have another field.
#[derive(Default)]
pub(crate) struct Plots {
    data: PlotData,
    pub details: PlotDetails,
    plans: BTreeMap<TrackKey, Plan>,
}

#[derive(Default)]
pub(crate) struct PlotDetails {
    /// The heaps and the exits. Its summary is empty, since [`PlotData`] has that.
    pub report: Report,
    tracks: BTreeMap<TrackKey, TrackDetails>,
    /// What `whatif` says of the recordings that ran out of memory, each with its index.
    pub answers: Vec<(usize, WhatIf)>,
    /// The paths as the user gave them, for the commands that the page suggests.
    pub files: Vec<PathBuf>,
    /// The times that the user asked for, on the axis that all the recordings share.
    pub stretch: Option<Stretch>,
}

#[derive(Default)]
struct TrackDetails {
    history: Option<(History, Vec<Point>)>,
    walks: Vec<Holdings>,
    requests: Vec<FailedRequest>,
}

/// An OOM's time, the bytes that it asked for and its call site.
type FailedRequest = (f64, Option<u64>, Option<String>);

/// A track's recording, PID and device, and its start, which tells apart the uses of one PID.
type TrackKey = (usize, u32, DeviceName, Option<Nanos>);

fn track_key(track: &Track) -> TrackKey {
    (track.recording, track.pid, track.device, track.points.first().map(|it| nanos(it.seconds)))
}

impl PlotDetails {
    pub fn history(&self, track: &Track) -> Option<&History> {
        Some(&self.tracks.get(&track_key(track))?.history.as_ref()?.0)
    }

    /// The lowest and highest values over time or, without a history, only the highest.
    pub fn points<'a>(&'a self, track: &'a Track) -> &'a [Point] {
        let history = self.tracks.get(&track_key(track)).and_then(|it| it.history.as_ref());
        history.map_or(&track.points, |it| &it.1)
    }

    /// Every heap walk, oldest first.
    pub fn walks(&self, track: &Track) -> &[Holdings] {
        self.tracks.get(&track_key(track)).map_or(&[], |it| &it.walks)
    }

    /// Every OOM that was kept, also those that are no finding of their own.
    pub fn failed_requests(&self, track: &Track) -> &[FailedRequest] {
        self.tracks.get(&track_key(track)).map_or(&[], |it| &it.requests)
    }
}

impl Plots {
    /// The plots of a live ledger, which are coarse until [`Self::add_histories`].
    pub fn of(path: Option<&Path>, ledger: &Ledger, keys: Keys) -> Self {
        let mut plots = Self::default();
        plots.add_ledger(path, ledger, keys, false, &WHOLE_RUN);
        plots.data.finish();
        plots
    }

    /// Adds the detail that `play` has, which may be only the end of the ledger's events.
    pub fn add_histories(&mut self, play: &Play, keys: Keys) -> Result<()> {
        let (ledger, survey) = survey(play, WHOLE_RUN)?;
        self.add_plans(0, &ledger, &survey, keys);
        self.collect(&[play])
    }

    /// The first pass over one more trace. With `replays`, the findings are those of `analyze`.
    pub fn add(
        &mut self,
        (path, play): (&Path, &Play),
        stretch: Option<Stretch>,
        is_brief: bool,
        replays: bool,
    ) -> Result<()> {
        let (recording, stretch) = (self.summary.recordings.len(), stretch.unwrap_or(WHOLE_RUN));
        let (ledger, survey) = survey(play, stretch.clone())?;
        self.add_ledger(Some(path), &ledger, Keys::Shown, is_brief, &stretch);
        if replays {
            self.replay(recording, Run { path, ledger: &ledger, play, batch: None })?;
        }
        self.add_plans(recording, &ledger, &survey, Keys::Shown);
        Ok(())
    }

    /// The second pass, over all the traces that were added.
    pub fn collect(&mut self, plays: &[&Play]) -> Result<()> {
        let plans = std::mem::take(&mut self.plans);
        let (tracks, plan_of) = (&self.data.tracks, |track| plans.get(&track_key(track)));
        let events =
            Vec::from_iter(tracks.iter().map(|it| plan_of(it).map_or(0, Plan::event_count)));
        for scale in SCALES {
            let (allowances, mut bytes) =
                (Allowance::divide(&events, self.data.main_track(), scale), 0);
            for (recording, play) in plays.iter().enumerate() {
                let own = tracks.iter().zip(&allowances).filter(|it| it.0.recording == recording);
                let own = Vec::from_iter(
                    own.filter_map(|(track, &it)| Some((track, plan_of(track)?, it))),
                );
                let collected = if own.is_empty() { Vec::new() } else { collect(play, &own)? };
                for ((track, ..), contents) in own.iter().zip(collected) {
                    let history = History::pack(&contents, track)?;
                    bytes += history.bytes();
                    let details = self.details.tracks.entry(track_key(track)).or_default();
                    details.history = Some((history, contents.points()));
                }
            }
            if bytes <= MAX_HISTORY_BYTES {
                break;
            }
        }
        Ok(())
    }

    /// Adds the main track of `other`, as a recording of its own. `label` gets that one's index.
    pub fn add_main_track(&mut self, mut other: Self, label: impl FnOnce(usize) -> String) {
        let Some(mut track) = other.main_track().map(|it| other.tracks.swap_remove(it)) else {
            return;
        };
        let details = other.details.tracks.remove(&track_key(&track)).unwrap_or_default();
        self.summary.recordings.push(other.summary.recordings.swap_remove(track.recording));
        (track.label, track.recording) = (label(track.recording), self.tracks.len());
        self.details.tracks.insert(track_key(&track), details);
        self.tracks.push(track);
    }

    /// Only the processes that ran in `stretch` get tracks.
    fn add_ledger(
        &mut self,
        path: Option<&Path>,
        ledger: &Ledger,
        keys: Keys,
        is_brief: bool,
        stretch: &Stretch,
    ) {
        let (recording, first) = (self.summary.recordings.len(), self.summary.processes.len());
        self.details.report.heaps.add(recording, ledger, keys, is_brief);
        self.data.add_some(path, ledger, is_brief, |it| {
            it.first_seen.max(*stretch.start()) <= ledger.end_of(it).min(*stretch.end())
        });
        self.details.report.add_exits(&self.data.summary.processes[first..], ledger);
        for track in self.data.tracks.iter_mut().filter(|it| it.recording == recording) {
            // A pool's last failed driver call is a finding too, if nothing came after it.
            let own = self.data.summary.findings.iter().filter(|it| is_about(it, track));
            let times = Vec::from_iter(own.filter_map(|it| Some(it.post_mortem.as_ref()?.seconds)));
            track.failures.extend(times);
            track.failures.sort_by(f64::total_cmp);
            track.failures.dedup();
            let Some(view) = view_of(ledger, track) else { continue };
            let (walks, requests) = (all_holdings(&view, keys), failed_requests(&view));
            self.details
                .tracks
                .insert(track_key(track), TrackDetails { history: None, walks, requests });
        }
        let kept = Vec::from_iter(self.data.tracks.iter().map(track_key));
        self.details.tracks.retain(|key, _| kept.contains(key));
        self.plans.retain(|key, _| kept.contains(key));
    }

    fn add_plans(&mut self, recording: usize, ledger: &Ledger, survey: &Survey, keys: Keys) {
        for track in self.data.tracks.iter().filter(|it| it.recording == recording) {
            let Some(view) = view_of(ledger, track) else { continue };
            let failures = track.failures.iter().copied().map(nanos).collect();
            self.plans.insert(track_key(track), Plan::new(&view, survey, failures, keys));
        }
    }

    fn replay(&mut self, recording: usize, run: Run) -> Result<()> {
        let all = &mut self.data.summary.findings;
        whatif::advise_recording(recording, run.ledger, run.play, all, false)?;
        findings::sort(all);
        let has_failed =
            |it: &Finding| it.recording == recording && it.post_mortem.is_some() && it.is_risk();
        if all.iter().any(has_failed)
            && run.ledger.events <= MAX_UNASKED_EVENTS
            && self.details.answers.len() < MAX_ANSWERS
        {
            // Below level `tensor` there is nothing to replay, as the page's caveats say.
            let answer = whatif::what_if(&[run], &Scenario::default(), &|_, _| {}).ok();
            self.details.answers.extend(answer.map(|it| (recording, it)));
        }
        Ok(())
    }
}

fn survey(play: &Play, stretch: Stretch) -> Result<(Ledger, Survey)> {
    let (mut ledger, mut survey) = (Ledger::default(), Survey::new(stretch));
    play(&mut |event| {
        ledger.apply(event);
        survey.observe(event, &ledger);
    })?;
    Ok((ledger, survey))
}

fn failed_requests(view: &DeviceView) -> Vec<FailedRequest> {
    let requests = view.process.incidents.kept.iter().map(|it| it.request);
    let site = |stack| site(&view.ledger.stacks, stack).map(|it| it.location());
    let own = requests.filter(|it| it.device == view.device());
    own.map(|it| (seconds(it.time), it.size, site(it.stack))).collect()
}

/// An imported file can have a process with no PID for each GPU. After a checkpoint a process has a
/// later start, and the track's is then the last with its PID.
fn view_of<'a>(ledger: &'a Ledger, track: &Track) -> Option<DeviceView<'a>> {
    let began = track.points.first()?.seconds;
    let own = ledger.processes().iter().filter(|it| it.id.pid() == track.pid);
    let views = own.filter_map(|it| device_views(ledger, it).find(|it| it.name == track.device));
    views.max_by_key(|it| seconds(it.process.first_seen) == began)
}

impl Deref for Plots {
    type Target = PlotData;

    fn deref(&self) -> &PlotData {
        &self.data
    }
}

impl DerefMut for Plots {
    fn deref_mut(&mut self) -> &mut PlotData {
        &mut self.data
    }
}
