use std::fs;

use anyhow::Result;

use crate::machine::CommandExt as _;
use crate::workspace;

/// The generated corpus stays in the cache, and crashing inputs go to `fuzz/artifacts`.
pub fn run(seconds: u32) -> Result<()> {
    let (cache, root) = (workspace::cache()?.join("fuzz"), workspace::root());
    let install = ["install", "cargo-fuzz", "--version", "^0.13", "--locked", "--debug", "--root"];
    workspace::cargo().args(install).arg(&cache).run()?;
    fs::create_dir_all(cache.join("corpus"))?;
    fs::copy(root.join("Cargo.lock"), root.join("fuzz/Cargo.lock"))?;
    std::process::Command::new(cache.join("bin/cargo-fuzz"))
        // A sanitizer needs a nightly compiler, and these parsers have no unsafe code.
        .args(["run", "--sanitizer", "none", "--codegen-units", "16", "--target-dir"])
        .args([cache.join("target"), "parsers".into(), cache.join("corpus"), "fuzz/corpus".into()])
        .args(["--", "-timeout=10", "-max_len=16384", &format!("-max_total_time={seconds}")])
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1")
        .current_dir(root)
        .run()
}
