//! The files that the user names: reading any kind of input, and writing outputs safely.

mod cutoff;
pub mod exports;
pub mod input;
pub mod output;
pub mod plots;
mod progress;
mod trace;

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
use self::unix as os;
#[cfg(windows)]
use self::windows as os;
