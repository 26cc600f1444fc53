//! Every released name that has since moved or changed, as a deprecated alias.
//!
//! Each module re-exports its file here, so that old paths still resolve, and uses nothing from it.
//! Enums and traits are aliased with `pub use`, because a type alias breaks `use Enum::*`.
//! `tests/released_api.rs` stops compiling if a released item goes missing.

pub mod allocator;
pub mod analysis;
pub mod binary;
pub mod capture;
pub mod cpython;
pub mod export;
pub mod host;
pub mod ledger;
pub mod legacy;
pub mod model;
mod node;
pub mod recording;
pub mod view;
