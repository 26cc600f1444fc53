//! The release build that is shipped and tested. It links to glibc 2.28, so it starts on any
//! distribution since RHEL 8.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use crate::machine::{self, CommandExt as _};
use crate::workspace;

/// The wheel's tag. `provision.py` fetches that glibc.
pub const POLICY: &str = "manylinux_2_28";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Cpu {
    #[value(name = "x86_64")]
    X86_64,
    Aarch64,
}

impl Cpu {
    pub const NATIVE: Self =
        if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.name())
    }

    /// A cross build has its own, as build scripts run again whenever `RUSTC_BOOTSTRAP` changes.
    fn target_directory(self) -> PathBuf {
        workspace::target().join(self.name())
    }
}

/// Builds the binaries, and returns the path of `memprof`.
pub fn build(cpu: Cpu) -> Result<PathBuf> {
    let mut cargo = workspace::cargo();
    cargo.args(["build", "--release", "--locked", "--package", "memprof", "--bins"]);
    configure(&mut cargo, cpu)?.run()?;
    let is_native = cpu == Cpu::NATIVE;
    let directory =
        if is_native { workspace::target() } else { cpu.target_directory().join(cpu.triple()) };
    Ok(directory.join("release/memprof"))
}

/// Sets up a `build` of cargo's or maturin's. Given the same settings, the second compiles nothing.
pub fn configure(build: &mut Command, cpu: Cpu) -> Result<&mut Command> {
    let (name, triple) = (cpu.name(), cpu.triple());
    workspace::provision()?.args(["--sysroot", name]).run()?;
    let sysroot =
        workspace::cache()?.join(format!("sysroots/{name}/{name}-conda-linux-gnu/sysroot"));
    let path = sysroot.display();
    // A cross compiler would search its own headers first. The paths are quoted for the `cc` crate.
    let flags = format!("--sysroot='{path}' -isystem '{path}/usr/include'");
    let suffix = triple.replace('-', "_");
    build.env(format!("CFLAGS_{suffix}"), flags).env("CC_SHELL_ESCAPED_FLAGS", "1");
    build.env("MEMPROF_SYSROOT", &sysroot);
    if cpu != Cpu::NATIVE {
        machine::install(&[&format!("gcc-{}-linux-gnu", name.replace('_', "-"))])?;
        let linker = format!("CARGO_TARGET_{}_LINKER", suffix.to_uppercase());
        build.args(["--target", &triple]).env(linker, format!("{name}-linux-gnu-gcc"));
        // The standard library is built too, so that no target has to be installed.
        build
            .env("CARGO_TARGET_DIR", cpu.target_directory())
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_UNSTABLE_BUILD_STD", "std")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", workspace::std_source()?);
    }
    Ok(build)
}
