use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::machine::{self, CommandExt as _};
use crate::manylinux::Cpu;
use crate::{dist, gpu_check, laptops, workspace};

const PACKAGES: &[&str] = &[
    "bindfs",
    "busybox-static",
    "chromium",
    "chromium-driver",
    "cpio",
    "g++",
    "gdb",
    "golang-go",
    "libamdhip64-5",
    "libjemalloc2",
    "prometheus",
    "python3",
    "qemu-system-x86",
    "runsc",
    "squashfs-tools",
    "squashfuse",
    "sudo",
    "systemd",
    "tmux",
];
/// What the slow tests need too.
const FULL_PACKAGES: &[&str] =
    &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-system-arm"];
const UNIT_TESTS: &str = "tests/unit";
const PYTEST: [&str; 4] = ["-m", "pytest", "-p", "no:cacheprovider"];

pub fn run(full: bool, pytest_arguments: &[String]) -> Result<()> {
    if pytest_arguments.iter().any(|argument| Path::new(argument).starts_with(UNIT_TESTS)) {
        return unit_pytest()?.args(pytest_arguments).run();
    }
    if pytest_arguments.is_empty() {
        workspace::cargo().args(["test", "--locked"]).run()?;
        unit_pytest()?.arg(UNIT_TESTS).run()?;
    }
    e2e_pytest(full)?.args(pytest_arguments).run()
}

pub fn bench(names: &[String]) -> Result<()> {
    machine::install(&["bpftool", "bpftrace", "time"])?;
    env_as_root(false)?.arg(workspace::tools_python()?).args(["-m", "bench"]).args(names).run()
}

/// The Python unit tests run as the current user, and need no build.
fn unit_pytest() -> Result<Command> {
    let mut pytest = Command::new(workspace::tools_python()?);
    pytest.args(PYTEST).current_dir(workspace::root());
    Ok(pytest)
}

fn e2e_pytest(full: bool) -> Result<Command> {
    let mut pytest = env_as_root(full)?;
    pytest.arg(workspace::tools_python()?).args(PYTEST);
    if !full {
        pytest.args(["-m", "not full"]);
    }
    Ok(pytest)
}

/// Downloads and builds what `tests/support` needs. Returns an `env` command that sets their
/// paths: add the program to run as root.
fn env_as_root(full: bool) -> Result<Command> {
    machine::install(PACKAGES)?;
    workspace::provision()?.args(full.then_some("--full")).run()?;
    let cache = workspace::cache()?;
    let torch_python = cache.join("venvs/torch/bin/python");
    let sysroot = PathBuf::from(Command::new("rustc").args(["--print", "sysroot"]).read()?);
    let pyenv = env::var_os("PYENV_ROOT")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".pyenv")));
    let installed = workspace::target().join("installed");
    let cpus: &[Cpu] = if full { &[Cpu::X86_64, Cpu::Aarch64] } else { &[Cpu::NATIVE] };
    if full {
        machine::install(FULL_PACKAGES)?;
        install_last_commit(&installed)?;
        laptops::build()?;
    }
    let paths = [
        ("MEMPROF_TEST_INSTALLED", installed),
        ("MEMPROF_TEST_LAPTOPS", laptops::directory()),
        ("MEMPROF_TEST_BINARY", workspace::build_memprof()?),
        ("MEMPROF_TEST_EXAMPLES", workspace::build_examples()?),
        ("MEMPROF_TEST_SIMULATOR", workspace::build_simulator("gpusim", None)?),
        (
            "MEMPROF_TEST_TORCH_SIMULATOR",
            workspace::build_simulator("gpusim-torch", Some(&torch_python))?,
        ),
        ("MEMPROF_TEST_CACHE", cache),
        ("MEMPROF_TEST_DIST", dist::build(cpus)?),
        ("MEMPROF_TEST_GPU_CHECK", gpu_check::pack()?),
        ("MEMPROF_TEST_RUSTC", sysroot.join("bin/rustc")),
        ("MEMPROF_TEST_PYENV", pyenv.unwrap_or_default()),
        ("PYTHONPATH", workspace::root().join("tests")),
    ];

    let mut command = machine::as_root();
    command.args(paths.map(|(name, path)| format!("{name}={}", path.display())));
    // Root must leave nothing in the checkout that its owner cannot delete.
    command.arg("PYTHONDONTWRITEBYTECODE=1").current_dir(workspace::root());
    Ok(command)
}

/// Cargo takes any earlier build of these packages for that of a git source, so they are cleaned.
fn install_last_commit(prefix: &Path) -> Result<()> {
    let (source, target) =
        (format!("file://{}", workspace::root().display()), prefix.join("build"));
    workspace::cargo()
        .args(["clean", "--release", "-p", "memprof", "-p", "memprof-common", "--target-dir"])
        .arg(&target)
        .run()?;
    workspace::cargo()
        .args(["install", "--locked", "--git", &source, "memprof", "--root"])
        .args([prefix, "--target-dir".as_ref(), &target])
        .run()
}
