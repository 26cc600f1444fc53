//! Former names in [`crate::recording`].

#[deprecated = "renamed to `Checkpoint`"]
pub type Prelude = crate::recording::Checkpoint;
