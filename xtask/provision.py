"""Fetches what the tests and the eBPF build need into the cache. `cargo xtask` runs this.

Each item is a directory with a stamp file that lists its inputs, so it is downloaded only once.
"""

import argparse
import asyncio
import fnmatch
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import rattler

REQUIREMENTS = Path(__file__).resolve().parent.parent / "tests" / "requirements"
PYTHON_VERSIONS = ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
OLDER_TORCH_VERSIONS = ["2.1.2", "2.6.0", "2.11.0"]
# CPU builds, one for each CPython that the `torch` environment does not have.
CPU_TORCH_VERSIONS = {
    "3.9": "2.1.2",
    "3.10": "2.4.1",
    "3.12": "2.6.0",
    "3.13": "2.8.0",
    "3.14": "2.10.0",
}
# conda-forge has no PyTorch for this CPython, and PyPI only the CUDA build.
NEWEST_PYTHON = "3.15"
NEWEST_PYTHON_PACKAGES = ["numpy>=2,<3", "filelock", "sympy", "typing-extensions"]
JAX_PLUGIN_VERSIONS = ["0.4.35", "0.12.1"]
CUDA_DRIVER = "cuda-compat-impl=595.45.04"
OLDEST_GLIBC = "2.28"
KERNEL_SERIES = ["6.1", "6.12"]
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
AARCH64_PLATFORM = "manylinux_2_28_aarch64"
AARCH64_PACKAGES = ["busybox-static", "libstdc++6", "python3"]
# The last PyTorch whose aarch64 wheel on PyPI is the CPU build.
AARCH64_WHEELS = ["torch==2.10.0", "typing-extensions==4.15.0"]
AARCH64_CUDA_TORCH = "torch==2.16.0"
LIGHTNING_PACKAGES = ["lightning==2.6.6", "lightning-utilities==0.15.3", "torchmetrics==1.9.0"]
LEGACY_PACKAGES = ["gpu-memory-profiler==0.2.2", "psutil==7.0.0"]


def provide(directory: Path, recipe: str, make: Callable[[Path], None]) -> None:
    stamp = directory / ".made-from"
    if stamp.is_file() and stamp.read_text() == recipe:
        return
    print(f"Fetching {directory}", file=sys.stderr, flush=True)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    make(directory)
    stamp.write_text(recipe)


def run(*command: object, cwd: object = None) -> None:
    subprocess.run([str(argument) for argument in command], check=True, cwd=str(cwd or "."))


def venv(cache: Path, name: str) -> None:
    requirements = REQUIREMENTS / f"{name}.txt"

    def make(directory: Path) -> None:
        run(sys.executable, "-m", "venv", directory)
        run(
            directory / "bin/python",
            "-m",
            "pip",
            "install",
            "-q",
            "--no-cache-dir",
            "-r",
            requirements,
        )

    provide(cache / "venvs" / name, requirements.read_text(), make)


def conda(directory: Path, *packages: str, with_dependencies: bool = True) -> None:
    async def install(prefix: Path) -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
        if not with_dependencies:
            records = [r for r in records if packages[0].startswith(f"{r.name.normalized}=")]
        await rattler.install(records, target_prefix=prefix, show_progress=False)

    provide(directory, ", ".join(packages), lambda prefix: asyncio.run(install(prefix)))


def from_wheel(
    directory: Path, package: str, python: str, patterns: list[str], platform: str = ""
) -> None:
    """Extracts only the matching libraries, since a whole wheel takes gigabytes."""

    def make(directory: Path) -> None:
        with tempfile.TemporaryDirectory(dir=directory) as downloads:
            only_this = ["--no-deps", "--no-cache-dir", "--only-binary", ":all:"]
            pip = [sys.executable, "-m", "pip", "download", "-q", "--python-version", python]
            only_this += ["--platform", platform] if platform else []
            run(*pip, *only_this, "--dest", downloads, package)
            with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
                for name in wheel.namelist():
                    if any(fnmatch.fnmatch(Path(name).name, pattern) for pattern in patterns):
                        (directory / Path(name).name).write_bytes(wheel.read(name))

    provide(directory, f"{package} {patterns}", make)


def torch_for_newest_python(cache: Path) -> None:
    """The `torch` environment's PyTorch, whose gigabytes of CUDA libraries it shares."""
    (torch,) = re.findall(r"^torch==.*", (REQUIREMENTS / "torch.txt").read_text(), re.MULTILINE)
    (cuda,) = cache.resolve().glob("venvs/torch/lib/*/site-packages/nvidia")

    def make(directory: Path) -> None:
        run(cache / "pythons" / NEWEST_PYTHON / "bin/python", "-m", "venv", directory)
        pip = [directory / "bin/python", "-m", "pip", "install", "-q", "--no-cache-dir"]
        run(*pip, "--only-binary", ":all:", *NEWEST_PYTHON_PACKAGES)
        run(*pip, "--no-deps", torch)
        (directory / f"lib/python{NEWEST_PYTHON}/site-packages/nvidia").symlink_to(cuda)

    recipe = f"{torch} {NEWEST_PYTHON_PACKAGES} {cuda}"
    provide(cache / "venvs" / f"torch-{NEWEST_PYTHON}", recipe, make)


def without_dependencies(directory: Path, packages: list[str]) -> None:
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", *packages]
    provide(directory, str(packages), lambda directory: run(*pip, "--target", directory))


def beside_torch(cache: Path, name: str) -> None:
    """transformers imports what it finds, so these stay out of its environment."""
    lines = (REQUIREMENTS / f"{name}.txt").read_text().splitlines()
    packages = [line for line in lines if not line.startswith("#")]
    without_dependencies(cache / "libraries" / name, packages)


class Apt:
    """The machine's Debian sources, for any architecture. It changes nothing outside `home`."""

    def __init__(self, home: Path, architecture: str, suite: str = "") -> None:
        """With `suite`, it reads that release of Debian from the same mirror."""
        self.archives = home / "archives"
        for directory in [home / "lists", self.archives]:
            (directory / "partial").mkdir(parents=True)
        (home / "status").touch()
        settings: dict[str, object] = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Sandbox::User": "root",
            "Dir::Cache": home,
            "Dir::State::Lists": home / "lists",
            "Dir::State::Status": home / "status",
        }
        if suite:
            query = ["--no-release-info", "--format", "$(REPO_URI)", "Release: bookworm"]
            mirrors = subprocess.check_output(["apt-get", "indextargets", *query], text=True)
            lines = {f"deb [signed-by={KEYRING}] {it} {suite} main\n" for it in mirrors.split()}
            (home / "sources.list").write_text("".join(lines))
            settings |= {
                "Dir::Etc::SourceList": home / "sources.list",
                "Dir::Etc::SourceParts": "-",
            }
        self.options = [f"-o{name}={value}" for name, value in settings.items()]
        # The other sources may be enough if one is unreachable.
        subprocess.run(["apt-get", "-qq", *self.options, "update"], check=False)

    def newest(self, pattern: str) -> str:
        search = ["apt-cache", *self.options, "search", "--names-only", pattern]
        lines = subprocess.check_output(search, text=True).splitlines()
        if not lines:
            sys.exit(f"apt has no package that matches {pattern}. These tests are for Debian 12.")
        names = [line.split()[0] for line in lines]
        return max(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])

    def extract(self, into: Path, packages: list[str], with_dependencies: bool) -> None:
        install = ["install", "--download-only", "--no-install-recommends"]
        verb = install if with_dependencies else ["download"]
        run("apt-get", "-qq", *self.options, *verb, *packages, cwd=self.archives)
        for package in self.archives.glob("*.deb"):
            run("dpkg-deb", "--extract", package, into)


def debian_kernel(
    directory: Path, series: str, flavor: str = "cloud-amd64", suite: str = ""
) -> None:
    def make(directory: Path) -> None:
        with tempfile.TemporaryDirectory(dir=directory) as name:
            scratch = Path(name)
            apt = Apt(scratch, "arm64" if "arm64" in flavor else "amd64", suite)
            image = apt.newest(rf"^linux-image-{re.escape(series)}\.[0-9.deb+-]*-{flavor}$")
            apt.extract(scratch, [image], with_dependencies=False)
            shutil.copy(next(scratch.glob("boot/vmlinuz-*")), directory / "vmlinuz")

    provide(directory, series, make)


def aarch64_machine(cache: Path) -> None:
    """A kernel whose pages are not 4 KiB, and a root with Python and PyTorch's CPU build."""

    def make_root(root: Path) -> None:
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            Apt(Path(scratch), "arm64").extract(root, AARCH64_PACKAGES, with_dependencies=True)
        python = (root / "usr/bin/python3").resolve().name.removeprefix("python")
        site = root / "usr/lib/python3/dist-packages"
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-cache-dir", "--no-compile"]
        platform = ["--platform", AARCH64_PLATFORM, "--python-version", python]
        run(*pip, *platform, "--no-deps", "--target", site, *AARCH64_WHEELS)
        for unused in [root / "usr/share", site / "torch/include", site / "torch/test"]:
            shutil.rmtree(unused)
        # An emulated CPU would take minutes to compile these. A few files are for other versions.
        compile_all = ["-m", "compileall", "-qq", "--invalidation-mode", "unchecked-hash"]
        subprocess.run(["/usr/bin/python3", *compile_all, root / "usr/lib"], check=False)

    debian_kernel(cache / "kernels/aarch64", KERNEL_SERIES[-1], "arm64-16k")
    provide(cache / "aarch64-root", f"{AARCH64_PACKAGES} {AARCH64_WHEELS}", make_root)
    directory = cache / "libraries/torch-aarch64"
    from_wheel(directory, AARCH64_CUDA_TORCH, "3.11", ["libc10*.so"], AARCH64_PLATFORM)


def sysroot(cache: Path, cpu: str) -> None:
    """The headers and libraries of the oldest glibc that the packages run on."""
    platform = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[cpu]
    conda(cache / "sysroots" / cpu, f"sysroot_{platform}={OLDEST_GLIBC}")


def for_tests(cache: Path, full: bool) -> None:
    venv(cache, "torch")
    venv(cache, "tensorflow")
    for version in PYTHON_VERSIONS:
        conda(cache / "pythons" / version, f"python={version}")
    conda(cache / "pythons" / "3.14t", "python 3.14.* *_cp314t")
    for python, torch in CPU_TORCH_VERSIONS.items():
        packages = [f"python={python}", f"pytorch =={torch} cpu_generic*", "numpy", "packaging"]
        conda(cache / "cpu-torch" / python, *packages)
    for version in OLDER_TORCH_VERSIONS:
        from_wheel(
            cache / "libraries" / f"torch-{version}", f"torch=={version}", "3.11", ["libc10*.so"]
        )
    conda(cache / "libraries/cuda-driver", CUDA_DRIVER, with_dependencies=False)
    for series in KERNEL_SERIES:
        debian_kernel(cache / "kernels" / series, series)
    without_dependencies(cache / "libraries/gpu-memory-profiler", LEGACY_PACKAGES)
    # peft and transformers import this wherever they find it, so it stays out of their environment.
    without_dependencies(cache / "libraries/bitsandbytes", ["bitsandbytes==0.51.0"])
    without_dependencies(cache / "libraries/lightning", LIGHTNING_PACKAGES)
    beside_torch(cache, "integrations")
    for version in JAX_PLUGIN_VERSIONS if full else []:
        directory = cache / "libraries" / f"jax-{version}"
        from_wheel(directory, f"jax-cuda12-pjrt=={version}", "3.12", ["xla_cuda_plugin.so"])
    if full:
        conda(cache / "apptainer", "apptainer=1.4.5")
        venv(cache, "kubernetes")
        beside_torch(cache, "trackers")
        torch_for_newest_python(cache)
        aarch64_machine(cache)
        debian_kernel(cache / "kernels/5.10", "5.10", suite="bullseye")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--full", action="store_true", help="also fetch what the slow tests need")
    parser.add_argument("--rust-src", metavar="VERSION", help="fetch only this Rust's source")
    parser.add_argument("--sysroot", metavar="CPU", help="fetch only the old glibc for this CPU")
    arguments = parser.parse_args()
    if arguments.rust_src:
        package = f"rust-src={arguments.rust_src}"
        conda(arguments.cache / "rust-src", package, with_dependencies=False)
    elif arguments.sysroot:
        sysroot(arguments.cache, arguments.sysroot)
    else:
        for_tests(arguments.cache, arguments.full)


if __name__ == "__main__":
    main()
    # rattler's threads can crash an interpreter that is shutting down.
    sys.stdout.flush()
    os._exit(0)
