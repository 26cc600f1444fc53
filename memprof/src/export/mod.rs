//! Other tools' formats.

pub mod legacy;
