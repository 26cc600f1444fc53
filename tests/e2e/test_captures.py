"""The preloaded library: it agrees with eBPF, needs no privilege, and says where it cannot load."""

import shutil
from collections import Counter

import pytest

from support import AS_NOBODY, CPU_TORCHES, JOBS, MEMPROF, MIB, TORCH, TORCH_DIR, TORCH_PYTHON
from support.events import allocations, line_of, python_frames
from support.lab import pick

LEAK = JOBS / "leaky_training.py"
TOTALS = ["allocated_bytes", "peak_allocated_bytes", "reserved_bytes", "peak_reserved_bytes"]
TOTALS += ["allocations", "frees"]
PRELOAD = ["--capture", "preload"]
ONE_TENSOR = """
import torch
kept = torch.empty(3 * MIB, dtype=torch.uint8, device=0)  # here
report(preloaded=os.getenv("LD_PRELOAD"))
"""


def outline(lab, trace):
    """All that a trace says of PyTorch, without times and addresses."""
    process = trace.process()
    tensors = [it for it in allocations(lab) if it["layer"] == "framework"]
    site_keys = ["device", "file", "line", "allocations", "live_bytes", "bytes_at_peak"]
    return {
        "totals": {name: pick(it, TOTALS) for name, it in trace.devices().items()},
        "sites": [pick(it, site_keys) for it in process["sites"]],
        "stacks": Counter(
            (str(it["device"]), it["size"], str(python_frames(it["stack"]))) for it in tensors
        ),
        "steps": [(len(it["steps"]), it["inferred_peak_bytes"]) for it in process["training"]],
        "holders": trace.device()["held_by"],
        "findings": [pick(it, ["kind", "held_by", "site"]) for it in trace.summary["findings"]],
    }


def test_each_capture_gives_the_same_sites_and_totals(lab):
    outlines = {}
    for capture in ["ebpf", "preload", "auto"]:
        trace = lab.run(*TORCH, LEAK, 20, flags=["--capture", capture])
        outlines[capture] = outline(lab, trace)

    assert pick(trace.device(), TOTALS) == pick(trace.result, TOTALS)
    assert len(outlines["ebpf"]["stacks"]) > 100 and outlines["ebpf"]["findings"]
    assert outlines["preload"] == outlines["ebpf"] == outlines["auto"]


@pytest.mark.parametrize("capture", ["auto", "ebpf", "preload"])
def test_only_the_chosen_capture_puts_probes_in_the_job(lab, capture):
    source = """
        import torch
        kept = torch_bytes(MIB)
        def is_probed(library, function):
            address = Api(library).address(function)
            return b"\\xcc" in ctypes.string_at(address, 16)
        c10 = os.path.dirname(torch.__file__) + "/lib/libc10.so"
        report(probed=[
            is_probed(c10, "_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm"),
            is_probed("libcuda.so.1", "cuMemAllocManaged"),
        ])
        """
    trace = lab.run(*lab.torch(source), flags=["--capture", capture])

    assert trace.result["probed"] == [capture == "ebpf", capture != "preload"]
    assert trace.device()["allocated_bytes"] == MIB


@pytest.mark.parametrize("version", CPU_TORCHES)
def test_each_python_and_pytorch_has_its_lines_steps_and_end(lab, version):
    source = """
        import torch
        model = torch.nn.Linear(64, 64)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def main():
            kept = []
            for step in range(8):
                model(torch.ones(8, 64)).sum().backward()
                optimizer.step()
                # Each of these may get the address of the one before.
                exec(compile("kept.append(torch.ones(1000))", f"step{step}", "exec"))
            sys.exit(3)
        main()
        """
    trace = lab.run(*lab.python(source, CPU_TORCHES[version]), flags=PRELOAD, code=3)

    sites = {it["file"]: it["live_bytes"] for it in trace.process()["sites"]}
    assert [sites[f"step{step}"] for step in range(8)] == [4000] * 8
    assert len(trace.process()["training"][0]["steps"]) == 1 + 8
    assert trace.process()["missing_stacks"] == 0 and trace.process()["notes"] == []


@pytest.mark.parametrize("flag", ["-u", "-I"])
def test_the_holders_are_read_before_teardown(lab, flag):
    source = "import torch\nkept = [torch.ones(1 << 20)]"
    trace = lab.run(TORCH_PYTHON, flag, "-c", source, flags=PRELOAD)

    assert trace.device("cpu")["allocated_bytes"] == 4 * MIB
    assert trace.device("cpu")["held_by"][0]["path"] == "kept[0]"


@pytest.fixture(params=["nobody", "root without capabilities", "seccomp", "gVisor"])
def confined(request, lab):
    """A prefix that takes eBPF and ptrace away from memprof and its command."""
    if request.param == "seccomp":
        return [lab.compile("confine.c"), "--no-tracing"]
    return {
        "nobody": AS_NOBODY,
        "root without capabilities": ["setpriv", "--bounding-set=-all", "--inh-caps=-all"],
        "gVisor": [
            "runsc",
            "--network=none",
            "--ignore-cgroups",
            "--root",
            lab.dir / "runsc",
            "do",
            "--force-overlay=false",
            "--cwd",
            lab.dir,
        ],
    }[request.param]


def test_without_privilege_an_oom_gets_its_line_holder_segments_and_replay(lab, confined):
    source = """
        import torch
        model, history = torch.nn.Linear(512, 512).cuda(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        try:
            while True:
                model(torch.ones(64, 512, device=0)).sum().backward()
                optimizer.step()
                history.append(torch.empty(75 * MIB, device=0))  # here
        finally:
            report(**torch_counters(), steps=len(history) + 2)
        """
    job = lab.torch(source)
    finished = lab.call(*confined, MEMPROF, "run", "-o", lab.recording, "--", *job, code=1)
    trace = lab.analyze(finished=finished)

    assert trace.summary["recordings"][0]["level"] == "tensor"
    assert pick(trace.device(), TOTALS) == pick(trace.result, TOTALS)
    assert trace.device()["driver_bytes"] == trace.result["reserved_bytes"]
    assert len(trace.process()["training"][0]["steps"]) == trace.result["steps"]
    oom = trace.summary["findings"][0]
    assert (oom["kind"], oom["site"]["line"]) == ("out_of_memory", line_of(job[2], "# here"))
    assert oom["site"]["source"].endswith("# here") and oom["held_by"] == "history[*]"
    assert "without eBPF" in finished.stdout
    assert (
        '"exact": true'
        in lab.memprof("whatif", lab.recording, "--capacity", "8GiB", "--format", "json").stdout
    )


def test_without_ebpf_workers_are_traced_and_their_copies_of_the_pool_are_not(lab, confined):
    source = """
        import subprocess, time, torch
        kept = torch_bytes(3 * MIB)
        if sys.argv[1:]:
            sys.exit(5)
        subprocess.run([sys.executable, __file__, "spawned"])
        if os.fork() == 0:
            time.sleep(1)
            os._exit(0)
        os.wait()
        """
    lab.call(*confined, MEMPROF, "run", "-o", lab.recording, "--", *lab.torch(source))
    processes = lab.analyze().summary["processes"]

    on_gpu = [
        (it["exit_code"], device["peak_allocated_bytes"])
        for it in processes
        for device in it["devices"]
        if device["device"] != "cpu" and device["peak_allocated_bytes"]
    ]
    assert on_gpu == [(0, 3 * MIB), (5, 3 * MIB)]


def test_a_program_that_replaces_the_command_and_ends_between_samples_has_its_own_name(lab):
    job = lab.python(f"import ctypes\nctypes.CDLL('{TORCH_DIR}/lib/libc10.so')")
    wrapper = ["sh", "-c", 'sleep 0.3; exec "$@"', "sh"]
    trace = lab.run(*wrapper, *job, flags=[*PRELOAD, "--interval", "60"])

    assert trace.summary["processes"][0]["command"] == " ".join(map(str, job))


def test_a_noexec_temporary_directory_is_passed_over(lab):
    cover = 'mount -t tmpfs -o noexec none /tmp/memprof-0 && exec "$@"'
    lab.memprof("run", "-qo", "first", "--", "true")
    command = [*lab.run_command(PRELOAD), *lab.torch(ONE_TENSOR)]
    finished = lab.call(
        "unshare", "--mount", "sh", "-c", cover, "sh", *command, env={"TMPDIR": lab.dir}
    )
    trace = lab.analyze(finished=finished)

    assert f":{lab.dir}/memprof-0/libmemprof" in trace.result["preloaded"]
    assert trace.process()["sites"][0]["live_bytes"] == 3 * MIB


@pytest.mark.parametrize("capture", ["auto", "preload"])
def test_a_child_in_a_container_runs_undisturbed_and_is_traced_another_way(lab, capture):
    cover = 'mount -t tmpfs none /tmp/memprof-0 && exec "$@"'
    job = lab.torch(ONE_TENSOR + "\nimport time\ntime.sleep(1)")
    flags = ["--capture", capture]
    trace = lab.run("unshare", "--mount", "sh", "-c", cover, "sh", *job, flags=flags)

    assert (
        "libmemprof" not in trace.result["preloaded"] and "libcudart" in trace.result["preloaded"]
    )
    # `mount` itself started where the file could still be seen.
    assert trace.finished.stderr == ""
    assert trace.device()["allocated_bytes"] == 3 * MIB
    assert "library did not load" in " ".join(trace.finished.stdout.split())
    lines = [it["line"] for it in trace.process()["sites"]]
    assert lines == ([line_of(job[2], "# here")] if capture == "auto" else [])


def test_a_pytorch_that_is_slow_to_load_is_not_said_to_lack_the_library(lab):
    # The linker runs this between mapping PyTorch and any constructor.
    slow = """
        static void nothing(void) {}
        static void *resolve(void) {
            long call = 35, time[2] = {3, 0};
            asm volatile("syscall" : "+a"(call) : "D"(time), "S"(0) : "rcx", "r11", "memory");
            return nothing;
        }
        static void chosen(void) __attribute__((ifunc("resolve")));
        void (*pointer)(void) = chosen;
        """
    link = [f"-L{TORCH_DIR}/lib", f"-Wl,-rpath,{TORCH_DIR}/lib,--no-as-needed", "-lc10"]
    lab.call("cc", "-shared", "-fPIC", "-o", "libslow.so", lab.script(slow, "slow.c"), *link)
    source = "ctypes.CDLL('./libslow.so')\nkept = torch_bytes(MIB, 'cpu')"
    trace = lab.run(*lab.python(source, TORCH_PYTHON))

    assert trace.summary["recordings"][0]["duration_seconds"] > 3 and trace.process()["notes"] == []
    assert pick(trace.device("cpu"), ["allocations"]) == {"allocations": 1}


@pytest.mark.parametrize("namespace", ["--pid", "--net"])
def test_a_child_in_a_namespace_of_its_own_has_its_line(lab, namespace):
    job = lab.torch("import time, torch\ntime.sleep(2.5)\n" + ONE_TENSOR + "\ntime.sleep(0.5)")
    trace = lab.run("unshare", namespace, "--fork", *job)

    (process,) = [it for it in trace.summary["processes"] if it["sites"]]
    assert [(it["line"], it["live_bytes"]) for it in process["sites"]] == [
        (line_of(job[2], "# here"), 3 * MIB)
    ]


@pytest.mark.parametrize("kind", ["statically linked", "setuid"])
def test_a_program_that_cannot_load_the_library_runs_and_is_named(lab, kind):
    program = shutil.copy(shutil.which("busybox" if kind != "setuid" else "echo"), lab.dir / "echo")
    if kind == "setuid":
        shutil.chown(program, "nobody")
        program.chmod(0o4755)
    finished = lab.run(program, "hello", flags=PRELOAD).finished

    assert finished.stdout.startswith("hello\n") and finished.stderr == ""
    assert kind in " ".join(finished.stdout.split())


def test_the_library_does_nothing_in_a_process_without_pytorch(lab):
    source = """
        Cuda().allocate(MIB)
        maps = open("/proc/self/maps").read()
        report(
            is_loaded="libmemprof" in maps,
            has_ring="memfd:memprof" in maps,
            threads=len(os.listdir("/proc/self/task")),
        )
        """
    result = lab.run(*lab.python(source), flags=PRELOAD).result

    assert (result["is_loaded"], result["has_ring"], result["threads"]) == (True, False, 1)


def test_the_library_leaves_no_thread_or_descriptor_in_pytorchs_process(lab):
    source = """
        kept = torch_bytes(MIB)
        report(seen=[len(os.listdir(f"/proc/self/{it}")) for it in ["task", "fd"]])
        """
    plain = lab.start(*lab.torch(source)).result()

    assert lab.run(*lab.torch(source)).result["seen"] == plain["seen"]


def test_the_library_needs_no_newer_glibc_than_2_17(lab):
    path = lab.run("sh", "-c", "echo $LD_PRELOAD", flags=["--quiet"]).finished.stdout.strip()
    symbols = lab.call("nm", "--dynamic", "--undefined-only", path).stdout.split()

    versions = {tuple(map(int, it.split("@GLIBC_")[1].split("."))) for it in symbols if "@" in it}
    assert max(versions) <= (2, 17)


def test_a_program_with_address_sanitizer_starts(lab):
    lab.script("int main(void) { return 7; }", "main.c")
    lab.call("cc", "-fsanitize=address", "main.c")

    assert lab.run("./a.out", code=7).finished.stderr == ""
