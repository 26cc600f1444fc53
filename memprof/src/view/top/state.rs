//! The state of `memprof top`, and how keys change it.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::analysis::{DeviceName, DeviceSummary, ProcessSummary, Summary};

/// A request from a key that the caller must carry out.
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
pub(super) enum SortKey {
    #[default]
    Used,
    Allocated,
    Reserved,
    Pid,
    Command,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Page {
    #[default]
    Overview,
    Sites,
    Findings,
    Help,
}

/// The data that one frame shows.
pub struct ScreenData<'a> {
    pub summary: &'a Summary,
    /// The PID and summary of the process that is being traced at level `tensor`, or was last.
    pub traced: Option<(u32, &'a Summary)>,
    pub is_tracing: bool,
    pub is_live: bool,
}

#[derive(Default)]
pub struct State {
    /// The outcome of the last action.
    pub message: String,
    pub(super) page: Page,
    pub(super) sort_key: SortKey,
    pub(super) filter: String,
    pub(super) is_editing_filter: bool,
    pub(super) scroll: u16,
    selected: Option<(u32, DeviceName)>,
}

/// One line of the process table.
pub(super) type ProcessRow<'a> = (&'a ProcessSummary, &'a DeviceSummary);

impl State {
    pub fn press(&mut self, key: KeyEvent, data: &ScreenData) -> Option<Action> {
        if key.modifiers.contains(KeyModifiers::CONTROL) && key.code == KeyCode::Char('c') {
            return Some(Action::Quit);
        }
        if self.is_editing_filter {
            match key.code {
                KeyCode::Char(letter) => self.filter.push(letter),
                KeyCode::Backspace => drop(self.filter.pop()),
                KeyCode::Esc => (self.filter, self.is_editing_filter) = (String::new(), false),
                _ => self.is_editing_filter = false,
            }
            return None;
        }
        self.message.clear();
        let selected = self
            .selected_row(&self.rows(data))
            .map(|(process, device)| (process.pid, device.device));
        match key.code {
            KeyCode::Char('q') => return Some(Action::Quit),
            KeyCode::Char('t') => return selected.map(|(pid, _)| Action::ToggleTrace(pid)),
            KeyCode::Char('s') => return Some(Action::Save),
            KeyCode::Char('p') => return Some(Action::Plot),
            KeyCode::Char('d') => return Some(Action::Diagnose),
            KeyCode::Char('/') => (self.is_editing_filter, self.page) = (true, Page::Overview),
            KeyCode::Char('o') => {
                let keys = <SortKey as strum::VariantArray>::VARIANTS;
                self.sort_key = keys[(self.sort_key as usize + 1) % keys.len()];
            }
            KeyCode::Char('?') => self.toggle_page(Page::Help),
            KeyCode::Char('f') => self.toggle_page(Page::Findings),
            KeyCode::Enter => {
                self.selected = selected;
                self.toggle_page(Page::Sites);
            }
            KeyCode::Esc if self.page == Page::Overview => self.filter.clear(),
            KeyCode::Esc => self.page = Page::Overview,
            KeyCode::Up | KeyCode::Char('k') => self.move_by(-1, data),
            KeyCode::Down | KeyCode::Char('j') => self.move_by(1, data),
            KeyCode::PageUp => self.move_by(-10, data),
            KeyCode::PageDown => self.move_by(10, data),
            _ => {}
        }
        None
    }

    /// The process whose holders and sites are on the screen.
    pub fn opened_pid(&self) -> Option<u32> {
        self.selected.filter(|_| self.page == Page::Sites).map(|(pid, _)| pid)
    }

    fn toggle_page(&mut self, page: Page) {
        (self.page, self.scroll) = (if self.page == page { Page::Overview } else { page }, 0);
    }

    /// Moves the selection on the overview, and scrolls any other page.
    fn move_by(&mut self, by: i16, data: &ScreenData) {
        if self.page != Page::Overview {
            return self.scroll = self.scroll.saturating_add_signed(by);
        }
        let rows = self.rows(data);
        let index = self
            .selected_index(&rows)
            .saturating_add_signed(by.into())
            .min(rows.len().saturating_sub(1));
        self.selected = rows.get(index).map(|(process, device)| (process.pid, device.device));
    }

    pub(super) fn rows<'a>(&self, data: &ScreenData<'a>) -> Vec<ProcessRow<'a>> {
        let filter = self.filter.to_lowercase();
        let matches = |(process, device): &ProcessRow| {
            let text = format!(
                "{} {} {} {}",
                process.pid,
                device.device,
                process.command,
                process.identity.labels().join(" ")
            );
            text.to_lowercase().contains(&filter)
                && !(data.is_live && process.end_seconds.is_some())
        };
        let all = || {
            data.summary
                .processes
                .iter()
                .flat_map(|process| process.devices.iter().map(move |it| (process, it)))
        };
        let has_gpu = all().any(|(_, device)| device.device != DeviceName::Cpu);
        let mut rows: Vec<_> = all()
            .filter(|(_, device)| (device.device != DeviceName::Cpu) == has_gpu)
            .filter(matches)
            .collect();
        rows.sort_by(|(a, on_a), (b, on_b)| match self.sort_key {
            SortKey::Used => on_b.used_bytes.cmp(&on_a.used_bytes),
            SortKey::Allocated => on_b.allocated_bytes.cmp(&on_a.allocated_bytes),
            SortKey::Reserved => on_b.reserved_bytes.cmp(&on_a.reserved_bytes),
            SortKey::Pid => a.pid.cmp(&b.pid),
            SortKey::Command => a.command.cmp(&b.command),
        });
        rows
    }

    pub(super) fn selected_index(&self, rows: &[ProcessRow]) -> usize {
        rows.iter()
            .position(|(process, device)| Some((process.pid, device.device)) == self.selected)
            .unwrap_or(0)
    }

    pub(super) fn selected_row<'a>(&self, rows: &[ProcessRow<'a>]) -> Option<ProcessRow<'a>> {
        rows.get(self.selected_index(rows)).copied()
    }
}
