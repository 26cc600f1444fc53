//! Draws the screen, and passes what its keys ask for to the source.

use std::io::IsTerminal as _;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event as Input, KeyEventKind};

use super::source::{Reports, Source};
use crate::view::top::{self, Action, ScreenData, ScreenHeaps, State};

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);

/// `alternatives` are the commands that give the same figures as text.
pub fn require_terminal(alternatives: &str) -> Result<()> {
    ensure!(std::io::stdout().is_terminal(), "top needs a terminal. For text, use {alternatives}");
    Ok(())
}

/// Returns when the user quits, the terminal goes, or `should_stop` says so.
pub fn run(source: &mut dyn Source, should_stop: &dyn Fn() -> Result<bool>) -> Result<()> {
    let level = log::max_level();
    log::set_max_level(log::LevelFilter::Off);
    // This also restores the terminal after a panic.
    let outcome = ratatui::try_init().map_err(Into::into).and_then(|terminal| {
        // Dropping `terminal` would panic once the terminal has gone.
        let mut terminal = std::mem::ManuallyDrop::new(terminal);
        let outcome = show(&mut terminal, source, should_stop);
        let _ = terminal.show_cursor();
        outcome
    });
    let _ = ratatui::try_restore();
    log::set_max_level(level);
    outcome
}

fn show(
    terminal: &mut DefaultTerminal,
    source: &mut dyn Source,
    should_stop: &dyn Fn() -> Result<bool>,
) -> Result<()> {
    // Input has a thread of its own, as crossterm never returns from reading a terminal that has gone.
    let (sender, inputs) = mpsc::sync_channel(0);
    std::thread::spawn(move || while sender.send(event::read()).is_ok() {});
    let mut state = State::default();
    while !should_stop()? {
        if let Some(message) = source.poll()? {
            state.message = message;
        }
        let Reports { main, traced, is_tracing, is_live } = source.reports();
        let screen = ScreenData {
            summary: &main,
            traced: traced.as_ref().map(|(pid, it)| (*pid, &***it)),
            is_tracing,
            is_live,
        };
        let heaps = ScreenHeaps {
            main: &main.heaps,
            traced: &traced.as_ref().map_or(&main, |it| &it.1).heaps,
        };
        terminal.draw(|frame| top::draw_with(frame, &state, &screen, heaps))?;
        if !std::io::stdout().is_terminal() {
            break;
        }
        if let Ok(input) = inputs.recv_timeout(REDRAW_INTERVAL)
            && let Input::Key(key) = input?
            && key.kind == KeyEventKind::Press
        {
            let (opened, action) = (state.opened_pid(), state.press(key, &screen));
            if let (None, Some(pid)) = (opened, state.opened_pid()) {
                source.on_open(pid);
            }
            match action {
                Some(Action::Quit) => break,
                Some(action) => {
                    state.message = source.act(action).unwrap_or_else(|error| format!("{error:#}"))
                }
                None => {}
            }
        }
    }
    Ok(())
}
