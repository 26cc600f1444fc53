//! Turns the probe table's rows into offsets in one file.

use std::fs::File;

use anyhow::Result;
use memprof_common::{Flags, preload};

use super::probe::{Action, Hook, Probe};
use super::table::PROBES;
use crate::allocator::{ALLOCATORS, AllocatorHook};
use crate::binary::{Elf, Symbol, x86_64};
use crate::capture::collector::kernel::Program;
use crate::cpython::Build;
use crate::model::{Level, Library};

#[derive(Clone, Copy, Debug)]
pub struct ProbePolicy {
    pub level: Level,
    /// Without return probes, each `ret` instruction gets a plain probe.
    pub return_probes: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct ProbePoint {
    pub program: Program,
    pub offset: u64,
    /// The row of [`PROBES`].
    pub probe: u8,
    pub flags: Flags,
    pub parameter: u16,
}

#[derive(Debug, Default)]
pub struct ProbePlan {
    pub points: Vec<ProbePoint>,
    /// Functions whose returns cannot be seen without return probes.
    pub skipped: Vec<&'static str>,
    /// The CPython build in this file, or why it is unsupported.
    pub interpreter: Option<Result<Build, String>>,
}

impl ProbePlan {
    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        self.points.iter().map(|point| &PROBES[usize::from(point.probe)])
    }

    pub fn new(file: &File, library: Library, policy: ProbePolicy) -> Result<Self> {
        let elf = Elf::read(file)?;
        let rows = || {
            let rows = PROBES.iter().enumerate().map(|(row, probe)| (row as u8, probe));
            rows.filter(|(_, probe)| {
                probe.library == library && probe.action.level() <= policy.level
            })
        };
        if rows().next().is_none() {
            return Ok(Self::default());
        }
        let allocator = ALLOCATORS.iter().find(|allocator| allocator.library() == library);
        let name_getter = allocator.and_then(|allocator| allocator.name_getter());
        let prefixes: Vec<_> =
            rows().map(|(_, probe)| probe.symbol).chain(name_getter).map(prefix).collect();
        let symbols = elf.symbols(&prefixes);
        let functions = |pattern| {
            symbols
                .iter()
                .filter(move |symbol| symbol.is_function && matches(pattern, &symbol.name))
        };

        let name_offset = name_getter
            .into_iter()
            .flat_map(functions)
            .find_map(|getter| x86_64::returned_field_offset(&elf.code(getter)?))
            .and_then(|offset| u16::try_from(offset).ok());

        let mut planner = Planner { elf: &elf, policy, name_offset, plan: Self::default() };
        let mut planned = Vec::new();
        for (row, probe) in rows() {
            if preferred_symbol(probe).is_some_and(|it| functions(it).next().is_some()) {
                continue;
            }
            if probe.action == Action::Hook(Hook::CodeFreed) {
                planner.add_interpreter(row);
            }
            for function in functions(probe.symbol) {
                // Two names for one function get one probe.
                if !planned.contains(&function.address) || probe.action.is_at_returns() {
                    planned.push(function.address);
                    planner.add(row, probe, function);
                }
            }
        }
        Ok(planner.plan)
    }
}

struct Planner<'a> {
    elf: &'a Elf<'a>,
    policy: ProbePolicy,
    /// The offset of the name in this file's allocator objects.
    name_offset: Option<u16>,
    plan: ProbePlan,
}

impl Planner<'_> {
    fn add(&mut self, row: u8, probe: &Probe, function: &Symbol) {
        let code = self.elf.code(function).unwrap_or_default();
        let (flags, parameter) = match probe.action {
            Action::Call(call) => {
                let (reads, parameter) = call.reads();
                (reads.with(call.stacks()), parameter)
            }
            Action::Hook(Hook::ParseSettings(kind)) => (Flags::STRING_ARGUMENT, kind as u16),
            Action::Hook(hook) => (hook_flags(hook), 0),
            Action::Allocator { hook, .. } => self.allocator_hook_flags(hook),
        };
        let mut targets = Vec::new();
        match probe.action {
            Action::Call(_) if self.policy.return_probes => {
                targets.extend([(Program::Call, 0), (Program::Return, 0)])
            }
            Action::Call(_) => match x86_64::exits(&code) {
                x86_64::Exits { returns, has_others: false } if !returns.is_empty() => {
                    targets.push((Program::Call, 0));
                    targets.extend(
                        returns.into_iter().map(|point| (Program::RetOpcode, point as i64)),
                    );
                }
                _ => self.plan.skipped.push(probe.symbol),
            },
            action if action.is_at_returns() => {
                targets.extend(
                    x86_64::exits(&code)
                        .returns
                        .into_iter()
                        .map(|point| (Program::Hook, point as i64)),
                );
            }
            // The return address is read from the top of the stack.
            Action::Hook(Hook::ParseSettings(_)) => targets.push((Program::Hook, 0)),
            Action::Hook(_) | Action::Allocator { .. } => {
                targets.push((Program::Hook, x86_64::entry_probe_offset(&code) as i64));
                if probe.follows_wrapper {
                    targets.extend(
                        x86_64::wrapped_functions(&code)
                            .into_iter()
                            .map(|point| (Program::Hook, point)),
                    );
                }
            }
        }
        for (program, within) in targets {
            if let Some(offset) = self.elf.code_offset(function.address.wrapping_add_signed(within))
            {
                self.plan.points.push(ProbePoint { program, offset, probe: row, flags, parameter });
            }
        }
    }

    fn add_interpreter(&mut self, row: u8) {
        self.plan.interpreter = Build::detect(self.elf);
        if let Some(Ok(build)) = &self.plan.interpreter
            && let Some(offset) = self.elf.code_offset(build.code_dealloc)
        {
            self.plan.points.push(ProbePoint {
                program: Program::Hook,
                offset,
                probe: row,
                flags: Flags::CODE_FREED,
                parameter: 0,
            });
        }
    }

    /// The cookie's flags and parameter.
    fn allocator_hook_flags(&self, hook: &AllocatorHook) -> (Flags, u16) {
        let flags = hook.flags;
        self.name_offset.map_or((flags, 0), |offset| (flags.with(Flags::NAMED_OBJECT), offset))
    }
}

/// A file that defines this symbol does not get the probe.
fn preferred_symbol(probe: &Probe) -> Option<&'static str> {
    if let Action::Allocator { hook, .. } = probe.action {
        return hook.fallback_for;
    }
    let preferred = probe.action.fallback_for()?;
    PROBES.iter().find(|it| it.action == preferred).map(|it| it.symbol)
}

fn hook_flags(hook: Hook) -> Flags {
    match hook {
        Hook::Init => Flags::WAKE.with(Flags::ONCE),
        // The limit is read from memory, so the last one must be read before this replaces it.
        Hook::Ending(_) | Hook::SetMemoryFraction => Flags::WAKE,
        Hook::RangeEnter | Hook::Region => Flags::TEXT_ARGUMENT,
        Hook::BackwardEnter => Flags::PYTHON_STACK,
        _ => Flags::NONE,
    }
}

fn prefix(pattern: &str) -> &str {
    pattern.split_once('*').map_or(pattern, |(prefix, _)| prefix)
}

fn matches(pattern: &str, name: &str) -> bool {
    preload::matches(pattern, name.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_and_no_fragment() {
        for (pattern, name, is_match) in [
            ("cudaMalloc", "cudaMalloc", true),
            ("cudaMalloc", "cudaMallocHost", false),
            ("_ZN6Engine7executeE*", "_ZN6Engine7executeERKSt6vector", true),
            ("_ZN6Engine7executeE*", "_ZN6Engine7executeERKSt6vector.cold", false),
            ("AddTraceMeE*PKv", "AddTraceMeESt17basic_string_viewPKv", true),
            ("AddTraceMeE*PKv", "AddTraceMeESt17basic_string_viewPKvll", false),
        ] {
            assert_eq!(matches(pattern, name), is_match, "{pattern} on {name}");
        }
    }
}
