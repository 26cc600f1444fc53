//! A process's id and title.

use serde::{Deserialize, Serialize};

/// A PID and its start time, so that a reused PID is another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId(pub u64);

impl ProcessId {
    /// Stands for the node in events that belong to no process.
    pub const NODE: Self = Self(0);

    /// Linux has no PID of more bits.
    const PID_BITS: u32 = 22;

    /// `start` is in clock ticks since boot, as in `/proc/PID/stat`.
    pub fn new(pid: u32, start: u64) -> Self {
        Self(start << Self::PID_BITS | u64::from(pid))
    }

    pub fn start(self) -> u64 {
        self.0 >> Self::PID_BITS
    }

    pub fn pid(self) -> u32 {
        (self.0 & ((1 << Self::PID_BITS) - 1)) as u32
    }
}

/// A command without its arguments, which may hold secrets: its program, and a Python script or module.
pub fn title(command: &[String]) -> String {
    let name = |word: &str| word.rsplit('/').next().unwrap_or_default().to_owned();
    // A process that retitles itself has all its words in the first.
    let mut words = command.iter().flat_map(|word| word.split_whitespace());
    let program = words.next().map(name).unwrap_or_default();
    let mut words =
        words.skip_while(|word| ["-u", "-B", "-O", "-I", "-S", "-s", "-E"].contains(word));
    match words.next().filter(|_| program.starts_with("python")) {
        Some("-m") => format!("{program} -m {}", words.next().unwrap_or_default()),
        Some(script) if !script.starts_with('-') => format!("{program} {}", name(script)),
        _ => program,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_title_has_no_arguments() {
        for (command, title) in [
            (&["/v/bin/python3", "-u", "/a/train.py", "--token", "x"][..], "python3 train.py"),
            (&["python", "-m", "vllm.serve", "x"], "python -m vllm.serve"),
            (&["python", "-c", "key = 'x.py'"], "python"),
            (&["server --key=/a/x"], "server"),
            (&[], ""),
        ] {
            assert_eq!(
                super::title(&command.iter().map(|&word| word.into()).collect::<Vec<_>>()),
                title
            );
        }
    }
}
