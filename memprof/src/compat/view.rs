//! Former names in [`crate::view`].
