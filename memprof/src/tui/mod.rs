//! The terminal UI of `memprof top`, over a recording or any other source of reports.

mod event_loop;
mod recording;
mod source;

pub use event_loop::{require_terminal, run};
pub use recording::Recording;
pub use source::{Reports, Source, output_path, save_dashboard};
