//! The event loop of `memprof top`: feeds the screen, and carries out what its keys ask for.

use std::io::IsTerminal as _;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use nix::sys::signalfd::SignalFd;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event as Input, KeyEventKind};

use super::diagnose::{self, Status, Tool};
use super::feed::Feed;
use super::selection::{TargetQuery, TargetSelection};
use super::signals;
use crate::analysis::{Detail, Report};
use crate::capture::Target;
use crate::files::{input, output, plots};
use crate::host::{Gpus, process};
use crate::model::{HostInfo, Level};
use crate::recording;
use crate::view::plot::{Kind, Style};
use crate::view::top::{self, Action, ScreenData, ScreenHeaps, State};

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
const MAX_HOST_PROCESSES: usize = 20;

pub struct TopConfig {
    /// A recording to browse. `None` is this node, live.
    pub file: Option<PathBuf>,
    pub target: TargetQuery,
    pub interval: Duration,
}

enum Source {
    Live(Feed),
    File(PathBuf, Arc<Report>),
}

struct App {
    source: Source,
    traced: Option<(u32, Feed)>,
    /// A running `memprof diagnose`, and the path of its bundle.
    diagnosis: Option<(Child, PathBuf)>,
    state: State,
    interval: Duration,
}

pub fn run(config: &TopConfig) -> Result<()> {
    ensure!(
        std::io::stdout().is_terminal(),
        "top needs a terminal. For text, use `memprof dump` or `memprof analyze`"
    );
    let signals = signals::block()?;
    let source = match &config.file {
        Some(path) => {
            let detail =
                Detail { timeline_points: Some(top::TIMELINE_POINTS), ..Detail::default() };
            Source::File(
                path.clone(),
                Arc::new(input::summary(std::slice::from_ref(path), detail)?),
            )
        }
        None => {
            Source::Live(Feed::start(select(&config.target)?, Level::Counters, config.interval)?)
        }
    };
    let mut app = App {
        source,
        traced: None,
        diagnosis: None,
        state: State::default(),
        interval: config.interval,
    };
    let level = log::max_level();
    log::set_max_level(log::LevelFilter::Off);
    // This also restores the terminal after a panic.
    let outcome = ratatui::try_init().map_err(Into::into).and_then(|terminal| {
        // Dropping `terminal` would panic once the terminal has gone.
        let mut terminal = std::mem::ManuallyDrop::new(terminal);
        let outcome = app.run(&mut terminal, &signals);
        let _ = terminal.show_cursor();
        outcome
    });
    let _ = ratatui::try_restore();
    log::set_max_level(level);
    outcome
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

impl App {
    fn run(&mut self, terminal: &mut DefaultTerminal, signals: &SignalFd) -> Result<()> {
        // Input has a thread of its own, as crossterm never returns from reading a terminal that has gone.
        let (sender, inputs) = mpsc::sync_channel(0);
        std::thread::spawn(move || while sender.send(event::read()).is_ok() {});
        loop {
            while let Some(received) = signals.read_signal()? {
                if signals::TERMINATING.iter().any(|&it| it as u32 == received.ssi_signo) {
                    return Ok(());
                }
            }
            self.poll_diagnosis()?;
            let (summary, is_live) = match &self.source {
                Source::Live(feed) => (feed.summary(), true),
                Source::File(_, summary) => (Arc::clone(summary), false),
            };
            let traced = self.traced.as_ref().map(|(pid, feed)| (*pid, feed.summary()));
            let is_tracing = self.traced.as_ref().is_some_and(|it| it.1.is_running());
            let screen = ScreenData {
                summary: &summary,
                traced: traced.as_ref().map(|(pid, it)| (*pid, &***it)),
                is_tracing,
                is_live,
            };
            let heaps = ScreenHeaps {
                main: &summary.heaps,
                traced: &traced.as_ref().map_or(&summary, |it| &it.1).heaps,
            };
            terminal.draw(|frame| top::draw_with(frame, &self.state, &screen, heaps))?;
            if !std::io::stdout().is_terminal() {
                return Ok(());
            }
            if let Ok(input) = inputs.recv_timeout(REDRAW_INTERVAL)
                && let Input::Key(key) = input?
                && key.kind == KeyEventKind::Press
            {
                let (opened, action) = (self.state.opened_pid(), self.state.press(key, &screen));
                if let (None, Some(pid), Source::Live(feed)) =
                    (opened, self.state.opened_pid(), &self.source)
                {
                    feed.walk_heap(pid);
                }
                match action {
                    Some(Action::Quit) => return Ok(()),
                    Some(action) => {
                        self.state.message =
                            self.act(action).unwrap_or_else(|error| format!("{error:#}"))
                    }
                    None => {}
                }
            }
        }
    }

    /// Returns the message to show.
    fn act(&mut self, action: Action) -> Result<String> {
        let name = |extension| {
            PathBuf::from(format!(
                "memprof-top-{}.{extension}",
                output::compact_time(SystemTime::now())
            ))
        };
        let feed = match (&self.traced, &self.source) {
            (Some((_, feed)), _) | (None, Source::Live(feed)) => Ok(feed),
            (None, Source::File(path, _)) => Err(path),
        };
        match (action, feed) {
            (Action::Plot, feed) => {
                let (data, path) = (
                    feed.map_or_else(
                        |path| input::plot_data(std::slice::from_ref(path)),
                        Feed::plot_data,
                    )?,
                    name("html"),
                );
                plots::write(&data, Kind::Dashboard, &Style::default(), &path)
                    .map(|()| format!("Saved {}", path.display()))
            }
            (_, Err(_)) => bail!("That needs a live node, and this is a recording."),
            (Action::Save, Ok(feed)) => {
                let path = name(recording::EXTENSION);
                output::copy_recording(&feed.recording(), &path)
                    .map(|()| format!("Saved {}", path.display()))
            }
            (Action::ToggleTrace(pid), _) => self.toggle_trace(pid),
            _ if self.diagnosis.is_some() => Ok("diagnose is still running.".into()),
            _ => self.start_diagnosis(),
        }
    }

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

    fn poll_diagnosis(&mut self) -> Result<()> {
        if let Some((child, bundle)) = &mut self.diagnosis
            && let Some(exit) = child.try_wait()?
        {
            let status = exit.code().and_then(Status::from_exit_code).unwrap_or(Status::Failed);
            self.state.message = match bundle.exists() {
                true => format!("{}  Artifact: {}", status.line(), bundle.display()),
                false => status.line(),
            };
            self.diagnosis = None;
        }
        Ok(())
    }
}
