//! What a device held at each moment, in a bounded size, for the dashboard to be asked about.
//!
//! It takes two passes over a trace. The first, a `survey`, finds the peaks, steps and OOMs, from
//! which each track gets a `plan`. In the second, a `collector` follows a new ledger and keeps every
//! change inside the plan's windows. Outside them it keeps the extremes of each short interval, and
//! the holdings at some moments. Every row is thus a state that the ledger was in, which is what
//! `analyze --at` reports.

mod allowance;
mod catalog;
mod coarse;
mod collector;
mod columns;
mod contents;
mod holdings;
mod packed;
mod plan;
mod position;
mod rows;
mod sightings;
mod survey;
mod windows;

pub(super) use self::allowance::Allowance;
pub(crate) use self::catalog::StackFrame;
pub(super) use self::collector::collect;
pub(crate) use self::packed::History;
pub(super) use self::plan::Plan;
pub(crate) use self::position::Stretch;
pub(super) use self::survey::Survey;

#[cfg(test)]
mod tests;
