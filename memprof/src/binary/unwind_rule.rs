//! How to step out of a function at one address, as plain offsets.
//!
//! DWARF can express a loop, and its parser needs the file mapped. A rule is what remains once it
//! has been evaluated, so root can apply one in constant time.

use serde::{Deserialize, Serialize};

use super::module::{Module, Registers, UnwindContext};
use super::{aarch64, arch};

// The rule is found by unwinding from made-up registers, which lie far apart.
const PROBE_STACK_POINTER: u64 = 1 << 40;
const PROBE_FRAME_POINTER: u64 = 1 << 44;
/// Every word of the made-up stack is its own address, with this bit set.
const LOADED: u64 = 1 << 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UnwindRule {
    Outermost,
    Unknown,
    /// The caller's stack pointer, and where the return address and its frame pointer are saved.
    Step {
        stack_pointer: Location,
        return_address: Location,
        frame_pointer: Option<Location>,
    },
}

/// An address, as an offset from a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Location {
    StackPointer(i32),
    FramePointer(i32),
}

/// The result of applying a rule.
#[derive(Debug, PartialEq, Eq)]
pub enum Caller {
    ReturnAddress(u64),
    None,
    Unknown,
}

impl Location {
    fn of_probe(address: u64) -> Option<Self> {
        let from = |base: u64| i32::try_from(address.wrapping_sub(base) as i64).ok();
        let by_frame_pointer = from(PROBE_FRAME_POINTER).map(Self::FramePointer);
        from(PROBE_STACK_POINTER).map(Self::StackPointer).or(by_frame_pointer)
    }

    fn address(self, registers: &Registers) -> u64 {
        match self {
            Self::StackPointer(offset) => registers.sp().wrapping_add_signed(offset.into()),
            Self::FramePointer(offset) => registers.bp().wrapping_add_signed(offset.into()),
        }
    }
}

impl UnwindRule {
    pub fn find(module: &Module, context: &mut UnwindContext, address: u64) -> Self {
        if arch::IS_AARCH64 {
            return Self::by_frame_records(address);
        }
        let mut registers = Registers::new(address, PROBE_STACK_POINTER, PROBE_FRAME_POINTER);
        let return_address =
            match module.caller(context, address, &mut registers, |at| Some(at ^ LOADED)) {
                Ok(Some(return_address)) => return_address,
                Ok(None) => return Self::Outermost,
                Err(_) => return Self::Unknown,
            };
        let locations =
            Location::of_probe(registers.sp()).zip(Location::of_probe(return_address ^ LOADED));
        locations.map_or(Self::Unknown, |(stack_pointer, return_address)| Self::Step {
            stack_pointer,
            return_address,
            frame_pointer: Location::of_probe(registers.bp() ^ LOADED),
        })
    }

    /// On aarch64 every function that calls another keeps a frame record, and framehop cannot read
    /// the tables of one that signs its return address.
    ///
    /// A stack begins at a function's entry, where the hook has pushed the return address. Every
    /// other address is a call's last byte.
    fn by_frame_records(address: u64) -> Self {
        use Location::{FramePointer, StackPointer};
        let (stack_pointer, return_address, frame_pointer) =
            if address.is_multiple_of(aarch64::INSTRUCTION_BYTES) {
                (StackPointer(8), StackPointer(0), None)
            } else {
                (FramePointer(16), FramePointer(8), Some(FramePointer(0)))
            };
        Self::Step { stack_pointer, return_address, frame_pointer }
    }

    /// Changes `registers` to the caller's. `stack` reads a word of the stack.
    pub fn apply(self, registers: &mut Registers, stack: impl Fn(u64) -> Option<u64>) -> Caller {
        let Self::Step { stack_pointer, return_address, frame_pointer } = self else {
            return if self == Self::Outermost { Caller::None } else { Caller::Unknown };
        };
        if matches!(stack_pointer, Location::FramePointer(_)) && registers.bp() == 0 {
            return Caller::None;
        }
        let stack_pointer = stack_pointer.address(registers);
        // In an epilogue, the frame pointer has been popped already.
        let saved =
            frame_pointer.map(|it| it.address(registers)).filter(|&it| it >= registers.sp());
        let frame_pointer = saved.map_or(Some(registers.bp()), &stack);
        match (stack(return_address.address(registers)).map(arch::return_address), frame_pointer) {
            (Some(0), _) => Caller::None,
            (Some(caller), Some(frame_pointer)) if stack_pointer > registers.sp() => {
                *registers = Registers::new(caller, stack_pointer, frame_pointer);
                Caller::ReturnAddress(caller)
            }
            _ => Caller::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::binary::Elf;

    #[test]
    fn frame_records_lead_from_an_entry_to_the_outermost_frame() {
        // The hook's return address, then two records, each after its function's other words.
        let words = [0x104, 0, 0x7020, 0x208, 0, 0, 0x30c];
        let stack = |at: u64| words.get((at as usize - 0x6ff8) / 8).copied();
        let (mut registers, mut address) = (Registers::new(0x500, 0x6ff8, 0x7008), 0x500);
        let mut callers = Vec::new();
        let end = loop {
            match UnwindRule::by_frame_records(address).apply(&mut registers, stack) {
                Caller::ReturnAddress(caller) => address = caller - 1,
                end => break end,
            }
            callers.push(address + 1);
        };
        assert_eq!((callers, end), (vec![0x104, 0x208, 0x30c], Caller::None));
    }

    /// The loader has functions with and without a frame pointer, and the outermost one.
    #[test]
    fn a_rule_steps_as_the_unwinder_does_at_every_address() {
        let open = || File::open("/lib64/ld-linux-x86-64.so.2").unwrap();
        let (text, _) = Elf::read(&open()).unwrap().section(".text").unwrap();
        let (module, mut context) = (Module::read(open()).unwrap(), UnwindContext::default());
        let stack = |at: u64| Some(at.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1);
        let mut by_frame_pointer = 0;
        for address in text.step_by(7) {
            let [mut ours, mut theirs] = [Registers::new(address, 0x7000_0000, 0x7010_0000); 2];
            let rule = UnwindRule::find(&module, &mut context, address);
            let Ok(Some(expected)) = module.caller(&mut context, address, &mut theirs, stack)
            else {
                assert!(!matches!(rule, UnwindRule::Step { .. }), "{address:x}");
                continue;
            };
            assert_eq!(
                rule.apply(&mut ours, stack),
                Caller::ReturnAddress(expected),
                "{address:x}"
            );
            assert_eq!(ours.sp(), theirs.sp());
            // The unwinder reads a popped frame pointer from below the stack, if it can.
            assert!([theirs.bp(), 0x7010_0000].contains(&ours.bp()), "{address:x}");
            by_frame_pointer += u32::from(ours.sp() > 0x7010_0000 && ours.bp() == theirs.bp());
        }
        assert!(by_frame_pointer > 0);
    }
}
