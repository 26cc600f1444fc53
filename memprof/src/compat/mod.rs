//! Every released name that has since moved or changed, as a deprecated alias.
//!
//! Each module re-exports its file here, so that old paths still resolve, and uses nothing from it.
//! Enums and traits are aliased with `pub use`, because a type alias breaks `use Enum::*`. rustc
//! gives no deprecation warning for those.
//! `tests/released_api.rs` stops compiling if a released item goes missing.

#[cfg(target_os = "linux")]
pub mod allocator;
pub mod analysis;
#[cfg(target_os = "linux")]
pub mod binary;
#[cfg(target_os = "linux")]
pub mod capture;
#[cfg(target_os = "linux")]
pub mod cpython;
pub mod export;
#[cfg(target_os = "linux")]
pub mod host;
pub mod ledger;
pub mod legacy;
pub mod model;
#[cfg(target_os = "linux")]
mod node;
pub mod recording;
pub mod view;
