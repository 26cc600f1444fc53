//! Builds the preloaded library, which the program carries inside it.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

/// The platforms that have a library.
const TARGETS: [&str; 2] = ["aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"];
/// A directory with another glibc to link to. `cargo xtask dist` gives an old one.
const SYSROOT: &str = "MEMPROF_SYSROOT";

fn main() -> Result<(), Box<dyn Error>> {
    for input in ["../memprof-common", "../memprof-preload"] {
        println!("cargo::rerun-if-changed={input}");
    }
    println!("cargo::rerun-if-env-changed={SYSROOT}");
    let link_flags = env::var(SYSROOT).map_or(Vec::new(), |it| link_flags(&it).into());
    link_flags.iter().for_each(|flag| println!("cargo::rustc-link-arg={flag}"));

    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    let library = out.join("libmemprof.so");
    if !TARGETS.contains(&target.as_str()) {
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
    let flags: Vec<_> = link_flags.iter().map(|flag| format!("-Clink-arg={flag}")).collect();
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    // Where the standard library is built from source, this one needs only `core`.
    if env::var_os("CARGO_UNSTABLE_BUILD_STD").is_some() {
        cargo.env("CARGO_UNSTABLE_BUILD_STD", "core");
    }
    cargo.env("CARGO_TARGET_DIR", &out).env("CARGO_BUILD_BUILD_DIR", &out);
    if !cargo.status()?.success() {
        return Err("cannot build memprof-preload".into());
    }
    std::fs::copy(out.join(target).join("preload/libmemprof_preload.so"), library)?;
    Ok(())
}

/// Without `-B`, the compiler would find its own glibc first. Its libgcc_s needs that glibc, but a
/// user's does not.
fn link_flags(sysroot: &str) -> [String; 3] {
    let undefined = "-Wl,--allow-shlib-undefined".into();
    [format!("--sysroot={sysroot}"), format!("-B{sysroot}/usr/lib64"), undefined]
}
