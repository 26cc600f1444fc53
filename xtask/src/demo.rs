use std::process::Command;

use anyhow::Result;

use crate::machine::{self, CommandExt as _};
use crate::workspace;

pub fn run() -> Result<()> {
    if !machine::has_program("python3") {
        machine::install(&["python3"])?;
    }
    // The shipped build would need downloads that the demo does not.
    workspace::cargo().args(["build", "--release", "--locked", "--package", "memprof"]).run()?;
    let memprof = workspace::target().join("release/memprof");
    let has_gpu = Command::new("python3")
        .args(["-c", "import ctypes; exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"])
        .succeeds();
    let mut command = if has_gpu {
        Command::new(&memprof)
    } else {
        eprintln!(
            "No NVIDIA GPU was found, so the demo runs on a simulated one. The probes are real."
        );
        let mut simulator =
            Command::new(workspace::build_simulator("gpusim", None)?.join("gpusim"));
        simulator.arg(&memprof);
        simulator
    };
    if !machine::is_root() {
        eprintln!("Probes need root, so memprof will start its collector through sudo.");
    }
    let recording = workspace::target().join("demo.memprof");
    command.args(["run", "--sudo", "--force", "--output"]).arg(recording).args([
        "--",
        "python3",
        "examples/leak.py",
    ]);
    command.current_dir(workspace::root()).run()
}
