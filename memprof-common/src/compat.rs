//! Every released name that has since changed, as a deprecated alias.
//!
//! `tests/released_api.rs` stops compiling if one of them goes missing.

impl crate::Cookie {
    #[deprecated = "renamed to `MAX_ATTACHMENTS`"]
    pub const MOST_ATTACHMENTS: u32 = Self::MAX_ATTACHMENTS;
}

#[deprecated = "memprof no longer signals a job"]
pub const HOLD_SIGNAL: i32 = 17;

pub mod python {
    #[deprecated = "renamed to `MAX_FRAMES`"]
    pub const MOST_FRAMES: usize = crate::python::MAX_FRAMES;

    #[deprecated = "renamed to `MAX_TEXT_BYTES`"]
    pub const LONGEST_TEXT: usize = crate::python::MAX_TEXT_BYTES;

    #[deprecated = "renamed to `MAX_INLINE_LINE_TABLE_BYTES`"]
    pub const SHORT_LINE_TABLE: usize = crate::python::MAX_INLINE_LINE_TABLE_BYTES;
}
