//! Former names in [`crate::cpython`].
