//! Finds probe offsets and object sizes by disassembly. Each function takes a function's body and gives
//! offsets from its first byte.

use std::collections::BTreeSet;

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, OpKind, Register,
};

pub(crate) use super::optional_field::OptionalField;
#[doc(hidden)]
pub use crate::compat::binary::x86_64::*;

/// The System V ABI's integer argument registers.
const ARGUMENT_REGISTERS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];
/// A function this short that jumps away only passes the call on.
const MAX_WRAPPER_BYTES: usize = 48;

fn instructions(code: &[u8], start: usize) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, &code[start..], start as u64, DecoderOptions::NONE).into_iter()
}

fn direct_jump_target(instruction: &Instruction) -> Option<u64> {
    let is_jump = matches!(
        instruction.flow_control(),
        FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch
    );
    is_jump.then(|| instruction.near_branch_target())
}

/// The kernel emulates these (`arch/x86/kernel/uprobes.c`). Any other instruction is single-stepped,
/// which takes a second trap and five times as long.
fn is_emulated(instruction: &Instruction) -> bool {
    (instruction.code() == Code::Push_r64 && instruction.len() <= 2)
        || instruction.is_call_near()
        || instruction.is_jmp_short_or_near()
        || instruction.is_jcc_short_or_near()
}

/// The first emulated instruction that runs exactly once in each call, with the arguments still
/// in their registers. 0 if there is none.
pub fn entry_probe_offset(code: &[u8]) -> u64 {
    let mut factory = InstructionInfoFactory::new();
    for instruction in instructions(code, 0) {
        if is_emulated(&instruction) {
            let offset = instruction.ip();
            let is_entered = |other: Instruction| {
                direct_jump_target(&other).is_some_and(|target| (1..=offset).contains(&target))
            };
            return if instructions(code, 0).any(is_entered) { 0 } else { offset };
        }
        let changes_an_argument = factory.info(&instruction).used_registers().iter().any(|used| {
            !matches!(
                used.access(),
                OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess | OpAccess::None
            ) && ARGUMENT_REGISTERS.contains(&used.register().full_register())
        });
        if changes_an_argument || instruction.flow_control() != FlowControl::Next {
            break;
        }
    }
    0
}

/// The size that a deleting destructor passes to `operator delete`, which is the last thing that
/// it calls. `code` may go on past the function's end.
pub(crate) fn deleted_size(code: &[u8]) -> Option<u64> {
    let (mut size, mut called_with, mut has_left_frame) = (None, None, false);
    for instruction in instructions(code, 0) {
        match instruction.flow_control() {
            FlowControl::Call | FlowControl::IndirectCall => {
                (called_with, has_left_frame) = (size.take(), false)
            }
            FlowControl::Return => return called_with,
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch
                if has_left_frame || instruction.ip() < MAX_WRAPPER_BYTES as u64 =>
            {
                return size;
            }
            FlowControl::Exception | FlowControl::Interrupt => return None,
            _ if instruction.op0_register().full_register() == Register::RSI => {
                size = (instruction.code() == Code::Mov_r32_imm32).then(|| instruction.immediate(1))
            }
            _ => {
                has_left_frame |= matches!(instruction.code(), Code::Pop_r64 | Code::Leaveq)
                    || instruction.mnemonic() == Mnemonic::Add
                        && instruction.op0_register() == Register::RSP
            }
        }
    }
    None
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Exits {
    /// Every `ret` that direct jumps can reach.
    pub returns: Vec<u64>,
    /// The function may also leave by a jump, or reach another `ret` by one.
    pub has_others: bool,
}

pub fn exits(code: &[u8]) -> Exits {
    let (mut visited, mut exits, mut starts) = (BTreeSet::new(), Exits::default(), vec![0]);
    while let Some(start) = starts.pop() {
        for instruction in
            instructions(code, start).take_while(|instruction| visited.insert(instruction.ip()))
        {
            match direct_jump_target(&instruction) {
                Some(target) if target < code.len() as u64 => starts.push(target as usize),
                target => exits.has_others |= target.is_some(),
            }
            match instruction.flow_control() {
                flow if instruction.is_invalid() || flow == FlowControl::IndirectBranch => {
                    exits.has_others = true
                }
                FlowControl::Return => exits.returns.push(instruction.ip()),
                FlowControl::UnconditionalBranch
                | FlowControl::Exception
                | FlowControl::Interrupt => {}
                _ => continue,
            }
            break;
        }
    }
    exits.returns.sort_unstable();
    exits
}

/// Where a thin wrapper jumps to. Its callers may have inlined it, and go there directly.
pub fn wrapped_functions(code: &[u8]) -> Vec<i64> {
    if code.len() > MAX_WRAPPER_BYTES {
        return Vec::new();
    }
    let targets = instructions(code, 0).filter_map(|instruction| direct_jump_target(&instruction));
    targets.filter(|&target| target >= code.len() as u64).map(|target| target as i64).collect()
}

/// The offset of the string that a C++ getter returns by value, where `this` is the second argument.
pub fn returned_field_offset(code: &[u8]) -> Option<u64> {
    instructions(code, 0).find_map(|instruction| match instruction.code() {
        Code::Add_rm64_imm32 if instruction.op0_register() == Register::RSI => {
            Some(instruction.immediate(1))
        }
        _ => (instruction.memory_base() == Register::RSI)
            .then(|| instruction.memory_displacement64()),
    })
}

/// The field in which a setter stores a `double` as an integer, and then marks it as set.
pub(crate) fn truncated_double_field(code: &[u8]) -> Option<OptionalField> {
    let all: Vec<_> = instructions(code, 0).collect();
    all.array_windows().find_map(|[convert, store, mark]| {
        let is_store =
            |it: &Instruction, code| it.code() == code && it.op0_kind() == OpKind::Memory;
        (convert.mnemonic() == Mnemonic::Cvttsd2si
            && is_store(store, Code::Mov_rm64_r64)
            && store.op1_register() == convert.op0_register()
            && is_store(mark, Code::Mov_rm8_imm8)
            && mark.immediate8() == 1
            && mark.memory_base() == store.memory_base())
        .then(|| OptionalField {
            value: store.memory_displacement64(),
            flag: mark.memory_displacement64(),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDBR: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const LOAD_RAX: &[u8] = &[0x48, 0x8b, 0x05, 0, 0, 0, 0];
    const CLEAR_ESI: &[u8] = &[0x31, 0xf6];
    const PUSH_R14: &[u8] = &[0x41, 0x56];
    const RET: &[u8] = &[0xc3];
    const JUMP_RAX: &[u8] = &[0xff, 0xe0];

    fn jump_if_zero(by: i8) -> [u8; 2] {
        [0x74, by as u8]
    }

    #[test]
    fn a_destructors_size_is_that_of_its_last_delete() {
        let size = |bytes: u8| [0xbe, bytes, 0, 0, 0];
        let (call, pop) = (&[0xe8, 0, 0, 0, 0][..], &[0x41, 0x5e][..]);
        let member = [PUSH_R14, &size(8), call].concat();
        assert_eq!(deleted_size(&[&member, &size(96)[..], pop, JUMP_RAX].concat()), Some(96));
        assert_eq!(deleted_size(&[&member, &size(96)[..], call, pop, RET].concat()), Some(96));
        assert_eq!(deleted_size(&[&member, CLEAR_ESI, pop, JUMP_RAX].concat()), None);
    }

    #[test]
    fn a_probe_moves_to_the_first_emulated_instruction() {
        assert_eq!(entry_probe_offset(&[PUSH_R14, RET].concat()), 0);
        assert_eq!(entry_probe_offset(&[LOAD_RAX, PUSH_R14, RET].concat()), 7);
        assert_eq!(entry_probe_offset(&[ENDBR, LOAD_RAX, &jump_if_zero(1), RET, RET].concat()), 11);
    }

    #[test]
    fn a_probe_stays_if_moving_would_change_what_it_sees() {
        assert_eq!(
            entry_probe_offset(&[ENDBR, CLEAR_ESI, PUSH_R14, RET].concat()),
            0,
            "an argument is overwritten"
        );
        assert_eq!(
            entry_probe_offset(&[ENDBR, PUSH_R14, &jump_if_zero(-4), RET].concat()),
            0,
            "a loop comes back"
        );
        assert_eq!(
            entry_probe_offset(&[ENDBR, RET, PUSH_R14].concat()),
            0,
            "the push is never reached"
        );
    }

    #[test]
    fn returns_are_found_by_following_jumps() {
        let over_data = exits(&[&jump_if_zero(3), RET, &[0xc3, 0xc3], CLEAR_ESI, RET].concat());
        assert_eq!(over_data, Exits { returns: vec![2, 7], has_others: false });
        for leaves_by_a_jump in
            [[&jump_if_zero(1), RET, JUMP_RAX].concat(), [&jump_if_zero(100), RET].concat()]
        {
            assert_eq!(exits(&leaves_by_a_jump), Exits { returns: vec![2], has_others: true });
        }
    }

    #[test]
    fn only_a_short_function_is_a_wrapper() {
        assert_eq!(wrapped_functions(&[LOAD_RAX, &jump_if_zero(-20), RET].concat()), [-11]);
        assert!(
            wrapped_functions(&[&LOAD_RAX.repeat(9), &jump_if_zero(100)[..]].concat()).is_empty()
        );
    }

    #[test]
    fn a_setter_gives_the_offsets_of_its_field_and_its_flag() {
        let convert_to_rax = &[0xf2, 0x48, 0x0f, 0x2c, 0xc0][..];
        let store_rax = &[0x48, 0x89, 0x83, 0x28, 0x05, 0, 0][..];
        let store_rdx = &[0x48, 0x89, 0x93, 0x28, 0x05, 0, 0][..];
        let mark = &[0xc6, 0x83, 0x60, 0x05, 0, 0, 1][..];
        let field =
            |store| truncated_double_field(&[PUSH_R14, convert_to_rax, store, mark].concat());
        assert_eq!(field(store_rax), Some(OptionalField { value: 0x528, flag: 0x560 }));
        assert_eq!(field(store_rdx), None);
    }

    #[test]
    fn a_getter_gives_its_fields_offset() {
        let load_from_this = [0x4c, 0x8b, 0xa6, 0xb0, 0x03, 0, 0];
        assert_eq!(returned_field_offset(&[PUSH_R14, &load_from_this, RET].concat()), Some(0x3b0));
        assert_eq!(returned_field_offset(&[PUSH_R14, RET].concat()), None);
    }
}
