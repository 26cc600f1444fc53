//! The eBPF programs in memprof's object file.

/// The variants are in attach order: a call's entry must not be seen before its return can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Return,
    RetOpcode,
    Call,
    Hook,
}

impl Program {
    pub const ALL: [Self; 4] = [Self::Return, Self::RetOpcode, Self::Call, Self::Hook];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Return => "on_return",
            Self::RetOpcode => "on_ret_opcode",
            Self::Call => "on_call",
            Self::Hook => "on_hook",
        }
    }
}
