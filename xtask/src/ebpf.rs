//! Builds the eBPF programs. The tool versions are pinned, so the code is the same on any machine.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::machine::{self, CommandExt as _};
use crate::workspace;

const RUST_VERSION: &str = "1.95.0";
const LINKER_VERSION: &str = "0.13.0";
const TARGET: &str = "bpfel-unknown-none";
const OBJECT: &str = "memprof/ebpf/memprof.bpf.o";
const ORIGIN: &str = "memprof/ebpf/memprof.bpf.origin";

/// The compiler's output varies with the checkout's path, so a check builds the programs but
/// compares the checksums of their inputs.
pub fn build(check: bool) -> Result<()> {
    cargo("build")?.run()?;
    let root = workspace::root();
    if check {
        ensure!(
            fs::read_to_string(root.join(ORIGIN)).ok() == Some(origin()?),
            "{OBJECT} is stale. Run `cargo xtask build-ebpf` and commit the result"
        );
        eprintln!("{OBJECT} is up to date");
        return Ok(());
    }
    let built = fs::read(workspace::target().join(TARGET).join("ebpf/memprof-ebpf"))?;
    fs::write(root.join(OBJECT), built)?;
    fs::write(root.join(ORIGIN), origin()?)?;
    eprintln!("Wrote {OBJECT}");
    Ok(())
}

/// Lists the versions of the tools and dependencies, and the checksums of the sources and object.
fn origin() -> Result<String> {
    let tree =
        "tree --locked --package memprof-ebpf --edges normal,no-proc-macro --prefix none --target";
    let tree = workspace::cargo().args(tree.split(' ')).arg(TARGET).read()?;
    let crates = tree.lines().filter_map(|line| line.split(" (").next());
    let crates = Vec::from_iter(BTreeSet::from_iter(crates)).join("\n");
    let sources = Command::new("find")
        .args(["memprof-common", "memprof-ebpf", "-name", "*.rs", "-o", "-name", "Cargo.toml"])
        .current_dir(workspace::root())
        .read()?;
    let sums = Command::new("sha256sum")
        .args(BTreeSet::from_iter(sources.lines().chain([OBJECT])))
        .current_dir(workspace::root())
        .read()?;
    Ok(format!("rustc {RUST_VERSION}\nbpf-linker {LINKER_VERSION}\n{crates}\n{sums}\n"))
}

/// Returns a cargo command for the eBPF crate.
pub fn cargo(subcommand: &str) -> Result<Command> {
    let mut cargo = workspace::cargo();
    if Command::new("rustc").arg("--version").read()?.split(' ').nth(1) == Some(RUST_VERSION) {
        // This variable points cargo at a standard library that rustup did not install.
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", workspace::std_source()?);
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

/// Returns the directory that holds `bpf-linker`.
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

fn path_with(dir: &Path) -> Result<OsString> {
    let path = env::var_os("PATH").unwrap_or_default();
    Ok(env::join_paths([dir.to_owned()].into_iter().chain(env::split_paths(&path)))?)
}
