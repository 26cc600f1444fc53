//! What the three small commands share. Each becomes the `memprof` beside it, under its own name.

use std::process::ExitCode;

#[cfg(target_os = "linux")]
pub fn launch(name: &str) -> ExitCode {
    use std::os::unix::process::CommandExt as _;
    use std::process::Command;

    let beside = std::env::current_exe().map(|path| path.with_file_name("memprof"));
    let engine = beside.ok().filter(|path| path.is_file()).unwrap_or("memprof".into());
    let error = Command::new(engine).arg0(name).args(std::env::args_os().skip(1)).exec();
    eprintln!("{name}: error: cannot run memprof: {error}. Install it beside {name}, or on PATH");
    ExitCode::FAILURE
}

#[cfg(not(target_os = "linux"))]
pub fn launch(name: &str) -> ExitCode {
    eprintln!(
        "{name}: error: this command needs Linux. To read its files here, use `memprof analyze FILE`"
    );
    ExitCode::FAILURE
}
