//! Former names in [`crate::export`].

use crate::analysis::Cause;
use crate::export::metrics::Metrics;

impl Metrics {
    #[doc(hidden)]
    #[deprecated = "renamed to `count_ooms`"]
    pub fn count_failures(&self, cause: Cause, count: u64) {
        self.count_ooms(cause, count);
    }

    #[cfg(target_os = "linux")]
    #[doc(hidden)]
    #[deprecated = "use `encode`, which takes the agent's status"]
    pub fn render(&self, summary: &crate::analysis::Summary, is_recording: bool) -> String {
        let (cpu_seconds, resident_bytes) = crate::host::process::own_overhead();
        let agent = crate::export::metrics::AgentStatus {
            is_recording,
            cpu_seconds,
            resident_bytes,
            ..<_>::default()
        };
        self.encode(summary, agent)
    }
}
