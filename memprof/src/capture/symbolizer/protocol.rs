//! A request is one byte that carries a file's descriptor, and then a [`SymbolRequest`]. Before the
//! first, a job's user namespace and ids come in the same way, each if there is one.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::binary::UnwindRule;
use crate::model::Frame;

/// The symbolizer ends itself if a request takes this long.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Serialize, Deserialize)]
pub struct SymbolRequest {
    /// The instruction's offset in the file.
    pub offset: u64,
    /// The file's name in the job.
    pub path: String,
}

#[derive(Serialize, Deserialize)]
pub struct SymbolReply {
    /// The function, after those inlined into it.
    pub frames: Vec<Frame>,
    pub rule: UnwindRule,
}
