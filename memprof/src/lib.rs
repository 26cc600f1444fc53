//! memprof traces GPU memory from outside the job. This library reads what it recorded.
//!
//! A trace is a stream of [`model::Event`]s. These modules are meant for use:
//!
//! | Module | Use |
//! |---|---|
//! | [`model`] | The events, and the types in them |
//! | [`recording`] | Read and write `.memprof` files |
//! | [`import`] | Turn the files of PyTorch, nvidia-smi and `gpu-memory-profiler` into events |
//! | [`ledger`] | Fold events into the state of each process and device |
//! | [`analysis`] | Summaries and findings. A [`analysis::Report`] serializes to the JSON of `memprof analyze` |
//! | [`export`] | Write a trace in another tool's format |
//!
//! The other modules are the command's internals, and are hidden from these docs.
//!
//! ```
//! use memprof::analysis::{Cause, Detail, Summary};
//! use memprof::ledger::Ledger;
//!
//! let path = std::path::Path::new("tests/format-1.memprof");
//! let mut ledger = Ledger::default();
//! memprof::recording::read(path, |event| ledger.apply(event))?;
//!
//! let summary = Summary::of(Some(path), &ledger, Detail::default());
//! assert_eq!(summary.processes[0].devices[0].peak_allocated_bytes, Some(2_139_414_528));
//! assert_eq!(summary.findings[0].cause, Some(Cause::OversizedRequest));
//! # anyhow::Ok(())
//! ```

#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, unused_imports, reason = "the Linux half uses more of the portable half")
)]

// The portable half.
pub mod analysis;
#[doc(hidden)]
pub mod cli;
pub mod export;
mod files;
pub mod import;
pub mod ledger;
pub mod model;
pub mod recording;
mod tui;
#[doc(hidden)]
pub mod view;

// The Linux half.
#[cfg(target_os = "linux")]
mod agent;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod allocator;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod binary;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod capture;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod cpython;
#[cfg(target_os = "linux")]
mod heap;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod host;
#[cfg(target_os = "linux")]
mod session;

mod compat;
#[cfg(all(any(test, fuzzing), target_os = "linux"))]
pub mod fuzzing;
#[cfg(test)]
mod testing;

/// Property tests try the same cases on every run, unless `PROPTEST_RNG_SEED` gives another seed.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let default = Config::default();
    let rng_seed =
        if default.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { default.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, ..default }
}
