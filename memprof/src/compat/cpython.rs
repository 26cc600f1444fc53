//! Former names in [`crate::cpython`].

#[deprecated = "renamed to `ThreadState`"]
pub type Thread = crate::cpython::ThreadState;
