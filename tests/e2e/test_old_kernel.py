"""Debian's kernels in QEMU: older verifiers, Yama and, in 6.1, no uprobe_multi."""

import json
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from support import CACHE, CONTEXT, MEMPROF, PYTHON, SIMULATOR, TESTS, TORCH_DIR
from support.events import line_of
from support.lab import Trace, pick

DEMO = TESTS.parent / "examples/leak.py"
START = """\
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev
export LD_LIBRARY_PATH=/sim GPUSIM_LEDGER=/gpus
echo "KERNEL $(uname -r)"
"""
WITH_PROBES = """\
for disabled in "" uretprobe; do
    MEMPROF_DISABLE=$disabled memprof run -qfo /trace --level tensor -- sh -c "churn 50"
    echo "SUMMARY $(memprof analyze /trace --format json | tr -d '\\n')"
done
memprof run -qfo /trace -- /usr/bin/python3 -S /leak.py
echo "SUMMARY $(memprof analyze /trace --format json | tr -d '\\n')"
echo 1 > /proc/sys/kernel/yama/ptrace_scope
mkdir -p /tmp; chmod 1777 /tmp; rm /gpus; export GPUSIM_LEDGER=/tmp/gpus
echo "nobody:x:65534:65534::/tmp:/bin/sh" > /etc/passwd
su nobody -c "memprof run -qo /tmp/trace -- sh -c 'tensor_loop 50; /usr/bin/python3 -S /c10.py'"
echo "YAMA $(cat /proc/sys/kernel/yama/ptrace_scope)"
echo "SUMMARY $(memprof analyze /tmp/trace --format json | tr -d '\\n')"
"""
WITHOUT_PROBES = """\
memprof run --capture ebpf -- true
memprof run -qo /trace -- tensor_loop 50
echo "SUMMARY $(memprof analyze /trace --format json | tr -d '\\n')"
echo "LOADED $(memprof-without-cookies info --format json | tr -d '\\n')"
"""
# The eBPF instructions that call `bpf_get_attach_cookie`, of Linux 5.15, and `bpf_ktime_get_ns`.
GET_COOKIE, GET_TIME = [struct.pack("<BBhi", 0x85, 0, 0, helper) for helper in (174, 5)]


def install(root, file, place=None):
    """Copies a program or a library, and the system's libraries that it needs."""
    listing = subprocess.run(["ldd", file], capture_output=True, text=True).stdout
    needed = [word for word in listing.split() if word.startswith(("/lib", "/usr/lib"))]
    for source, target in [(file, place or file), *[(path, path) for path in needed]]:
        target = root / Path(target).relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)


def install_python(lab, root):
    """Debian's interpreter, with the modules that the demo imports."""
    listing = """import ctypes, os, sys
print(*[vars(module).get("__file__", "") for module in sys.modules.values()])"""
    for file in [PYTHON, *lab.call(PYTHON, "-S", "-c", listing).stdout.split()]:
        install(root, file)


def boot(lab, root, series, script):
    for directory in ["proc", "sys", "dev", "etc"]:
        (root / directory).mkdir()
    root.chmod(0o755)
    (root / "init").write_text(f"{START}{script}poweroff -f\n")
    (root / "init").chmod(0o755)
    lab.call("sh", "-c", f"cd {root} && find . | cpio --quiet -o -H newc > ../initramfs")
    machine = ["-m", "1G", "-smp", "2", "-cpu", "max", "-nic", "none", "-nographic", "-no-reboot"]
    kernel = ["-kernel", CACHE / f"kernels/{series}/vmlinuz", "-initrd", "initramfs"]
    return lab.call(
        "qemu-system-x86_64", *machine, *kernel, "-append", "console=ttyS0 quiet panic=-1"
    ).stdout


def summaries_in(console, label="SUMMARY"):
    lines = [line for line in console.splitlines() if line.startswith(f"{label} {{")]
    return [json.loads(line.removeprefix(label)) for line in lines]


@pytest.fixture
def root(lab):
    """The guest's files: memprof, the simulated GPU, and two native jobs."""
    root = lab.dir / "root"
    install(root, shutil.which("busybox"), "/bin/busybox")
    install(root, MEMPROF, "/bin/memprof")
    install(root, lab.compile("churn.c"), "/bin/churn")
    for library in ["libcuda.so.1", "libnvidia-ml.so.1"]:
        install(root, SIMULATOR / library, f"/sim/{library}")
    install(root, lab.compile_tensor_loop(), "/bin/tensor_loop")
    for library in lab.call("ldd", lab.dir / "tensor_loop").stdout.split():
        if library.startswith(str(TORCH_DIR)):
            install(root, library, f"/sim/{Path(library).name}")
    return root


@pytest.mark.parametrize("series", ["6.1", pytest.param("6.12", marks=pytest.mark.full)])
def test_every_program_loads_and_a_job_is_traced(lab, root, series):
    install_python(lab, root)
    shutil.copy(DEMO, root)
    (root / "c10.py").write_text("import ctypes\nctypes.CDLL('libc10.so')")
    console = boot(lab, root, series, WITH_PROBES)

    summaries = summaries_in(console)
    assert f"KERNEL {series}." in console and len(summaries) == 4, console
    *native, python, unprivileged = map(Trace, summaries)
    assert python.process()["sites"][0]["line"] == line_of(DEMO, "# The leak.")
    assert "YAMA 1" in console
    (job,) = [it for it in unprivileged.summary["processes"] if it["sites"]]
    assert unprivileged.device("cpu", job["pid"])["allocations"] == 50, console
    # A walk reads the job's memory, which Yama forbids a sibling such as the collector.
    (walked,) = [it for it in unprivileged.summary["processes"] if it["command"].startswith("/usr")]
    assert walked["heap_error"] == "the process has not imported PyTorch", "the heap was read"
    for trace in native:
        (job,) = [process for process in trace.summary["processes"] if process["calls"]]
        expected = {"allocations": 50, "frees": 49, "used_bytes": CONTEXT + 4096}
        assert pick(job["devices"][0], expected) == expected, console
        assert job["sites"][0]["function"] == "main"


@pytest.mark.full
def test_linux_5_10_lacks_only_the_attach_cookie_and_the_library_traces_there(lab, root):
    """No package has Linux 5.15, so an older verifier stands in for that one's."""
    program, patched = MEMPROF.read_bytes(), root / "bin/memprof-without-cookies"
    assert GET_COOKIE in program
    patched.write_bytes(program.replace(GET_COOKIE, GET_TIME))
    patched.chmod(0o755)
    console = boot(lab, root, "5.10", WITHOUT_PROBES)

    assert re.search(r"kernel 5\.10\S+ is too old for probes .* Use Linux 5\.15", console), console
    ((summary,), (node,)) = summaries_in(console), summaries_in(console, "LOADED")
    assert Trace(summary).device("cpu")["allocations"] == 50
    assert [level["reason"] for level in node["levels"]] == [None] * 3
