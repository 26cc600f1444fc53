//! Which functions are probed, and where in a given file those probes go.

mod hooked;
mod plan;
mod probe;
mod table;

pub use self::hooked::{HOOKED_PROBES, ReportedRows};
pub use self::plan::{ProbePlan, ProbePolicy};
pub use self::probe::{Action, Call, Hook, Probe};
pub use self::table::{MAX_PROBES, PROBES};
