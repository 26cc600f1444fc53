//! Former names in [`crate::export::legacy`].
