//! `gpumemprof` and `tfmemprof`: the older tool's commands and files, over memprof's engine.

mod gpumemprof;
mod info;
mod tfmemprof;
mod watch;

pub use gpumemprof::Cli as Gpumemprof;
pub use info::frameworks;
pub use tfmemprof::Cli as Tfmemprof;
