//! Checks the file commands for macOS, and builds them for Windows. A warning fails either.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::machine::{self, CommandExt as _};
use crate::workspace;

const MACOS: &str = "aarch64-apple-darwin";
const WINDOWS: &str = "x86_64-pc-windows-gnu";
const PROGRAMS: [&str; 2] = ["memprof.exe", "gpumemprof.exe"];

/// Where the Windows programs go.
pub fn directory() -> PathBuf {
    workspace::target().join("laptops")
}

pub fn build() -> Result<()> {
    machine::install(&["gcc-mingw-w64-x86-64-win32", "wine", "wine64"])?;
    check_macos()?;
    build_windows()
}

/// The C of SQLite and zstd needs Apple's SDK. A check links nothing, so it can do without them.
fn check_macos() -> Result<()> {
    cargo("check", MACOS)?
        .env("LIBSQLITE3_SYS_USE_PKG_CONFIG", "1")
        .env("SQLITE3_LIB_DIR", directory())
        .args(["--config", &format!("target.{MACOS}.zstd.rustc-link-lib = ['zstd']")])
        .run()
}

fn build_windows() -> Result<()> {
    let built = directory().join("build").join(WINDOWS).join("debug");
    build_startup_objects(&built.join("deps"))?;
    cargo("build", WINDOWS)?.run()?;
    for program in PROGRAMS {
        fs::copy(built.join(program), directory().join(program))?;
    }
    eprintln!("Wrote {}", directory().join(PROGRAMS[0]).display());
    Ok(())
}

/// rustc links these two into every MinGW program, and `-Z build-std` does not build them.
fn build_startup_objects(into: &Path) -> Result<()> {
    fs::create_dir_all(into)?;
    for name in ["rsbegin", "rsend"] {
        Command::new("rustc")
            .env("RUSTC_BOOTSTRAP", "1")
            .args(["--target", WINDOWS, "--emit=obj", "--cap-lints=allow", "--out-dir"])
            .arg(into)
            .arg(workspace::std_source()?.join(format!("rtstartup/{name}.rs")))
            .run()?;
    }
    Ok(())
}

/// Returns a cargo command that builds the standard library too, so no target has to be installed.
fn cargo(subcommand: &str, target: &str) -> Result<Command> {
    let mut cargo = workspace::cargo();
    cargo.args([subcommand, "--locked", "--package", "memprof", "--bins", "-Zbuild-std"]);
    // A directory of its own, as build scripts run again whenever `RUSTC_BOOTSTRAP` changes.
    cargo.args(["--target", target, "--target-dir"]).arg(directory().join("build"));
    cargo
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", workspace::std_source()?)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Dwarnings")
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .env("CARGO_INCREMENTAL", "0");
    Ok(cargo)
}
