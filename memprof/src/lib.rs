//! memprof traces GPU memory from outside the job.
//!
//! Imports point down this list only: [`cli`]; [`view`] and [`export`]; [`analysis`]; [`ledger`], [`recording`], [`import`]
//! and [`capture`]; [`cpython`] and [`allocator`]; [`host`] and [`binary`]; [`model`]. Probes, samplers and recordings all
//! produce [`model::Event`]s, and one ledger folds them.

mod agent;
pub mod allocator;
pub mod analysis;
pub mod binary;
pub mod capture;
pub mod cli;
mod compat;
pub mod cpython;
pub mod export;
mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
pub mod host;
pub mod import;
pub mod ledger;
pub mod model;
pub mod recording;
mod session;
#[cfg(test)]
mod testing;
pub mod view;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
