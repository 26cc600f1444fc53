//! The facts that are newer than format 1.
//!
//! [`Fact`] was released as an exhaustive enum, so another variant would break programs that match
//! on it. In memory, an extension therefore travels as a [`Fact::Note`] that holds its JSON.

use serde::{Deserialize, Serialize};

use super::{Fact, FrameId, StackId};

/// No other note starts with a control character.
const MARKER: char = '\u{1e}';

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Extension {
    /// How the process ended. It may come before or after [`Fact::Exited`].
    Exit(ExitStatus),
    /// No later event uses these stacks or frames.
    Retired { stacks: Vec<StackId>, frames: Vec<FrameId> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExitStatus {
    Code(u8),
    /// The number of the signal that killed the process.
    Signal(u8),
}

impl From<Extension> for Fact {
    fn from(extension: Extension) -> Self {
        let json = serde_json::to_string(&extension).unwrap_or_default();
        Self::Note { text: format!("{MARKER}{json}") }
    }
}

impl Extension {
    /// The extension that `fact` carries, if any.
    pub fn of(fact: &Fact) -> Option<Self> {
        let Fact::Note { text } = fact else { return None };
        serde_json::from_str(text.strip_prefix(MARKER)?).ok()
    }
}
