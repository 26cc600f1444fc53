//! `memprof top`.

use std::io::IsTerminal as _;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use clap::Args;
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event as Input, KeyEventKind};

use super::feed::Feed;
use super::whom::{Whom, WhomOptions};
use super::{bundle, input, options, output, plot, signals};
use crate::analysis::{Detail, Summary};
use crate::capture::Target;
use crate::host::{Gpus, process};
use crate::model::{Event, Fact, Level, ProcessId};
use crate::recording;
use crate::view::plot::{Kind, Style};
use crate::view::top::{self, Action, Scene, State};

const REDRAW: Duration = Duration::from_millis(200);
const MOST_HOST_PROCESSES: usize = 20;

#[derive(Args)]
pub struct Arguments {
    /// A recording to look through [default: this node, live]
    file: Option<PathBuf>,
    #[command(flatten)]
    whom: WhomOptions,
    #[arg(short, long, value_name = "S", default_value = "0.5", value_parser = options::interval)]
    interval: Duration,
}

enum Source {
    Live(Feed),
    File(PathBuf, Arc<Summary>),
}

struct App {
    source: Source,
    traced: Option<(u32, Feed)>,
    diagnosis: Option<Child>,
    state: State,
    interval: Duration,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    ensure!(
        std::io::stdout().is_terminal(),
        "top needs a terminal. For text, use `memprof dump` or `memprof analyze`"
    );
    let signals = signals::block()?;
    let source = match &arguments.file {
        Some(path) => {
            let detail =
                Detail { timeline_points: Some(top::TIMELINE_POINTS), ..Detail::default() };
            Source::File(
                path.clone(),
                Arc::new(input::summary(std::slice::from_ref(path), detail)?),
            )
        }
        None => {
            Source::Live(Feed::start(whom(&arguments.whom)?, Level::Counters, arguments.interval)?)
        }
    };
    let mut app = App {
        source,
        traced: None,
        diagnosis: None,
        state: State::default(),
        interval: arguments.interval,
    };
    let level = log::max_level();
    log::set_max_level(log::LevelFilter::Off);
    // This also restores the terminal after a panic.
    let outcome = ratatui::try_init().map_err(Into::into).and_then(|terminal| {
        // Dropping it would panic once the terminal has gone.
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
fn whom(options: &WhomOptions) -> Result<Whom> {
    let mut whom = options.find()?;
    if matches!(whom.target, Target::Node) && Gpus::discover().list.is_empty() {
        let mut pids = process::all_pids();
        pids.sort_by_cached_key(|&pid| std::cmp::Reverse(process::resident_bytes(pid)));
        let roots = pids
            .into_iter()
            .filter_map(process::identify)
            .take(MOST_HOST_PROCESSES)
            .map(|it| it.id);
        whom.target = Target::Processes { roots: roots.collect(), children: true };
    }
    Ok(whom)
}

impl App {
    fn run(&mut self, terminal: &mut DefaultTerminal, signals: &SignalFd) -> Result<()> {
        // On a thread of its own, as crossterm never returns from reading a terminal that has gone.
        let (sender, inputs) = mpsc::sync_channel(0);
        std::thread::spawn(move || while sender.send(event::read()).is_ok() {});
        loop {
            while let Some(received) = signals.read_signal()? {
                if [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT]
                    .iter()
                    .any(|&it| it as u32 == received.ssi_signo)
                {
                    return Ok(());
                }
            }
            self.collect_diagnosis()?;
            let (summary, is_live) = match &self.source {
                Source::Live(feed) => (feed.summary(), true),
                Source::File(_, summary) => (Arc::clone(summary), false),
            };
            let traced = self.traced.as_ref().map(|(pid, feed)| (*pid, feed.summary()));
            let is_tracing = self.traced.as_ref().is_some_and(|it| it.1.is_running());
            let scene = Scene {
                summary: &summary,
                traced: traced.as_ref().map(|(pid, it)| (*pid, &**it)),
                is_tracing,
                is_live,
            };
            terminal.draw(|frame| top::draw(frame, &self.state, &scene))?;
            if !std::io::stdout().is_terminal() {
                return Ok(());
            }
            if let Ok(input) = inputs.recv_timeout(REDRAW)
                && let Input::Key(key) = input?
                && key.kind == KeyEventKind::Press
            {
                match self.state.press(key, &scene) {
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

    /// Returns what to tell the user.
    fn act(&mut self, action: Action) -> Result<String> {
        let name = |extension| {
            PathBuf::from(format!(
                "memprof-top-{}.{extension}",
                bundle::compact_time(SystemTime::now())
            ))
        };
        let feed = match (&self.traced, &self.source) {
            (Some((_, feed)), _) | (None, Source::Live(feed)) => Ok(feed),
            (None, Source::File(path, _)) => Err(path),
        };
        match (action, feed) {
            (Action::Plot, feed) => {
                let (story, path) = (
                    feed.map_or_else(|path| input::story(std::slice::from_ref(path)), Feed::story)?,
                    name("html"),
                );
                plot::write(&story, Kind::Dashboard, &Style::default(), &path)
                    .map(|()| format!("Saved {}", path.display()))
            }
            (_, Err(_)) => bail!("That needs a live node, and this is a recording."),
            (Action::Save, Ok(feed)) => {
                let path = name(recording::EXTENSION);
                save(&feed.recording(), &path).map(|()| format!("Saved {}", path.display()))
            }
            (Action::ToggleTrace(pid), _) => self.toggle_trace(pid),
            _ if self.diagnosis.is_some() => Ok("diagnose is still running.".into()),
            _ => {
                let mut command = Command::new(std::env::current_exe()?);
                command
                    .arg("diagnose")
                    .stdin(Stdio::null())
                    .stdout(Stdio::piped())
                    .stderr(Stdio::null());
                self.diagnosis = Some(command.spawn()?);
                Ok("Running diagnose for 5 s…".into())
            }
        }
    }

    fn toggle_trace(&mut self, pid: u32) -> Result<String> {
        if let Some((traced, feed)) = self.traced.as_mut().filter(|it| it.1.is_running()) {
            return feed
                .stop()
                .map(|()| format!("Stopped tracing {traced}. Its sites stay, and s saves them."));
        }
        let whom = WhomOptions::of(pid).find()?;
        self.traced = Some((pid, Feed::start(whom, Level::Tensor, self.interval)?));
        Ok(format!("Tracing {pid}. Enter shows its sites, and t stops."))
    }

    fn collect_diagnosis(&mut self) -> Result<()> {
        if let Some(child) = self.diagnosis.take_if(|child| !matches!(child.try_wait(), Ok(None))) {
            let text = String::from_utf8_lossy(&child.wait_with_output()?.stdout).into_owned();
            self.state.message = text
                .lines()
                .take(2)
                .collect::<Vec<_>>()
                .into_iter()
                .rev()
                .collect::<Vec<_>>()
                .join("  ");
        }
        Ok(())
    }
}

/// A closed copy of a recording that may still be growing.
fn save(from: &Path, to: &Path) -> Result<()> {
    let mut writer = recording::Writer::create(to)?;
    output::give_to_sudo_user(writer.file());
    let (mut batch, mut outcome, mut last) = (Vec::new(), Ok(()), 0);
    recording::read(from, |event| {
        last = event.time.max(last);
        batch.extend((event.as_fact() != Some(&Fact::Closed)).then(|| event.clone()));
        if batch.len() == 1 << 16 && outcome.is_ok() {
            outcome = writer.append(&std::mem::take(&mut batch));
        }
    })?;
    batch.push(Event::fact(last, ProcessId::NODE, Fact::Closed));
    outcome.and_then(|()| writer.append(&batch))?;
    writer.close()
}
