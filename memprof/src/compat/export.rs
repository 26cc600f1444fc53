//! Former names in [`crate::export`].
