//! What an edit is given.

use crate::analysis::whatif::sizing::Sizing;
use crate::analysis::whatif::survey::Survey;
use crate::analysis::whatif::turn::Turn;
use crate::ledger::Stacks;

/// A turn, with what the edits need to know of it.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub turn: &'a Turn,
    pub sizings: &'a [Sizing],
    pub stacks: &'a Stacks,
    pub survey: &'a Survey,
}

impl Scene<'_> {
    /// Whether an OOM cuts the turn short, so that its live blocks have no known fate.
    pub(super) fn is_fatal(&self) -> bool {
        self.survey.fatal.is_some_and(|it| it.turn == self.turn.number)
    }
}
