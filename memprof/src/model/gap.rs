//! The reasons for which a stretch of a trace has no events.

use super::Fact;

/// The last sentence of a process's note on a library that could not be probed. It is part of the
/// file format.
pub(crate) const UNTRACED_ALLOCATIONS: &str = "What it allocates is not traced";

/// The opening of the node's note that only the preloaded library traced. It is part of the file format.
pub(crate) const WITHOUT_EBPF: &str = "Only PyTorch was traced, without eBPF";

/// A gap is recorded as a note, which its opening words identify. They are part of the file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Gap {
    CollectorDied,
    /// The collector was alive, but sent nothing.
    CollectorStalled,
    /// A process ran on before its probes were attached.
    LateProbes,
    /// A library changed on disk, so its probes had to go.
    ProbesDetached,
    /// Part of the file failed its checks, and was skipped.
    Damage,
    /// The trace had a gap before the checkpoint that this part of it starts from.
    Inherited,
}

impl Gap {
    const ALL: [Self; 6] = [
        Self::CollectorDied,
        Self::CollectorStalled,
        Self::LateProbes,
        Self::ProbesDetached,
        Self::Damage,
        Self::Inherited,
    ];

    /// The note for this gap. `rest` continues the sentence.
    pub fn note(self, rest: &str) -> Fact {
        Fact::Note { text: format!("{}{rest}", self.opening()) }
    }

    /// The gap that a note of the node reports, if any.
    pub fn of(note: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|gap| note.starts_with(gap.opening()))
    }

    fn opening(self) -> &'static str {
        match self {
            Self::CollectorDied => "The collector died",
            Self::CollectorStalled => "The collector stopped answering",
            Self::LateProbes => "memprof was stalled",
            Self::ProbesDetached => "Probes were detached",
            Self::Damage => "The recording is damaged",
            Self::Inherited => "Events were missed before this recording began",
        }
    }
}
