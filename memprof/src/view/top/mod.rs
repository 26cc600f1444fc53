//! `memprof top`: what the screen shows, and what the keys do to that.

mod screen;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

pub use self::screen::draw;
use crate::analysis::{DeviceName, DeviceSummary, ProcessSummary, Summary};

pub const TIMELINE_POINTS: usize = 240;

/// What only the caller can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Quit,
    ToggleTrace(u32),
    Save,
    Plot,
    Diagnose,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum Order {
    #[default]
    Used,
    Allocated,
    Reserved,
    Pid,
    Command,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Page {
    #[default]
    Overview,
    Sites,
    Findings,
    Help,
}

/// What there is to show.
pub struct Scene<'a> {
    pub summary: &'a Summary,
    /// Of the process that is being traced at level `tensor`, or was last.
    pub traced: Option<(u32, &'a Summary)>,
    pub is_tracing: bool,
    pub is_live: bool,
}

#[derive(Default)]
pub struct State {
    /// The outcome of the last action.
    pub message: String,
    page: Page,
    order: Order,
    filter: String,
    is_typing: bool,
    selected: Option<(u32, DeviceName)>,
    scroll: u16,
}

type Row<'a> = (&'a ProcessSummary, &'a DeviceSummary);

impl State {
    pub fn press(&mut self, key: KeyEvent, scene: &Scene) -> Option<Action> {
        if key.modifiers.contains(KeyModifiers::CONTROL) && key.code == KeyCode::Char('c') {
            return Some(Action::Quit);
        }
        if self.is_typing {
            match key.code {
                KeyCode::Char(letter) => self.filter.push(letter),
                KeyCode::Backspace => drop(self.filter.pop()),
                KeyCode::Esc => (self.filter, self.is_typing) = (String::new(), false),
                _ => self.is_typing = false,
            }
            return None;
        }
        self.message.clear();
        let chosen =
            self.chosen(&self.rows(scene)).map(|(process, device)| (process.pid, device.device));
        match key.code {
            KeyCode::Char('q') => return Some(Action::Quit),
            KeyCode::Char('t') => return chosen.map(|(pid, _)| Action::ToggleTrace(pid)),
            KeyCode::Char('s') => return Some(Action::Save),
            KeyCode::Char('p') => return Some(Action::Plot),
            KeyCode::Char('d') => return Some(Action::Diagnose),
            KeyCode::Char('/') => (self.is_typing, self.page) = (true, Page::Overview),
            KeyCode::Char('o') => {
                let orders = <Order as strum::VariantArray>::VARIANTS;
                self.order = orders[(self.order as usize + 1) % orders.len()];
            }
            KeyCode::Char('?') => self.turn_to(Page::Help),
            KeyCode::Char('f') => self.turn_to(Page::Findings),
            KeyCode::Enter => {
                self.selected = chosen;
                self.turn_to(Page::Sites);
            }
            KeyCode::Esc if self.page == Page::Overview => self.filter.clear(),
            KeyCode::Esc => self.page = Page::Overview,
            KeyCode::Up | KeyCode::Char('k') => self.step(-1, scene),
            KeyCode::Down | KeyCode::Char('j') => self.step(1, scene),
            KeyCode::PageUp => self.step(-10, scene),
            KeyCode::PageDown => self.step(10, scene),
            _ => {}
        }
        None
    }

    fn turn_to(&mut self, page: Page) {
        (self.page, self.scroll) = (if self.page == page { Page::Overview } else { page }, 0);
    }

    fn step(&mut self, by: i16, scene: &Scene) {
        if self.page != Page::Overview {
            return self.scroll = self.scroll.saturating_add_signed(by);
        }
        let rows = self.rows(scene);
        let index =
            self.position(&rows).saturating_add_signed(by.into()).min(rows.len().saturating_sub(1));
        self.selected = rows.get(index).map(|(process, device)| (process.pid, device.device));
    }

    fn rows<'a>(&self, scene: &Scene<'a>) -> Vec<Row<'a>> {
        let filter = self.filter.to_lowercase();
        let matches = |(process, device): &Row| {
            let words = format!(
                "{} {} {} {}",
                process.pid,
                device.device,
                process.command,
                process.identity.labels().join(" ")
            );
            words.to_lowercase().contains(&filter)
                && !(scene.is_live && process.end_seconds.is_some())
        };
        let all = || {
            scene
                .summary
                .processes
                .iter()
                .flat_map(|process| process.devices.iter().map(move |it| (process, it)))
        };
        let has_gpu = all().any(|(_, device)| device.device != DeviceName::Cpu);
        let mut rows: Vec<_> = all()
            .filter(|(_, device)| (device.device != DeviceName::Cpu) == has_gpu)
            .filter(matches)
            .collect();
        rows.sort_by(|(a, on_a), (b, on_b)| match self.order {
            Order::Used => on_b.used_bytes.cmp(&on_a.used_bytes),
            Order::Allocated => on_b.allocated_bytes.cmp(&on_a.allocated_bytes),
            Order::Reserved => on_b.reserved_bytes.cmp(&on_a.reserved_bytes),
            Order::Pid => a.pid.cmp(&b.pid),
            Order::Command => a.command.cmp(&b.command),
        });
        rows
    }

    fn position(&self, rows: &[Row]) -> usize {
        rows.iter()
            .position(|(process, device)| Some((process.pid, device.device)) == self.selected)
            .unwrap_or(0)
    }

    fn chosen<'a>(&self, rows: &[Row<'a>]) -> Option<Row<'a>> {
        rows.get(self.position(rows)).copied()
    }
}
