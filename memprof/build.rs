//! Builds the preloaded library, which the program carries inside it.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    for input in ["../memprof-common", "../memprof-preload"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    let library = out.join("libmemprof.so");
    if target != "x86_64-unknown-linux-gnu" {
        // An empty file says that this platform has no library.
        return Ok(std::fs::write(library, [])?);
    }
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args([
        "build",
        "--package",
        "memprof-preload",
        "--profile",
        "preload",
        "--target",
        &target,
    ]);
    // The library runs inside other programs, so no linter, sanitizer or CPU tuning applies to it.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env("CARGO_ENCODED_RUSTFLAGS", "");
    cargo.env("CARGO_TARGET_DIR", &out).env("CARGO_BUILD_BUILD_DIR", &out);
    if !cargo.status()?.success() {
        return Err("cannot build memprof-preload".into());
    }
    std::fs::copy(out.join(target).join("preload/libmemprof_preload.so"), library)?;
    Ok(())
}
