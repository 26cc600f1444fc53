//! The live line at the bottom of a terminal.
//!
//! Under `run` the job writes to the same terminal, progress bars and all. So the line takes the
//! last row out of the scrolling region, and never touches the rest.

use std::io::{self, IsTerminal as _, Write as _};

use nix::unistd::{getpgrp, tcgetpgrp};
use terminal_size::{Height, Width, terminal_size_of};

use super::format::{self, bytes, counted};
use crate::analysis::{Detail, DeviceName, summarize_devices};
use crate::ledger::Ledger;

const SAVE_CURSOR: &str = "\x1b7";
const RESTORE_CURSOR: &str = "\x1b8";
const CLEAR_ROW: &str = "\x1b[2K";

pub struct StatusLine {
    /// The row that it has taken.
    row: Option<u16>,
}

impl StatusLine {
    /// `None` unless standard error is a terminal that can do it.
    pub fn new() -> Option<Self> {
        let is_capable = std::env::var("TERM").is_ok_and(|term| !term.is_empty() && term != "dumb");
        (is_capable && io::stderr().is_terminal()).then_some(Self { row: None })
    }

    pub fn draw(&mut self, text: &str) {
        let is_in_foreground = tcgetpgrp(io::stderr()) == Ok(getpgrp());
        let Some((Width(width), Height(rows @ 3..))) =
            terminal_size_of(io::stderr()).filter(|_| is_in_foreground)
        else {
            return;
        };
        let mut sequence = String::new();
        if self.row != Some(rows) {
            self.clear();
            // Down and up again, in case the cursor is on the last row.
            sequence += &format!("\x1bD\x1b[A{SAVE_CURSOR}\x1b[1;{}r{RESTORE_CURSOR}", rows - 1);
            self.row = Some(rows);
        }
        let text = format::shortened(text, usize::from(width).saturating_sub(1));
        sequence += &format!(
            "{SAVE_CURSOR}\x1b[{rows};1H\x1b[0m{CLEAR_ROW}\x1b[7m{text}\x1b[0m{RESTORE_CURSOR}"
        );
        let _ = io::stderr().write_all(sequence.as_bytes());
    }

    /// Gives the row back.
    pub fn clear(&mut self) {
        if let Some(row) = self.row.take() {
            let _ = io::stderr().write_all(
                format!("{SAVE_CURSOR}\x1b[r\x1b[{row};1H{CLEAR_ROW}{RESTORE_CURSOR}").as_bytes(),
            );
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.clear();
    }
}

/// The totals of the processes at work: on the GPUs if any is on one, else on the host.
pub fn status_text(ledger: &Ledger) -> String {
    let running: Vec<_> =
        ledger.processes().iter().filter(|process| process.exited.is_none()).collect();
    let mut devices: Vec<_> = running
        .iter()
        .flat_map(|process| summarize_devices(ledger, process, Detail::default()))
        .collect();
    let uses_gpu = devices.iter().any(|device| device.device != DeviceName::Cpu);
    devices.retain(|device| (device.device != DeviceName::Cpu) == uses_gpu);

    let mut parts = vec![format!(" memprof {}", format::duration(ledger.duration as f64 / 1e9))];
    if ledger.lost_events() > 0 {
        parts.push(format!("{} lost", counted(ledger.lost_events(), "event", "events")));
    }
    let numbers = devices
        .iter()
        .map(|device| [device.allocated_bytes, device.reserved_bytes, device.used_bytes]);
    let totals =
        ["allocated", "reserved", "used"].into_iter().enumerate().filter_map(|(index, name)| {
            let total =
                numbers.clone().filter_map(|numbers| numbers[index]).reduce(u64::saturating_add)?;
            Some(format!("{name} {}", bytes(Some(total))))
        });
    let totals: Vec<_> = totals.collect();
    if !totals.is_empty() {
        parts.push(format!("{} {}", if uses_gpu { "gpu" } else { "cpu" }, totals.join(", ")));
    }
    parts.push(counted(running.len() as u64, "process", "processes"));
    parts.join(" | ") + " "
}
