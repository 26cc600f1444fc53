//! Builds the kernel programs. The tools are pinned, so that the code comes out the same anywhere.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use object::{Object as _, ObjectSection as _, ObjectSymbol as _};

use crate::machine::{self, CommandExt as _};
use crate::workspace;

const RUST_VERSION: &str = "1.95.0";
const LINKER_VERSION: &str = "0.13.0";
const TARGET: &str = "bpfel-unknown-none";
const OBJECT: &str = "memprof/ebpf/memprof.bpf.o";

pub fn build(check: bool) -> Result<()> {
    cargo("build")?.run()?;
    let built = fs::read(workspace::target().join(TARGET).join("ebpf/memprof-ebpf"))?;
    let committed = workspace::root().join(OBJECT);
    if fs::read(&committed).is_ok_and(|committed| meaning(&committed) == meaning(&built)) {
        eprintln!("{OBJECT} is up to date");
        return Ok(());
    }
    ensure!(!check, "{OBJECT} is stale. Run `cargo xtask build-ebpf` and commit the result");
    fs::write(committed, built)?;
    eprintln!("Wrote {OBJECT}");
    Ok(())
}

/// An object's sections and symbols, without the names that the compiler makes up: those hold a
/// hash of where the toolchain and the dependencies lie on this machine.
fn meaning(bytes: &[u8]) -> Option<impl PartialEq + '_> {
    let file = object::File::parse(bytes).ok()?;
    let sections: Vec<_> = file
        .sections()
        .filter(|section| !matches!(section.name(), Ok(".symtab" | ".strtab")))
        .map(|section| (section.name(), section.data()))
        .collect();
    let is_given = |name: &&str| !name.starts_with("_R") && !name.starts_with("anon.");
    let symbols: Vec<_> = file
        .symbols()
        .map(|s| (s.name().ok().filter(is_given), s.section(), s.address(), s.size()))
        .collect();
    Some((sections, symbols))
}

/// A cargo command for the kernel programs' crate.
pub fn cargo(subcommand: &str) -> Result<Command> {
    let mut cargo = workspace::cargo();
    if Command::new("rustc").arg("--version").read()?.split(' ').nth(1) == Some(RUST_VERSION) {
        // Cargo's way to be shown a standard library that rustup did not install.
        cargo.envs(fetch_rust_source()?.map(|source| ("__CARGO_TESTS_ONLY_SRC_ROOT", source)));
    } else {
        let components = ["--profile", "minimal", "--component", "rust-src,clippy"];
        Command::new("rustup")
            .args(["toolchain", "install", RUST_VERSION])
            .args(components)
            .run()?;
        cargo = Command::new("rustup");
        cargo.args(["run", RUST_VERSION, "cargo"]).current_dir(workspace::root());
    }
    cargo.env("PATH", path_with(&install_linker()?)?);
    // The target has no prebuilt `core`, and building it is a nightly feature.
    cargo
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", "--cfg=bpf_target_arch=\"x86_64\"");
    cargo.args([
        subcommand,
        "--locked",
        "--package",
        "memprof-ebpf",
        "--profile",
        "ebpf",
        "--target",
        TARGET,
        "-Zbuild-std=core",
    ]);
    Ok(cargo)
}

/// `None` if the toolchain has it. conda-forge's copy needs no change to the toolchain.
fn fetch_rust_source() -> Result<Option<PathBuf>> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    if Path::new(&Command::new("rustc").args(["--print", "sysroot"]).read()?).join(LIBRARY).is_dir()
    {
        return Ok(None);
    }
    workspace::provision()?.args(["--rust-src", RUST_VERSION]).run()?;
    Ok(Some(workspace::cache()?.join("rust-src").join(LIBRARY)))
}

/// Returns the folder that holds it.
fn install_linker() -> Result<PathBuf> {
    let root = workspace::cache()?.join(format!("bpf-linker-{LINKER_VERSION}"));
    if !Command::new(root.join("bin/bpf-linker")).arg("--version").succeeds() {
        machine::install(&["llvm-22-dev", "libpolly-22-dev"])?;
        let mut cargo = workspace::cargo();
        cargo
            .env("PATH", path_with(Path::new("/usr/lib/llvm-22/bin"))?)
            .env_remove("CARGO_TARGET_DIR");
        cargo
            .args([
                "install",
                "bpf-linker",
                "--version",
                LINKER_VERSION,
                "--locked",
                "--force",
                "--root",
            ])
            .arg(&root);
        cargo.args(["--no-default-features", "--features", "llvm-22"]).run()?;
    }
    Ok(root.join("bin"))
}

fn path_with(folder: &Path) -> Result<OsString> {
    let path = env::var_os("PATH").unwrap_or_default();
    Ok(env::join_paths([folder.to_owned()].into_iter().chain(env::split_paths(&path)))?)
}
