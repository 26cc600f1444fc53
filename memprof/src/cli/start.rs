//! Parses a command line, sets up logging, and turns an error into an exit code.

use std::ffi::OsString;
use std::io::Write as _;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use log::LevelFilter;

pub fn start<T: Parser>(
    arguments: Vec<OsString>,
    is_verbose: fn(&T) -> bool,
    run: fn(T) -> Result<ExitCode>,
) -> ExitCode {
    let cli = match T::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            // clap would exit with 2, which here means a memory risk.
            return if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    start_logging(is_verbose(&cli));
    run(cli).unwrap_or_else(|error| {
        log::error!("{error:#}");
        ExitCode::FAILURE
    })
}

fn start_logging(verbose: bool) {
    env_logger::Builder::new()
        .filter_level(if verbose { LevelFilter::Debug } else { LevelFilter::Off })
        .filter_module("aya_obj", LevelFilter::Off)
        .filter_module("aya::", LevelFilter::Off)
        .filter_module("memprof", if verbose { LevelFilter::Debug } else { LevelFilter::Info })
        .format(|out, record| {
            let prefix = match record.level() {
                log::Level::Error => "memprof: error: ",
                log::Level::Warn => "memprof: warning: ",
                log::Level::Info => "",
                log::Level::Debug | log::Level::Trace => "memprof: ",
            };
            // Messages quote paths and names from traced processes.
            let lines: Vec<_> =
                record.args().to_string().lines().map(crate::view::format::plain).collect();
            writeln!(out, "{prefix}{}", lines.join("\n"))
        })
        .init();
}
