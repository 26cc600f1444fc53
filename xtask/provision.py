"""Fetches what the tests and the eBPF build need into the cache. `cargo xtask` runs this.

Each item is a folder with a stamp of what it was made from, so it is made once.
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
PYTHON_VERSIONS = ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"]
OLDER_TORCH_VERSIONS = ["2.1.2", "2.6.0", "2.11.0"]
JAX_PLUGIN_VERSIONS = ["0.4.35", "0.12.1"]
KERNEL_SERIES = ["6.1", "6.12"]
OLDER_TOOL = ["gpu-memory-profiler==0.2.2", "psutil==7.0.0"]


def provide(folder: Path, recipe: str, make: Callable[[Path], None]) -> None:
    stamp = folder / ".made-from"
    if stamp.is_file() and stamp.read_text() == recipe:
        return
    print(f"Fetching {folder}", file=sys.stderr, flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    make(folder)
    stamp.write_text(recipe)


def run(*command: object, cwd: object = None) -> None:
    subprocess.run([str(word) for word in command], check=True, cwd=str(cwd or "."))


def venv(cache: Path, name: str) -> None:
    requirements = REQUIREMENTS / f"{name}.txt"

    def make(folder: Path) -> None:
        run(sys.executable, "-m", "venv", folder)
        run(
            folder / "bin/python",
            "-m",
            "pip",
            "install",
            "-q",
            "--no-cache-dir",
            "-r",
            requirements,
        )

    provide(cache / "venvs" / name, requirements.read_text(), make)


def conda(folder: Path, package: str, with_dependencies: bool = True) -> None:
    async def install(prefix: Path) -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [package], virtual_packages=machine)
        if not with_dependencies:
            records = [r for r in records if package.startswith(f"{r.name.normalized}=")]
        await rattler.install(records, target_prefix=prefix, show_progress=False)

    provide(folder, package, lambda prefix: asyncio.run(install(prefix)))


def from_wheel(folder: Path, package: str, python: str, patterns: list[str]) -> None:
    """Keeps a few libraries of a wheel, and none of the gigabytes around them."""

    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as downloads:
            only_this = ["--no-deps", "--no-cache-dir", "--only-binary", ":all:"]
            pip = [sys.executable, "-m", "pip", "download", "-q", "--python-version", python]
            run(*pip, *only_this, "--dest", downloads, package)
            with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
                for name in wheel.namelist():
                    if any(fnmatch.fnmatch(Path(name).name, pattern) for pattern in patterns):
                        (folder / Path(name).name).write_bytes(wheel.read(name))

    provide(folder, f"{package} {patterns}", make)


def debian_kernel(folder: Path, series: str) -> None:
    def make(folder: Path) -> None:
        pattern = rf"^linux-image-{re.escape(series)}\.[0-9.deb+-]*-cloud-amd64$"
        search = ["apt-cache", "search", "--names-only", pattern]
        packages = [
            line.split()[0] for line in subprocess.check_output(search, text=True).splitlines()
        ]
        if not packages:
            sys.exit(
                f"apt knows no Linux {series} cloud image. It is in Debian 12; try apt-get update."
            )
        newest = max(
            packages, key=lambda name: [int(number) for number in re.findall(r"\d+", name)]
        )
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            run("apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", newest, cwd=scratch)
            run("dpkg-deb", "--extract", next(Path(scratch).glob("*.deb")), scratch)
            shutil.copy(next(Path(scratch).glob("boot/vmlinuz-*")), folder / "vmlinuz")

    provide(folder, series, make)


def for_tests(cache: Path, full: bool) -> None:
    venv(cache, "torch")
    venv(cache, "tensorflow")
    for version in PYTHON_VERSIONS:
        conda(cache / "pythons" / version, f"python={version}")
    conda(cache / "pythons" / "3.14t", "python 3.14.* *_cp314t")
    for version in OLDER_TORCH_VERSIONS:
        from_wheel(
            cache / "libraries" / f"torch-{version}", f"torch=={version}", "3.11", ["libc10*.so"]
        )
    for series in KERNEL_SERIES:
        debian_kernel(cache / "kernels" / series, series)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", *OLDER_TOOL]
    older_tool = cache / "libraries/gpu-memory-profiler"
    provide(older_tool, str(OLDER_TOOL), lambda folder: run(*pip, "--target", folder))
    for version in JAX_PLUGIN_VERSIONS if full else []:
        folder = cache / "libraries" / f"jax-{version}"
        from_wheel(folder, f"jax-cuda12-pjrt=={version}", "3.12", ["xla_cuda_plugin.so"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--full", action="store_true", help="also what only the full tier needs")
    parser.add_argument("--rust-src", metavar="VERSION", help="only the standard library's source")
    arguments = parser.parse_args()
    if arguments.rust_src:
        package = f"rust-src={arguments.rust_src}"
        conda(arguments.cache / "rust-src", package, with_dependencies=False)
    else:
        for_tests(arguments.cache, arguments.full)


if __name__ == "__main__":
    main()
    # rattler's threads can crash an interpreter that is shutting down.
    sys.stdout.flush()
    os._exit(0)
