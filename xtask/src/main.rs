//! `cargo xtask`: each task sets up what it needs, in a cache outside the checkout.

mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod gpu_check;
mod lint;
mod machine;
mod test;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Builds, tests and demonstrates memprof")]
enum Task {
    /// Trace a small leaking program and print the report
    Demo,
    /// Fetch what the tests need and run them
    Test {
        /// Add the slow tests
        #[arg(long)]
        full: bool,
        /// Run only the end-to-end tests, with these arguments for pytest
        #[arg(last = true)]
        pytest: Vec<String>,
    },
    /// Measure memprof against its targets, and beside its peers
    Bench {
        /// Only these: step, attach, throughput, eight, agent, recordings
        names: Vec<String>,
    },
    /// Build the wheel and the tarball
    Dist,
    /// Pack one script that checks memprof on a real GPU
    GpuCheck,
    /// Fuzz the parsers
    Fuzz {
        #[arg(long, default_value_t = 600)]
        seconds: u32,
    },
    /// Run rustfmt, clippy, ruff and mypy
    Lint,
    /// Build the kernel programs into memprof/ebpf
    BuildEbpf {
        /// Change nothing, and fail if the committed object is stale
        #[arg(long)]
        check: bool,
    },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo => demo::run(),
        Task::Test { full, pytest } => test::run(full, &pytest),
        Task::Bench { names } => test::bench(&names),
        Task::Dist => dist::build().map(drop),
        Task::GpuCheck => gpu_check::pack().map(drop),
        Task::Fuzz { seconds } => fuzz::run(seconds),
        Task::Lint => lint::run(),
        Task::BuildEbpf { check } => ebpf::build(check),
    };
    if let Err(error) = outcome {
        eprintln!("xtask: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
