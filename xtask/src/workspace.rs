//! The checkout, the cache, and the builds that several tasks share.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context as _, Result};

use crate::machine::{self, CommandExt as _};
use crate::manylinux::{self, Cpu};

pub fn root() -> PathBuf {
    // Cargo sets this for each run. The value at build time could be another clone's.
    let xtask = env::var_os("CARGO_MANIFEST_DIR")
        .map_or_else(|| env!("CARGO_MANIFEST_DIR").into(), PathBuf::from);
    xtask.parent().map(Path::to_owned).unwrap_or(xtask)
}

pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

pub fn cache() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let cache = variable("MEMPROF_CACHE").or_else(|| Some(caches()?.join("memprof")));
    Ok(std::path::absolute(cache.context("set MEMPROF_CACHE to a directory for downloads")?)?)
}

pub fn cargo() -> Command {
    let mut cargo = Command::new("cargo");
    cargo.current_dir(root());
    cargo
}

/// Builds the binaries that are shipped for this CPU, and returns the path of `memprof`.
pub fn build_memprof() -> Result<PathBuf> {
    manylinux::build(Cpu::NATIVE)
}

/// The standard library's source: the toolchain's own, or else conda-forge's of the same version.
pub fn std_source() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let own = Path::new(&Command::new("rustc").args(["--print", "sysroot"]).read()?).join(LIBRARY);
    if own.is_dir() {
        return Ok(own);
    }
    let version = Command::new("rustc").arg("--version").read()?;
    provision()?.arg("--rust-src").args(version.split(' ').nth(1)).run()?;
    Ok(cache()?.join("rust-src").join(LIBRARY))
}

/// Builds the examples as `cargo test` does, and returns their directory.
///
/// Examples pull in the dev-dependencies, which enable more features of shared crates. A release
/// build of them would therefore compile the library, and those crates, a second time.
pub fn build_examples() -> Result<PathBuf> {
    cargo().args(["build", "--locked", "--examples"]).run()?;
    Ok(target().join("debug/examples"))
}

/// Builds the simulated GPU. `torch_python` adds the libraries that PyTorch needs, and supplies
/// their headers.
pub fn build_simulator(name: &str, torch_python: Option<&Path>) -> Result<PathBuf> {
    let dir = target().join(name);
    Command::new(root().join("tests/gpusim/build.sh")).arg(&dir).args(torch_python).run()?;
    Ok(dir)
}

/// Returns the interpreter of a venv with pytest, the linters and `provision.py`'s dependencies.
pub fn tools_python() -> Result<PathBuf> {
    let (venv, requirements) =
        (cache()?.join("venvs/tools"), root().join("tests/requirements/tools.txt"));
    let (python, stamp, wanted) =
        (venv.join("bin/python"), venv.join(".made-from"), fs::read(&requirements)?);
    if !python.exists() || fs::read(&stamp).ok().as_ref() != Some(&wanted) {
        if !Command::new("python3").args(["-c", "import ensurepip"]).succeeds() {
            machine::install(&["python3-venv"])?;
        }
        Command::new("python3").args(["-m", "venv", "--clear"]).arg(&venv).run()?;
        Command::new(&python)
            .args(["-m", "pip", "install", "--quiet", "-r"])
            .arg(requirements)
            .run()?;
        fs::write(stamp, wanted)?;
    }
    Ok(python)
}

pub fn provision() -> Result<Command> {
    let mut command = Command::new(tools_python()?);
    command.arg(root().join("xtask/provision.py")).arg(cache()?);
    Ok(command)
}
