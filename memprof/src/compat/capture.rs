//! Former names in [`crate::capture`].
