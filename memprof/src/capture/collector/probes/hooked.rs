//! Matches each of the preloaded library's hooks with the probe that it stands for, so that one
//! decoder serves both.

use std::sync::LazyLock;

use memprof_common::preload::{self, HOOKS, hook_index};

use super::probe::{Action, Hook, Probe};
use super::table::{MAX_PROBES, PROBES};
use crate::model::{Ending, Library};

/// For each of [`HOOKS`] that sends records, its row of [`PROBES`] and how to decode them.
pub static HOOKED_PROBES: LazyLock<Vec<Option<(u8, Probe)>>> =
    LazyLock::new(|| HOOKS.iter().map(probe_for).collect());

fn probe_for(hook: &preload::Hook) -> Option<(u8, Probe)> {
    let action = match hook.action {
        preload::Action::Init => Some(Hook::Init),
        preload::Action::RangeExit => Some(Hook::RangeExit),
        preload::Action::BackwardLeave => Some(Hook::BackwardLeave),
        preload::Action::Finalizing => Some(Hook::Ending(Ending::Finalizing)),
        preload::Action::UncaughtException => Some(Hook::Ending(Ending::UncaughtException)),
        _ => None,
    };
    let (row, &probe) = (0..).zip(PROBES.iter()).find(|(_, probe)| {
        action.map_or(probe.symbol == hook.symbol, |action| probe.action == Action::Hook(action))
    })?;
    let library = if hook.symbol.starts_with("hip") { Library::Hip } else { probe.library };
    Some((row, Probe { library, ..probe }))
}

/// The rows of PyTorch's probes that the library reports in one process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReportedRows([bool; MAX_PROBES]);

impl ReportedRows {
    pub const NONE: Self = Self([false; MAX_PROBES]);

    /// `hooks` has a bit for each of [`HOOKS`].
    pub fn new(hooks: u64) -> Self {
        let has = |index: usize| hooks >> index & 1 == 1;
        let mut rows = Self::NONE;
        for (index, (hook, probe)) in HOOKS.iter().zip(HOOKED_PROBES.iter()).enumerate() {
            let is_reported = match hook.action {
                preload::Action::BackwardLeave => has(hook_index(preload::Action::BackwardEnter)),
                preload::Action::RangeExit => {
                    has(index) && has(hook_index(preload::Action::RangeEnter))
                }
                _ => has(index),
            };
            if let Some((row, Probe { library: Library::Torch | Library::TorchOperators, .. })) =
                probe
            {
                rows.0[usize::from(*row)] = is_reported;
            }
        }
        for (row, probe) in PROBES.iter().enumerate() {
            if let Some(preferred) = probe.action.fallback_for() {
                let is_covered = rows.of(|it| it.action == preferred).any(|it| it);
                rows.0[row] = is_covered;
            }
        }
        rows
    }

    pub fn contains(&self, row: u8) -> bool {
        self.0[usize::from(row)]
    }

    /// For each probe that is `wanted`, whether it is reported.
    pub fn of(&self, wanted: impl Fn(&Probe) -> bool) -> impl Iterator<Item = bool> {
        PROBES.iter().zip(self.0).filter(move |(probe, _)| wanted(probe)).map(|(_, it)| it)
    }
}

#[cfg(test)]
mod tests {
    use memprof_common::Flags;

    use super::*;

    #[test]
    fn each_hook_reads_what_its_probe_does() {
        let reads = [
            Flags::PYTHON_STACK,
            Flags::NATIVE_STACK,
            Flags::READ_RESULT,
            Flags::EXTRA_READ,
            Flags::BLOCK_REQUEST,
            Flags::FREQUENT,
        ];
        for (hook, probe) in HOOKS.iter().zip(HOOKED_PROBES.iter()) {
            let (flags, parameter) = match probe.map(|(_, probe)| probe.action) {
                Some(Action::Call(call)) => (call.reads().0.with(call.stacks()), call.reads().1),
                Some(Action::Allocator { hook, .. }) => (hook.flags, 0),
                Some(Action::Hook(Hook::ParseSettings(kind))) => (Flags::NONE, kind as u16),
                Some(Action::Hook(_)) => continue,
                None => {
                    assert!(
                        !matches!(hook.action, preload::Action::Enter | preload::Action::Call),
                        "{hook:?}"
                    );
                    continue;
                }
            };
            assert_eq!(
                reads.map(|it| hook.flags.contains(it)),
                reads.map(|it| flags.contains(it)),
                "{hook:?}"
            );
            assert_eq!(hook.parameter, parameter, "{hook:?}");
        }
    }

    #[test]
    fn the_library_can_report_all_of_pytorchs_probes_and_no_other() {
        let all = ReportedRows::new(u64::MAX);
        let is_torch = |it: &Probe| matches!(it.library, Library::Torch | Library::TorchOperators);
        assert!(all.of(is_torch).all(|is_reported| is_reported));
        assert!(!all.of(|it| !is_torch(it)).any(|is_reported| is_reported));
        assert_eq!(ReportedRows::new(0), ReportedRows::NONE);
    }
}
