"""The aarch64 wheel in QEMU, on Debian's kernel with 16 KiB pages and PyTorch's own builds."""

import base64
import io
import json
import shlex
import shutil
import tarfile
import zipfile

import duckdb
import pytest

from support import CACHE, CONTEXT, DIST, JOBS, MIB, TESTS, bare_torch
from support.events import allocations, line_of
from support.lab import Trace, new_lab, pick, results_in

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

TORCH_JOB, ALLOCATOR_JOB = JOBS / "aarch64_torch.py", JOBS / "aarch64_allocator.py"
INIT = """\
#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /tmp /out; cd /out
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev
export PATH=/bin:/usr/bin PYTHONPATH=/jobs LD_LIBRARY_PATH=/sim GPUSIM_LEDGER=/tmp/gpus
export BARE_TORCH={bare_torch}
mkfifo /tmp/resume
trace() {{
    memprof run -qo $1.memprof -- python3 /jobs/aarch64_$1.py <> /tmp/resume 2> $1.errors | {{
        head -n 2 > $1.output
        pid=$(sed -n 's/^RESULT {{"pid": \\([0-9]*\\).*/\\1/p' $1.output)
        memprof dump --pid $pid --blocks --format json > $1.dump
        echo 1<> /tmp/resume
    }}
    memprof analyze $1.memprof --blocks --format json > $1.summary
}}
grep -m 1 KernelPageSize /proc/self/smaps > page
memprof info > info
memprof run --capture ebpf -- true 2> ebpf; echo "exit $?" >> ebpf
trace allocator
trace torch
echo "ARCHIVE $(tar cz . | base64 -w 0)"
poweroff -f
"""


def build_root(lab, root):
    """What the guest has beside Debian and PyTorch. From here on the lab compiles for it."""
    compiler = lab.dir / "compiler/cc"
    compiler.parent.mkdir()
    compiler.symlink_to(shutil.which("aarch64-linux-gnu-gcc"))
    lab.env["PATH"] = f"{compiler.parent}:{lab.env['PATH']}"
    lab.call(TESTS / "gpusim/build.sh", root / "sim")
    bare_torch.prepare(lab, "aarch64", ["setMemoryFraction"])
    setup = json.loads(lab.env["BARE_TORCH"])
    shutil.copytree(CACHE / "libraries/torch-aarch64", root / "cuda")
    shutil.copy(setup["runtime"], root / "cuda/runtime.so")
    setup |= {"runtime": "/cuda/runtime.so", "library": "/cuda/libc10_cuda.so"}
    shutil.copytree(JOBS, root / "jobs")

    with zipfile.ZipFile(next(DIST.glob("*-manylinux_2_28_aarch64.whl"))) as wheel:
        (program,) = [it for it in wheel.namelist() if it.endswith("/scripts/memprof")]
        (root / "bin").mkdir()
        (root / "bin/memprof").write_bytes(wheel.read(program))
    (root / "init").write_text(INIT.format(bare_torch=shlex.quote(json.dumps(setup))))
    for name in ["bin/memprof", "init"]:
        (root / name).chmod(0o755)


@pytest.fixture(scope="module")
def guest():
    """A lab whose directory has the files that one boot has left."""
    with new_lab() as lab:
        build_root(lab, lab.dir / "root")
        pack = 'for root; do (cd "$root" && find . | cpio --quiet -o -H newc); done > initramfs'
        lab.call("sh", "-c", pack, "sh", CACHE / "aarch64-root", "root")
        machine = ["-M", "virt", "-cpu", "neoverse-n1", "-m", "4G", "-smp", "2", "-nic", "none"]
        kernel = ["-kernel", CACHE / "kernels/aarch64/vmlinuz", "-initrd", "initramfs"]
        options = ["-nographic", "-no-reboot", "-append", "quiet panic=-1"]
        # The guest's clock counts instructions, so a busy host cannot cut a heap walk short.
        options += ["-icount", "shift=0,sleep=off"]
        booted = lab.call("qemu-system-aarch64", *machine, *kernel, *options, timeout=800)
        console, _, archive = booted.stdout.partition("ARCHIVE ")
        print(console)
        assert archive, console
        with tarfile.open(fileobj=io.BytesIO(base64.b64decode(archive.split()[0]))) as files:
            files.extractall(lab.dir, filter="data")
        assert (lab.dir / "page").read_text().split()[1:] == ["16", "kB"]
        yield lab


def read(guest, name):
    return Trace(json.loads((guest.dir / name).read_text()))


def result_of(guest, job):
    results = results_in((guest.dir / f"{job}.output").read_text())
    assert results, (guest.dir / f"{job}.errors").read_text()
    return results[0]


def test_ebpf_is_refused_with_its_cause_and_the_fix(guest):
    info, refusal = [(guest.dir / name).read_text() for name in ["info", "ebpf"]]

    for text in [" ".join(info.split()), refusal]:
        assert "probes are off on aarch64" in text and "memprof run" in text
    assert "CONFIG_" not in refusal and "exit 0" not in refusal


def test_run_gives_each_lines_bytes_on_the_cpu(guest):
    assert result_of(guest, "torch")["error"] == "through the hook"
    trace = read(guest, "torch.summary")
    process = trace.process()

    assert trace.summary["lost_events"] == 0
    sites = {it["line"]: it["live_bytes"] for it in process["sites"]}
    expected = {"# The history.": 3 * MIB, "# In a thread.": 5 * MIB, "# The gradient.": MIB}
    assert {mark: sites[line_of(TORCH_JOB, mark)] for mark in expected} == expected
    (evaluate,) = [it for it in process["ranges"] if it["name"] == "evaluate"]
    assert evaluate["devices"][0]["allocated_bytes"] == 3 * MIB


@pytest.mark.parametrize("source", ["torch.dump", "torch.summary"])
def test_dump_and_run_name_the_holders(guest, source):
    holders = {it["path"]: it for it in read(guest, source).device("cpu")["held_by"]}

    expected = {
        "history[*]": [3 * MIB, 3, "bfloat16", [1024, 512]],
        "cache['key']": [5 * MIB, 1, "uint8", [5 * MIB]],
        "model.weight": [MIB, 1, "float32", [512, 512]],
        "model.weight.grad": [MIB, 1, "float32", [512, 512]],
    }
    found = {
        path: [it[column] for column in ["bytes", "tensors", "dtype", "shape"]]
        for path, it in holders.items()
    }
    assert {path: found.get(path) for path in expected} == expected, found
    assert pick(holders["loss"], ["bytes", "kept_by"]) == {"bytes": 4 * MIB + 4, "kept_by": "graph"}


def test_dump_shows_the_main_threads_id_and_line(guest):
    (thread,) = read(guest, "torch.dump").process()["threads"]

    assert thread["thread_id"] == result_of(guest, "torch")["thread"]
    assert line_of(TORCH_JOB, "# Paused.") in [frame["line"] for frame in thread["stack"]]


def test_dump_reads_the_counters_and_the_cuda_allocator(guest):
    truth, device = result_of(guest, "allocator"), read(guest, "allocator.dump").device()

    live = [block for block in device["blocks"] if block["state"] == "active_allocated"]
    assert {str(block["address"]): block["requested_size"] for block in live} == truth["live"]
    assert (device["reserved_bytes"], device["allocations"]) == (truth["reserved"], 200)
    assert device["used_bytes"] == CONTEXT + 64 * MIB


def test_run_records_the_cuda_allocators_requests_limit_and_stacks(guest):
    truth, trace = result_of(guest, "allocator"), guest.analyze("allocator.memprof")
    guest.memprof("export", "allocator.memprof", "--output", "x.parquet")

    def rows(columns, event):
        query = f"SELECT {columns} FROM '{guest.dir}/x.parquet' WHERE event = ?"
        return duckdb.execute(query, [event]).fetchall()

    requests = {str(address): size for address, size in rows("address, requested_size", "alloc")}
    assert pick(requests, truth["live"]) == truth["live"]
    assert rows("size", "memory_limit") == [(4096 * MIB,)]
    assert trace.device()["reserved_bytes"] == truth["reserved"]
    lines = [frame["line"] for frame in trace.process()["sites"][0]["stack"]]
    assert lines[-1] == line_of(ALLOCATOR_JOB, "# A request.")

    guest.recording = guest.dir / "allocator.memprof"
    stacks = [[it["function"] or "" for it in event["stack"]] for event in allocations(guest)]
    names = [[it.split("(")[0].split("::")[-1] for it in stack[:5]] for stack in stacks]
    native = {tuple(it) for it in names if it[:1] == ["cudaMalloc"]}
    assert native == {("cudaMalloc", "alloc_block", "malloc", "malloc", "raw_alloc")}
