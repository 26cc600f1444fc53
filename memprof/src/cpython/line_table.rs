//! CPython's three formats of line table. Each function gives how many lines past the function's
//! first lies the instruction that is `offset` bytes into it.

/// `sizeof(_Py_CODEUNIT)` (`Include/cpython/code.h`; under `Include/internal/` from 3.13).
pub(super) const CODE_UNIT_BYTES: u64 = 2;

// `_PyCodeLocationInfoKind` (`Include/cpython/code.h`, 3.11 to 3.15).
const LOCATION_INFO_ONE_LINE0: u8 = 10;
const LOCATION_INFO_ONE_LINE2: u8 = 12;
const LOCATION_INFO_NO_COLUMNS: u8 = 13;
const LOCATION_INFO_LONG: u8 = 14;
const LOCATION_INFO_NONE: u8 = 15;

// The bytes that `write_location_entry_start` and `write_varint` make (`Include/internal/pycore_code.h`).
const ENTRY_START_BIT: u8 = 0x80;
const ENTRY_KIND_SHIFT: u32 = 3;
const ENTRY_KIND_MASK: u8 = 15;
const ENTRY_LENGTH_MASK: u8 = 7;
const VARINT_CONTINUE_BIT: u8 = 0x40;
const VARINT_PAYLOAD_BITS: u32 = 6;
const VARINT_PAYLOAD_MASK: u8 = 0x3f;
/// Enough for the 32 bits of an `int`.
const MAX_VARINT_BYTES: usize = 6;

/// `co_lnotab` (`Objects/lnotab_notes.txt`): pairs of a bytecode length and a line delta, which
/// applies after those bytes.
pub fn in_3_9(table: &[u8], offset: u64) -> Option<i64> {
    let mut start = 0;
    let passed = table.as_chunks().0.iter().take_while(|[bytes, _]| {
        start += u64::from(*bytes);
        start <= offset
    });
    Some(passed.map(|&[_, delta]| i64::from(delta as i8)).sum())
}

/// `co_linetable` in 3.10: pairs of a bytecode length and a line delta, which applies to those bytes.
pub fn in_3_10(table: &[u8], offset: u64) -> Option<i64> {
    const NO_LINE: i8 = -128;
    let (mut end, mut line) = (0, 0);
    for &[bytes, delta] in table.as_chunks().0 {
        let delta = Some(delta as i8).filter(|&delta| delta != NO_LINE);
        end += u64::from(bytes);
        line += i64::from(delta.unwrap_or(0));
        if offset < end {
            return delta.map(|_| line);
        }
    }
    None
}

/// `co_linetable` from 3.11. Only an entry's first byte has its top bit set, and that byte holds a
/// kind and a length of 1 to 8 code units.
pub fn in_3_11(table: &[u8], offset: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & ENTRY_START_BIT == 0) {
        let kind = entry[0] >> ENTRY_KIND_SHIFT & ENTRY_KIND_MASK;
        end += CODE_UNIT_BYTES * (u64::from(entry[0] & ENTRY_LENGTH_MASK) + 1);
        line += match kind {
            LOCATION_INFO_ONE_LINE0..=LOCATION_INFO_ONE_LINE2 => {
                i64::from(kind - LOCATION_INFO_ONE_LINE0)
            }
            LOCATION_INFO_NO_COLUMNS | LOCATION_INFO_LONG => signed_varint(&entry[1..])?,
            _ => 0,
        };
        if offset < end {
            return (kind != LOCATION_INFO_NONE).then_some(line);
        }
    }
    None
}

/// Six bits a byte, lowest first, with the sign in the lowest bit of all.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    let length =
        bytes.iter().take(MAX_VARINT_BYTES).position(|byte| byte & VARINT_CONTINUE_BIT == 0)? + 1;
    let value = bytes[..length].iter().rev().fold(0, |value, byte| {
        value << VARINT_PAYLOAD_BITS | i64::from(byte & VARINT_PAYLOAD_MASK)
    });
    Some(if value & 1 == 1 { -(value >> 1) } else { value >> 1 })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn each_format_gives_back_the_lines_put_in(runs in prop::collection::vec((1..=8_u8, -127..=127_i8), 1..40)) {
            let (mut old, mut middle, mut new) = (Vec::new(), Vec::new(), Vec::new());
            let (mut lines, mut line, mut previous_bytes) = (Vec::new(), 0, 0);
            for (instructions, delta) in runs {
                line += i64::from(delta);
                lines.extend(std::iter::repeat_n(line, instructions.into()));
                old.extend([std::mem::replace(&mut previous_bytes, instructions * 2), delta as u8]);
                middle.extend([instructions * 2, delta as u8]);
                let varint = delta.unsigned_abs() << 1 | u8::from(delta < 0);
                new.extend([0x80 | 13 << 3 | (instructions - 1), 0x40 | varint & 0x3f, varint >> 6]);
            }
            for (offset, line) in (0..).step_by(2).zip(lines) {
                prop_assert_eq!([in_3_9(&old, offset), in_3_10(&middle, offset), in_3_11(&new, offset)], [Some(line); 3]);
            }
        }

        #[test]
        fn no_table_reaches_beyond_its_size(table in prop::collection::vec(any::<u8>(), 0..200)) {
            let beyond = table.len() as u64 * 255;
            prop_assert_eq!([in_3_10(&table, beyond), in_3_11(&table, beyond)], [None; 2]);
        }
    }
}
