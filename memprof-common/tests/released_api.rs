//! Uses each renamed item by its released path. The compiler is the check.

#![expect(deprecated, reason = "the old names are what is checked")]

use memprof_common::{Cookie, python};

const _: () = assert!(Cookie::MOST_ATTACHMENTS == 16_777_216_u32);
const _: () = assert!(memprof_common::HOLD_SIGNAL == 17_i32);
const _: () = assert!(python::MOST_FRAMES == 160_usize);
const _: () = assert!(python::LONGEST_TEXT == 1024_usize);
const _: () = assert!(python::SHORT_LINE_TABLE == 4096_usize);
