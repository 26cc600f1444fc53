//! `cargo xtask`: each task sets up what it needs, in a cache outside the checkout.

mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod gpu_check;
mod laptops;
mod lint;
mod machine;
mod manylinux;
mod test;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

use crate::manylinux::Cpu;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Builds, tests and demonstrates memprof")]
enum Task {
    /// Trace a small leaking program and print the report
    Demo,
    /// Download the test dependencies, then run the Rust, Python unit and end-to-end tests
    Test {
        /// Also run the slow tests
        #[arg(long)]
        full: bool,
        /// Arguments for pytest. Only the end-to-end tests then run, or only the Python unit tests
        /// if an argument is a path in tests/unit
        #[arg(last = true)]
        pytest: Vec<String>,
    },
    /// Benchmark memprof's overhead and throughput against its targets and other profilers
    Bench {
        /// Benchmarks to run (default: all): run, spawn, step, attach, throughput, eight, agent,
        /// recordings, heap, growth, replay, snapshot
        names: Vec<String>,
    },
    /// Build the wheels and the tarballs, which run on glibc 2.28 or later
    Dist {
        /// The CPUs to build for
        #[arg(long, value_delimiter = ',', default_value = "x86_64,aarch64")]
        cpu: Vec<Cpu>,
    },
    /// Compile memprof for macOS, and build it for Windows
    Laptops,
    /// Pack one script that checks memprof on a real GPU
    GpuCheck,
    /// Fuzz the parsers
    Fuzz {
        /// How long to fuzz, in seconds
        #[arg(long, default_value_t = 600)]
        seconds: u32,
    },
    /// Run rustfmt, clippy, ruff and mypy
    Lint,
    /// Build the eBPF programs into memprof/ebpf
    BuildEbpf {
        /// Write nothing, and fail if the committed eBPF object is out of date
        #[arg(long)]
        check: bool,
    },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo => demo::run(),
        Task::Test { full, pytest } => test::run(full, &pytest),
        Task::Bench { names } => test::bench(&names),
        Task::Dist { cpu } => dist::build(&cpu).map(drop),
        Task::Laptops => laptops::build(),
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
