//! One traced process: probes its libraries, and turns their records into events.

mod image;
mod process;
mod scan;

pub use self::image::ProcessImage;
pub use self::process::TracedProcess;
pub use self::scan::{MAX_PROBE_DELAY, TraceScope};
