"""Native stacks, and the owners of driver allocations."""

import os

import pytest

from support import JOBS, MIB, SIMULATOR, TORCH, TORCH_PYTHON
from support.events import line_of, python_frames

NO_FRAME_POINTERS = ["-O2", "-fomit-frame-pointer"]


def test_a_cpp_program_gets_its_lines(lab):
    source = JOBS / "native_sites.cc"
    trace = lab.run(lab.compile(source.name, "-g", *NO_FRAME_POINTERS))

    sites = {site["line"]: site for site in trace.process()["sites"]}
    assert {line: site["live_bytes"] for line, site in sites.items()} == {
        line_of(source, "// cells"): 88000,
        line_of(source, "// halo"): 11000,
    }
    for site in sites.values():
        assert (site["file"], site["owner"]) == (str(source), "native_sites")
        assert (
            site["function"].startswith("solver::Grid::grow") and "cuMemAlloc_v2" in site["source"]
        )
    assert trace.calls()["cuMemAlloc_v2"]["failures"][0]["last_site"]["line"] == line_of(
        source, "// too much"
    )
    assert trace.process()["cut_stacks"] == 0


def test_without_debug_information_a_site_is_a_function_in_a_file(lab):
    program = lab.compile("churn.c", *NO_FRAME_POINTERS)
    (site,) = lab.run(program, 3).process()["sites"]

    assert (site["file"], site["function"], site["line"]) == (str(program), "main", None)


def test_a_rust_program_gets_its_lines(lab):
    source = JOBS / "native_sites.rs"
    link = [f"-L{SIMULATOR}", "-ldylib:+verbatim=libcuda.so.1"]
    lab.call(os.environ["MEMPROF_TEST_RUSTC"], "-gO", "--edition=2024", *link, source)
    (site,) = lab.run("./native_sites").process()["sites"]

    assert (site["function"], site["line"]) == (
        "native_sites::load_weights",
        line_of(source, "// weights"),
    )


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_each_driver_allocation_has_an_owner_and_the_pools_are_no_sites(lab, settings):
    owners = {
        "libnccl.so.2": "NCCL",
        "libcublasLt.so.13": "cuBLAS",
        "libcudnn_ops.so.9": "cuDNN",
        "libother.so": "libother.so",
    }
    for name in owners:
        lab.compile("vendor_library.c", "-shared", "-fPIC", *NO_FRAME_POINTERS).rename(
            lab.dir / name
        )
    source = f"""
        import torch
        kept = torch_bytes(30 * MIB), torch.ones(MIB, dtype=torch.uint8).pin_memory()
        for name in {list(owners)}:
            ctypes.CDLL(f"./{{name}}").take_buffer(c_uint64(2 * MIB))  # libraries
        try:
            torch.empty(1 << 40, dtype=torch.uint8, device=0)  # too much
        except torch.OutOfMemoryError:
            pass
        """
    python, script = lab.python(source, TORCH_PYTHON)
    trace = lab.run(TORCH[0], python, script, env={"PYTORCH_CUDA_ALLOC_CONF": settings})

    outside = [site for site in trace.process()["sites"] if not site["in_allocated"]]
    expected = [("gpu:0", owner, 2 * MIB) for owner in owners.values()] + [("cpu", "PyTorch", MIB)]
    assert sorted((s["device"], s["owner"], s["live_bytes"]) for s in outside) == sorted(expected)
    assert {s["line"] for s in outside if s["device"] == "gpu:0"} == {
        line_of(script, "# libraries")
    }

    # One stack leads from the allocator's hook, through PyTorch's C++, into the script.
    stack = trace.device()["last_refused_stack"]
    functions = [frame["function"] or "" for frame in stack]
    assert functions[0].startswith("c10::reportOutOfMemoryToProfiler")
    assert any(name.startswith("at::native::empty_cuda") for name in functions)
    assert "THPVariable_empty" in functions[-2]
    assert python_frames(stack) == [[str(script), "<module>", line_of(script, "# too much")]]
