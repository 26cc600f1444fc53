//! The screen and the key handling of `memprof top`. The caller owns the terminal and the data.

mod screen;
mod state;

pub use self::screen::{ScreenHeaps, draw, draw_with};
pub use self::state::{Action, ScreenData, State};
#[doc(hidden)]
pub use crate::compat::view::top::*;

/// How many timeline points a summary needs for the chart.
pub const TIMELINE_POINTS: usize = 240;

#[cfg(test)]
mod tests;
