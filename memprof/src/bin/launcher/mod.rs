//! What the three small commands share. Each becomes the `memprof` beside it, under its own name.

use std::os::unix::process::CommandExt as _;
use std::process::{Command, ExitCode};

pub fn launch(name: &str) -> ExitCode {
    let beside = std::env::current_exe().map(|path| path.with_file_name("memprof"));
    let engine = beside.ok().filter(|path| path.is_file()).unwrap_or("memprof".into());
    let error = Command::new(engine).arg0(name).args(std::env::args_os().skip(1)).exec();
    eprintln!("{name}: error: cannot run memprof: {error}. Install it beside {name}, or on PATH");
    ExitCode::FAILURE
}
