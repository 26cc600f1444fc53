//! `memprof top` on Linux, where its source can be the live node.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::diagnose::{self, Status, Tool};
use super::feed::Feed;
use super::selection::{TargetQuery, TargetSelection};
use super::signals;
use crate::capture::Target;
use crate::files::output;
use crate::host::{Gpus, process};
use crate::model::{HostInfo, Level};
use crate::recording;
use crate::tui::{self, Recording, Reports, Source};
use crate::view::top::Action;

const MAX_HOST_PROCESSES: usize = 20;

pub struct TopConfig {
    /// A recording to browse. `None` is this node, live.
    pub file: Option<PathBuf>,
    pub target: TargetQuery,
    pub interval: Duration,
}

struct LiveNode {
    feed: Feed,
    traced: Option<(u32, Feed)>,
    /// A running `memprof diagnose`, and the path of its bundle.
    diagnosis: Option<(Child, PathBuf)>,
    interval: Duration,
}

pub fn run(&TopConfig { ref file, ref target, interval }: &TopConfig) -> Result<()> {
    tui::require_terminal("`memprof dump` or `memprof analyze`")?;
    let signals = signals::block()?;
    let should_stop = || {
        while let Some(received) = signals.read_signal()? {
            if signals::TERMINATING.iter().any(|&it| it as u32 == received.ssi_signo) {
                return Ok(true);
            }
        }
        Ok(false)
    };
    if let Some(path) = file {
        return tui::run(&mut Recording::read(path)?, &should_stop);
    }
    let feed = Feed::start(select(target)?, Level::Counters, interval)?;
    tui::run(&mut LiveNode { feed, traced: None, diagnosis: None, interval }, &should_stop)
}

/// With no GPU, the node's largest processes stand in for those on one.
fn select(query: &TargetQuery) -> Result<TargetSelection> {
    let mut selection = query.resolve()?;
    if matches!(selection.target, Target::Node) && Gpus::discover().list.is_empty() {
        let mut pids = process::all_pids();
        pids.sort_by_cached_key(|&pid| std::cmp::Reverse(process::resident_bytes(pid)));
        let roots =
            pids.into_iter().filter_map(process::stat).take(MAX_HOST_PROCESSES).map(|it| it.id);
        selection.target = Target::Processes { roots: roots.collect(), children: true };
    }
    Ok(selection)
}

impl Source for LiveNode {
    fn reports(&self) -> Reports {
        Reports {
            main: self.feed.summary(),
            traced: self.traced.as_ref().map(|(pid, feed)| (*pid, feed.summary())),
            is_tracing: self.traced.as_ref().is_some_and(|it| it.1.is_running()),
            is_live: true,
        }
    }

    fn act(&mut self, action: Action) -> Result<String> {
        let feed = self.traced.as_ref().map_or(&self.feed, |it| &it.1);
        match action {
            Action::Plot => tui::save_dashboard(&feed.plot_data()?),
            Action::Save => {
                let path = tui::output_path(recording::EXTENSION);
                output::copy_recording(&feed.recording(), &path)
                    .map(|()| format!("Saved {}", path.display()))
            }
            Action::ToggleTrace(pid) => self.toggle_trace(pid),
            _ if self.diagnosis.is_some() => Ok("diagnose is still running.".into()),
            _ => self.start_diagnosis(),
        }
    }

    fn poll(&mut self) -> Result<Option<String>> {
        let Some((child, bundle)) = &mut self.diagnosis else { return Ok(None) };
        let Some(exit) = child.try_wait()? else { return Ok(None) };
        let status = exit.code().and_then(Status::from_exit_code).unwrap_or(Status::Failed);
        let message = match bundle.exists() {
            true => format!("{}  Artifact: {}", status.line(), bundle.display()),
            false => status.line(),
        };
        self.diagnosis = None;
        Ok(Some(message))
    }

    fn on_open(&self, pid: u32) {
        self.feed.walk_heap(pid);
    }
}

impl LiveNode {
    fn toggle_trace(&mut self, pid: u32) -> Result<String> {
        if let Some((traced, feed)) = self.traced.as_mut().filter(|it| it.1.is_running()) {
            return feed
                .stop()
                .map(|()| format!("Stopped tracing {traced}. Its sites stay, and s saves them."));
        }
        let selection = TargetQuery::single(pid).resolve()?;
        self.traced = Some((pid, Feed::start(selection, Level::Tensor, self.interval)?));
        Ok(format!("Tracing {pid}. Enter shows its sites, and t stops."))
    }

    /// It runs as a child process, so that it finishes its bundle even if the user quits.
    fn start_diagnosis(&mut self) -> Result<String> {
        let hostname = HostInfo::describe().hostname;
        let bundle = diagnose::bundle_name(Tool::Memprof, hostname.as_deref(), SystemTime::now());
        let child = Command::new(std::env::current_exe()?)
            .args(["diagnose", "--output", &bundle])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        self.diagnosis = Some((child, bundle.into()));
        Ok("Running diagnose for 5 s…".into())
    }
}
