//! The node agent: a session with no end, which keeps a rolling recording and serves metrics.

mod config;
mod daemon;
mod http;
mod investigator;
mod oom_history;
mod rolling;

pub use config::{AgentConfig, InvestigationConfig, RetentionConfig};
pub use daemon::run;
