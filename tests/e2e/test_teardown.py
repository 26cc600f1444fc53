"""The last values are those from just before the interpreter tears down."""

import pytest

from support import CONTEXT, INTERPRETERS, MIB

BUFFER = """
    class Buffer:
        def __init__(self, size):
            pointer, free = c_uint64(cuda.allocate(size)), cuda.library.cuMemFree_v2
            self.free = lambda: free(pointer)
        def __del__(self):
            self.free()
    cuda = Cuda()
    Buffer(8 * MIB)
"""
ENDINGS = {
    "falls off": ("kept = Buffer(MIB)", 0),
    "raises": ("def main():\n        kept = Buffer(MIB)\n        1 / 0\n    main()", 1),
    "exits": ("def main():\n        kept = Buffer(MIB)\n        sys.exit(3)\n    main()", 3),
    "frees at exit": ("import atexit\n    atexit.register(cuda.free, cuda.allocate(MIB))", 0),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("interpreter", INTERPRETERS)
def test_teardown_does_not_erase_a_leak(lab, interpreter, ending):
    source, code = ENDINGS[ending]
    device = lab.run(
        *lab.python(f"{BUFFER}    {source}", INTERPRETERS[interpreter]), code=code
    ).device()

    assert (device["allocated_bytes"], device["allocations"], device["frees"]) == (MIB, 2, 1)
    assert device["used_bytes"] == CONTEXT + MIB


def test_a_reading_in_progress_at_teardown_is_not_the_last_value(lab):
    job = lab.python("""
        import time
        cuda = Cuda()
        for _ in range(80):
            time.sleep(0.005)
            cuda.allocate(MIB)
    """)
    trace = lab.run(*job, flags=["--interval", "0.05"], env={"GPUSIM_NVML_LATENCY_MS": 200})

    assert trace.device()["used_bytes"] == CONTEXT + 80 * MIB


def test_an_exception_at_the_interactive_prompt_is_not_teardown(lab):
    lines = "from kit import *\ncuda = Cuda()\n1 / 0\ncuda.allocate(MIB)\n"
    trace = lab.run(INTERPRETERS["debian"], "-i", input=lines)

    assert "ZeroDivisionError" in trace.finished.stderr
    assert trace.device()["allocated_bytes"] == MIB


def test_a_killed_job_keeps_its_last_values(lab):
    device = lab.run(
        *lab.python("Cuda().allocate(MIB)\nos.kill(os.getpid(), 9)"), code=137
    ).device()

    assert (device["allocated_bytes"], device["used_bytes"]) == (MIB, CONTEXT + MIB)
