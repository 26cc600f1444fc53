//! `gpumemprof` and `tfmemprof`: gpu-memory-profiler's commands and files, over memprof's engine.

mod gpumemprof;
mod info;
mod progress;
mod tfmemprof;

pub use gpumemprof::Cli as Gpumemprof;
pub use tfmemprof::Cli as Tfmemprof;
