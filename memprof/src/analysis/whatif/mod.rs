//! Will it fit? Replays a job's requests through a model of PyTorch's caching allocator.
//!
//! `extract` turns events into turns of ops, and a `lane` feeds those to the `allocator`. The first
//! pass, the `survey`, includes the `self_check`. Later passes try other cards and settings
//! (`capacity`), batches (`batch`) and changes to the code (`edits`).

mod advice;
mod allocator;
mod answer;
mod avoidable_peaks;
mod batch;
mod batch_answer;
mod capacity;
mod changes;
mod edits;
mod extract;
mod job;
mod lane;
mod model;
mod oom_advice;
mod outline;
mod peak;
mod projection;
mod question;
mod savings;
mod search;
mod self_check;
mod sizing;
mod survey;
mod tape;
mod turn;
mod turn_builder;

pub(crate) use self::advice::{JobAdvice, MAX_UNASKED_EVENTS, advise_recording};
pub use self::answer::{BatchBasis, BatchSearch, BestSettings, ReplayFailure, WhatIf};
pub use self::batch::Progress;
pub use self::job::Play;
pub(crate) use self::job::play_events;
pub use self::outline::outline;
pub use self::question::{Run, Scenario, check_alloc_conf, what_if};

#[cfg(test)]
mod tests;
