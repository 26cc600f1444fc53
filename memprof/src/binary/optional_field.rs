//! A field that a setter's code shows.

/// The offsets of a field, and of the `bool` that says whether it is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OptionalField {
    pub value: u64,
    pub flag: u64,
}
