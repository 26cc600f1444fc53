//! memprof traces GPU memory from outside the job.
//!
//! Imports point down this list only: [`cli`]; [`view`]; [`analysis`]; [`ledger`], [`recording`]
//! and [`capture`]; [`host`] and [`binary`]; [`model`]. Probes, samplers and recordings all
//! produce [`model::Event`]s, and one ledger folds them.

pub mod analysis;
pub mod binary;
pub mod capture;
pub mod cli;
pub mod host;
pub mod ledger;
pub mod model;
pub mod recording;
pub mod view;
