use anyhow::Result;

use crate::machine::{self, CommandExt as _};
use crate::workspace;

const PACKAGES: &[&str] =
    &["busybox-static", "cpio", "g++", "libamdhip64-5", "python3", "qemu-system-x86", "sudo"];

pub fn run(full: bool, pytest_arguments: &[String]) -> Result<()> {
    if pytest_arguments.is_empty() {
        workspace::cargo().args(["test", "--locked"]).run()?;
    }
    machine::install(PACKAGES)?;
    workspace::provision()?.args(full.then_some("--full")).run()?;
    let cache = workspace::cache()?;
    let paths = [
        ("MEMPROF_TEST_BINARY", workspace::build_memprof()?),
        ("MEMPROF_TEST_SIMULATOR", workspace::build_simulator("gpusim", None)?),
        (
            "MEMPROF_TEST_TORCH_SIMULATOR",
            workspace::build_simulator(
                "gpusim-torch",
                Some(&cache.join("venvs/torch/bin/python")),
            )?,
        ),
        ("MEMPROF_TEST_CACHE", cache),
    ];

    let mut pytest = machine::as_root();
    pytest.args(paths.map(|(name, path)| format!("{name}={}", path.display())));
    // Root must leave nothing in the checkout that its owner cannot delete.
    pytest.arg("PYTHONDONTWRITEBYTECODE=1").arg(workspace::tools_python()?).args([
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
    ]);
    if !full {
        pytest.args(["-m", "not full"]);
    }
    pytest.args(pytest_arguments).current_dir(workspace::root()).run()
}
