//! CPython's three formats of line table. Each function gives how many lines past the function's
//! first lies the instruction that is `offset` bytes into it.

/// Pairs of bytes of code and a change of line, which applies after those bytes.
pub fn in_3_9(table: &[u8], offset: u64) -> Option<i64> {
    let mut start = 0;
    let passed = table.as_chunks().0.iter().take_while(|[bytes, _]| {
        start += u64::from(*bytes);
        start <= offset
    });
    Some(passed.map(|&[_, change]| i64::from(change as i8)).sum())
}

/// Pairs of bytes of code and a change of line, which applies to those bytes.
pub fn in_3_10(table: &[u8], offset: u64) -> Option<i64> {
    const NO_LINE: i8 = -128;
    let (mut end, mut line) = (0, 0);
    for &[bytes, change] in table.as_chunks().0 {
        let change = Some(change as i8).filter(|&change| change != NO_LINE);
        end += u64::from(bytes);
        line += i64::from(change.unwrap_or(0));
        if offset < end {
            return change.map(|_| line);
        }
    }
    None
}

/// Entries that start with the only bytes whose top bit is set: a kind, and 1 to 8 instructions.
pub fn in_3_11(table: &[u8], offset: u64) -> Option<i64> {
    const NO_LINE: u8 = 15;
    let (mut end, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let kind = entry[0] >> 3 & 15;
        end += 2 * (u64::from(entry[0] & 7) + 1);
        line += match kind {
            10..=12 => i64::from(kind - 10),
            13 | 14 => signed_varint(&entry[1..])?,
            _ => 0,
        };
        if offset < end {
            return (kind != NO_LINE).then_some(line);
        }
    }
    None
}

/// Six bits a byte, lowest first, with the sign in the lowest bit of all.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    let length = bytes.iter().take(6).position(|byte| byte & 0x40 == 0)? + 1;
    let value =
        bytes[..length].iter().rev().fold(0, |value, byte| value << 6 | i64::from(byte & 0x3f));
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
            for (instructions, change) in runs {
                line += i64::from(change);
                lines.extend(std::iter::repeat_n(line, instructions.into()));
                old.extend([std::mem::replace(&mut previous_bytes, instructions * 2), change as u8]);
                middle.extend([instructions * 2, change as u8]);
                let varint = change.unsigned_abs() << 1 | u8::from(change < 0);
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
