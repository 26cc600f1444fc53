use insta::assert_snapshot;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::{Action, ScreenData, State, TIMELINE_POINTS, draw};
use crate::analysis::{Detail, Summary};
use crate::model::Level;
use crate::testing::scenarios::leaking_job;
use crate::testing::{GIB, MIB, SECOND, Trace};
use crate::view::tests::with_fixed_text;

/// `memprof top` without a terminal.
struct Top {
    summary: Summary,
    is_live: bool,
    state: State,
}

impl Top {
    fn new(trace: &Trace, is_live: bool) -> Self {
        let detail = Detail { timeline_points: Some(TIMELINE_POINTS), ..Detail::default() };
        let summary = Summary::of(Some("run.memprof".as_ref()), &trace.ledger(), detail);
        Self { summary: with_fixed_text(summary), is_live, state: State::default() }
    }

    fn press(&mut self, key: impl Into<KeyEvent>) -> Option<Action> {
        self.state.press(key.into(), &data(&self.summary, self.is_live))
    }

    /// Returns the last key's action.
    fn type_text(&mut self, text: &str) -> Option<Action> {
        text.chars().fold(None, |_, letter| self.press(KeyCode::Char(letter)))
    }

    fn screen_of_size(&self, columns: u16, rows: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(columns, rows)).unwrap();
        terminal
            .draw(|frame| draw(frame, &self.state, &data(&self.summary, self.is_live)))
            .unwrap();
        terminal.backend().to_string()
    }

    fn screen(&self) -> String {
        self.screen_of_size(80, 24)
    }

    /// The PIDs of the process table, from the top.
    fn pids(&self) -> Vec<u32> {
        let rows = self.state.rows(&data(&self.summary, self.is_live));
        rows.iter().map(|(process, _)| process.pid).collect()
    }
}

fn data(summary: &Summary, is_live: bool) -> ScreenData<'_> {
    ScreenData { summary, traced: None, is_tracing: false, is_live }
}

/// Three running processes, whose order differs by used, allocated, PID and command, and one that exited.
fn busy_node() -> Trace {
    let mut trace = Trace::new(Level::Counters, 2, 8 * GIB);
    for (pid, command, allocated, reserved) in [
        (10, "python /srv/train.py --lr 0.1", 256 * MIB, GIB),
        (20, "/usr/bin/python eval.py", 512 * MIB, 512 * MIB),
        (30, "python serve.py", 128 * MIB, 2 * GIB),
        (40, "python done.py", MIB, MIB),
    ] {
        trace.advance(SECOND).spawn(pid, command).load_torch().reserve(reserved);
        trace.alloc(allocated);
        trace.sample();
    }
    trace.exit().advance(SECOND).select(10).sample();
    trace
}

#[test]
fn overview_of_a_live_node() {
    assert_snapshot!(Top::new(&busy_node(), true).screen());
}

#[test]
fn overview_of_a_recording() {
    assert_snapshot!(Top::new(&leaking_job(), false).screen());
}

#[test]
fn enter_shows_the_sites() {
    let mut top = Top::new(&leaking_job(), false);
    top.press(KeyCode::Enter);
    assert_snapshot!(top.screen());
}

#[test]
fn f_shows_the_findings() {
    let mut top = Top::new(&leaking_job(), false);
    top.type_text("f");
    assert_snapshot!(top.screen());
}

#[test]
fn question_mark_shows_the_help() {
    let mut top = Top::new(&busy_node(), true);
    top.type_text("?");
    assert_snapshot!(top.screen());
}

#[test]
fn a_page_closes_with_its_own_key_or_with_escape() {
    let mut top = Top::new(&leaking_job(), false);
    let overview = top.screen();
    for close in [KeyCode::Char('f'), KeyCode::Esc] {
        top.type_text("f");
        assert_ne!(top.screen(), overview);
        top.press(close);
        assert_eq!(top.screen(), overview);
    }
}

#[test]
fn arrows_scroll_a_page() {
    let mut top = Top::new(&busy_node(), true);
    top.type_text("?jj");
    assert!(!top.screen().contains("Up, Down"));
    top.press(KeyCode::PageUp);
    assert!(top.screen().contains("Up, Down"));
}

#[test]
fn o_cycles_through_the_sort_keys() {
    let mut top = Top::new(&busy_node(), true);
    let orders = [(); 6].map(|()| {
        let pids = top.pids();
        top.type_text("o");
        pids
    });
    let (used, allocated, pid, command) = ([30, 10, 20], [20, 10, 30], [10, 20, 30], [20, 10, 30]);
    assert_eq!(orders, [used, allocated, used, pid, command, used]);
}

#[test]
fn a_process_that_exited_is_listed_only_in_a_recording() {
    assert_eq!(Top::new(&busy_node(), false).pids(), [30, 10, 20, 40]);
}

#[test]
fn a_filter_takes_keys_as_text_until_enter_and_escape_clears_it() {
    let mut top = Top::new(&busy_node(), true);
    assert_eq!(top.type_text("/EVALq"), None);
    assert!(top.screen().contains("Filter: EVALq_") && top.pids().is_empty());
    top.press(KeyCode::Backspace);
    top.press(KeyCode::Enter);
    assert_eq!(top.type_text("t"), Some(Action::ToggleTrace(20)));
    top.press(KeyCode::Esc);
    assert_eq!(top.pids(), [30, 10, 20]);
}

#[test]
fn the_selection_stops_at_the_ends_and_follows_its_process_through_a_sort() {
    let mut top = Top::new(&busy_node(), true);
    assert_eq!(top.type_text("kt"), Some(Action::ToggleTrace(30)));
    assert_eq!(top.type_text("jjjjt"), Some(Action::ToggleTrace(20)));
    assert_eq!(top.type_text("ot"), Some(Action::ToggleTrace(20)));
    assert_eq!(top.type_text("jt"), Some(Action::ToggleTrace(10)));
}

#[test]
fn keys_ask_the_caller_for_actions_and_control_c_always_quits() {
    use Action::{Diagnose, Plot, Quit, Save};
    let mut top = Top::new(&busy_node(), true);
    assert_eq!(
        ["s", "p", "d", "q"].map(|key| top.type_text(key)),
        [Save, Plot, Diagnose, Quit].map(Some)
    );
    top.type_text("/");
    assert_eq!(top.press(KeyEvent::new(KeyCode::Char('c'), KeyModifiers::CONTROL)), Some(Quit));
}

#[test]
fn a_message_stays_until_the_next_key() {
    let mut top = Top::new(&busy_node(), true);
    top.state.message = "Saved a.html".into();
    assert!(top.screen().contains("Saved a.html"));
    top.type_text("j");
    assert!(!top.screen().contains("Saved"));
}

#[test]
fn every_page_draws_in_a_tiny_terminal_and_with_no_process() {
    for trace in [busy_node(), Trace::new(Level::Counters, 0, 0)] {
        let mut top = Top::new(&trace, true);
        for key in [KeyCode::Down, KeyCode::Enter, KeyCode::Char('f'), KeyCode::Char('?')] {
            top.press(key);
            assert!(top.screen_of_size(12, 3).contains("memprof top"));
        }
    }
}
