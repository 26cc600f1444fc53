//! Finds object sizes and fields in A64 code.
//!
//! Every instruction is 32 bits, and only a few kinds matter here, so each is a mask and a value.
//! They are from the chapter "A64 Instruction Set Encoding" of the Arm Architecture Reference Manual.

use rustc_hash::FxHashSet;

use super::optional_field::OptionalField;

pub const INSTRUCTION_BYTES: u64 = 4;
/// A compiler may put this many instructions between a conversion and the stores that go with it.
const MAX_STORE_DISTANCE: usize = 6;
const SECOND_ARGUMENT: u32 = 1;
const ZERO_REGISTER: u32 = 31;

#[derive(Clone, Copy)]
struct Instruction(u32);

/// Where an instruction leads. An offset counts instructions from it.
enum Flow {
    Next,
    Call,
    Return,
    /// Through a register, it has no offset.
    Jump(Option<isize>),
    Branch(isize),
    Trap,
}

impl Instruction {
    fn is(self, mask: u32, value: u32) -> bool {
        self.0 & mask == value
    }

    fn bits(self, first: u32, count: u32) -> u32 {
        self.0 >> first & ((1 << count) - 1)
    }

    fn signed_bits(self, first: u32, count: u32) -> isize {
        ((self.0 << (32 - first - count)) as i32 >> (32 - count)) as isize
    }

    /// The destination, or the register that is loaded or stored.
    fn register(self) -> u32 {
        self.bits(0, 5)
    }

    fn base(self) -> u32 {
        self.bits(5, 5)
    }

    /// Of a load or a store, in units of its size.
    fn offset(self) -> u64 {
        self.bits(10, 12).into()
    }

    fn flow(self) -> Flow {
        // `b.cond`, `cbz` and `cbnz`.
        let has_long_offset =
            self.is(0xff00_0000, 0x5400_0000) || self.is(0x7e00_0000, 0x3400_0000);
        match self.0 >> 26 {
            0b00_0101 => Flow::Jump(Some(self.signed_bits(0, 26))),
            0b10_0101 => Flow::Call,
            _ if has_long_offset => Flow::Branch(self.signed_bits(5, 19)),
            // `tbz` and `tbnz`.
            _ if self.is(0x7e00_0000, 0x3600_0000) => Flow::Branch(self.signed_bits(5, 14)),
            // `br`, `blr` and `ret`, with or without pointer authentication.
            _ if self.is(0xfeff_0000, 0xd61f_0000) => Flow::Jump(None),
            _ if self.is(0xfeff_0000, 0xd63f_0000) => Flow::Call,
            _ if self.is(0xffff_0000, 0xd65f_0000) => Flow::Return,
            // `brk` and its kind, and `udf`.
            _ if self.is(0xff00_0000, 0xd400_0000) || self.is(0xffff_0000, 0) => Flow::Trap,
            _ => Flow::Next,
        }
    }

    /// `Some(true)` for `stp x29, x30`, and `Some(false)` for `ldp x29, x30`.
    fn enters_frame(self) -> Option<bool> {
        self.is(0xfe00_7c1f, 0xa800_781d).then(|| self.bits(22, 1) == 0)
    }

    /// The value that a `movz` with no shift sets.
    fn constant(self) -> Option<u64> {
        self.is(0x7fe0_0000, 0x5280_0000).then(|| self.bits(5, 16).into())
    }

    /// True for a store of the register too.
    fn may_change(self, register: u32) -> bool {
        let is_vector = self.bits(26, 1) == 1;
        let is_pair = self.is(0x3800_0000, 0x2800_0000);
        !is_vector && (self.register() == register || is_pair && self.bits(10, 5) == register)
    }

    /// For a conversion of a `double` to an integer, the opcode that would store the result.
    fn store_of_conversion(self) -> Option<u32> {
        match self.0 & 0xffff_fc00 {
            // `fcvtzu` and `fcvtau` into an x register, then into a d register.
            0x9e79_0000 | 0x9e65_0000 => Some(0xf900_0000),
            0x7ee1_b800 | 0x7e61_c800 => Some(0xfd00_0000),
            _ => None,
        }
    }
}

fn instructions(code: &[u8]) -> &[[u8; INSTRUCTION_BYTES as usize]] {
    code.as_chunks().0
}

fn decode(bytes: &[u8; INSTRUCTION_BYTES as usize]) -> Instruction {
    Instruction(u32::from_le_bytes(*bytes))
}

/// What is known at a point on one path through a destructor.
#[derive(Clone, Copy, Default)]
struct Path {
    index: usize,
    size: Option<u64>,
    called_with: Option<u64>,
    is_in_frame: bool,
}

/// The size that a deleting destructor passes to `operator delete`, which is the last thing that
/// it calls. `code` may go on past the function's end. This follows jumps, because BOLT moves parts
/// of PyTorch's functions far away.
pub fn deleted_size(code: &[u8]) -> Option<u64> {
    let (mut paths, mut visited) = (vec![Path::default()], FxHashSet::default());
    while let Some(mut path) = paths.pop() {
        while let Some(instruction) = instructions(code).get(path.index).map(decode)
            && visited.insert(path.index)
        {
            let mut step = 1;
            match instruction.flow() {
                Flow::Call => path.called_with = path.size.take(),
                Flow::Return => return path.called_with,
                Flow::Jump(_) if !path.is_in_frame => return path.size,
                Flow::Jump(Some(offset)) => step = offset,
                Flow::Jump(None) | Flow::Trap => break,
                Flow::Branch(offset) => {
                    paths.push(Path { index: path.index.wrapping_add_signed(offset), ..path })
                }
                Flow::Next if instruction.may_change(SECOND_ARGUMENT) => {
                    path.size = instruction.constant()
                }
                Flow::Next => {
                    path.is_in_frame = instruction.enters_frame().unwrap_or(path.is_in_frame)
                }
            }
            path.index = path.index.wrapping_add_signed(step);
        }
    }
    None
}

/// The field in which a setter stores a `double` as an integer, and which it marks as set.
pub fn truncated_double_field(code: &[u8]) -> Option<OptionalField> {
    const UNSIGNED_OFFSET: u32 = 0xffc0_0000;
    const STORE_BYTE: u32 = 0x3900_0000;
    let all: Vec<_> = instructions(code).iter().map(decode).collect();
    let is_straight = |it: &&Instruction| matches!(it.flow(), Flow::Next);
    all.iter().enumerate().find_map(|(index, convert)| {
        let opcode = convert.store_of_conversion()?;
        let mut after = all[index..].iter().take_while(is_straight).take(MAX_STORE_DISTANCE);
        let before = all[..index].iter().rev().take_while(is_straight).take(MAX_STORE_DISTANCE);
        let mut around = after.clone().chain(before);
        let store = after
            .find(|it| it.is(UNSIGNED_OFFSET, opcode) && it.register() == convert.register())?;
        let mark = around.find(|it| {
            it.is(UNSIGNED_OFFSET, STORE_BYTE)
                && it.base() == store.base()
                && it.register() != ZERO_REGISTER
        })?;
        Some(OptionalField { value: store.offset() * 8, flag: mark.offset() })
    })
}

/// `$x` and `$d` mark where code and data begin. They name no function.
pub fn is_mapping_symbol(name: &str) -> bool {
    matches!(name.split('.').next(), Some("$x" | "$d"))
}

/// A return address without the signature that pointer authentication puts in its high bits. Which
/// bits those are is the same in all processes.
#[cfg(target_arch = "aarch64")]
pub fn without_signature(mut address: u64) -> u64 {
    // SAFETY: `hint 7` is `xpaclri`, which changes only x30, and does nothing on an older CPU.
    unsafe {
        std::arch::asm!("hint 7", inout("x30") address, options(nomem, nostack, preserves_flags))
    };
    address
}

#[cfg(test)]
mod tests {
    use super::*;

    // The encodings are the GNU assembler's.
    const PUSH_FRAME: u32 = 0xa9be_7bfd;
    const POP_FRAME: u32 = 0xa8c2_7bfd;
    const SIZE_40: u32 = 0xd280_0501;
    const SIZE_96: u32 = 0xd280_0c01;
    const LOAD_X1: u32 = 0xf940_0e61;
    const LOAD_X0_X1: u32 = 0xa940_0660;
    const CALL: u32 = 0x97ff_f08e;
    const CALL_X1: u32 = 0xd63f_0020;
    const JUMP_X16: u32 = 0xd61f_0200;
    const JUMP_AWAY: u32 = 0x17ff_f07b;
    const RETURN: u32 = 0xd65f_03c0;
    const SKIP_ONE_IF_NOT_EQUAL: u32 = 0x5400_0041;

    fn size(code: &[u32]) -> Option<u64> {
        deleted_size(bytemuck::cast_slice(code))
    }

    #[test]
    fn a_destructors_size_is_that_of_its_last_delete() {
        let after_member = |rest: &[u32]| size(&[&[PUSH_FRAME, SIZE_40, CALL], rest].concat());
        assert_eq!(after_member(&[SIZE_96, POP_FRAME, JUMP_AWAY]), Some(96));
        assert_eq!(after_member(&[SIZE_96, POP_FRAME, JUMP_X16]), Some(96));
        assert_eq!(after_member(&[SIZE_96, CALL, POP_FRAME, RETURN]), Some(96));
        assert_eq!(after_member(&[LOAD_X1, CALL_X1, POP_FRAME, RETURN]), None);
        assert_eq!(after_member(&[SIZE_96, LOAD_X0_X1, POP_FRAME, JUMP_X16]), None);
        assert_eq!(size(&[SIZE_96, JUMP_AWAY]), Some(96));
    }

    #[test]
    fn a_jump_to_a_moved_part_or_in_a_circle_is_not_the_destructors_end() {
        const JUMP_BACK_ONE: u32 = 0x17ff_ffff;
        for jump in [JUMP_AWAY, JUMP_BACK_ONE] {
            let code = [PUSH_FRAME, SIZE_96, SKIP_ONE_IF_NOT_EQUAL, jump, POP_FRAME, JUMP_X16];
            assert_eq!(size(&code), Some(96));
            assert_eq!(size(&code[..4]), None);
        }
    }

    #[test]
    fn a_setter_gives_the_offsets_of_its_field_and_its_flag() {
        const CLEAR_FLAG: u32 = 0x392b_e01f;
        const SET_FLAG: u32 = 0x392b_e001;
        const CONVERT_TO_X1: u32 = 0x9e65_0001;
        const STORE_X1: u32 = 0xf905_7801;
        const CONVERT_TO_D0: u32 = 0x7ee1_b800;
        const STORE_D0: u32 = 0xfd05_7800;
        let field = |code: &[u32]| truncated_double_field(bytemuck::cast_slice(code));
        let expected = Some(OptionalField { value: 2800, flag: 2808 });
        assert_eq!(field(&[SET_FLAG, CONVERT_TO_X1, STORE_X1]), expected);
        assert_eq!(field(&[CONVERT_TO_D0, STORE_D0, SET_FLAG]), expected);
        assert_eq!(field(&[SET_FLAG, CONVERT_TO_X1, STORE_D0]), None);
        assert_eq!(field(&[CLEAR_FLAG, CONVERT_TO_X1, STORE_X1, RETURN, SET_FLAG]), None);
    }
}
