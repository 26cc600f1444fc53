"""`compare`, and the exit codes of memory budgets."""

import json

from support import MIB
from support.resizable_job import RESIZABLE_JOB


def test_compare_and_budgets(lab):
    for name, prefix, size in [("before", "", 100), ("after", "\n\n", 150)]:
        source = f"""{prefix}
take = Cuda().library.cuMemAlloc_v2
take(byref(c_uint64()), c_uint64(400 * MIB))
take(byref(c_uint64()), c_uint64(int(sys.argv[1]) * MIB))  # grows"""
        lab.memprof("run", "-o", name, "--", *lab.python(source), size)
    change = json.loads(lab.memprof("compare", "before", "after", "--format", "json").stdout)

    assert change["peak"]["change_bytes"] == 50 * MIB
    largest = change["sites"][0]
    assert (largest["source"][-5:], largest["change_bytes"]) == (
        "grows",
        50 * MIB,
    )
    assert "+50.0 MiB (+10.0%)" in lab.memprof("compare", "before", "after").stdout
    for code, *arguments in [
        (2, "compare", "before", "after", "--max-increase", "5%"),
        (0, "compare", "before", "after", "--max-increase", "10%"),
        (2, "analyze", "after", "--max-peak", "0.5GiB"),
        (0, "analyze", "before", "--max-peak", "0.5GiB", "--fail-on", "leak_suspected"),
        (1, "analyze", "before", "--fail-on", "leeks"),
        (2, "run", "--fail-on", "out_of_memory", "--", *lab.python(RESIZABLE_JOB)),
        (7, "run", "--max-peak", "1", "--", *lab.python("Cuda().allocate(MIB)\nsys.exit(7)")),
    ]:
        lab.memprof(*arguments, code=code, input="\n9000\n")


def test_a_budget_does_not_pass_a_crash_a_second_leak_or_a_leak_with_no_line(lab):
    source = """
        import time
        take = Cuda().library.cuMemAlloc_v2
        for _ in range(60):
            take(byref(c_uint64()), c_uint64(8 * MIB))
            if sys.argv[1:]:
                take(byref(c_uint64()), c_uint64(20 * MIB))  # new
                time.sleep(0.02)
        """
    job = lab.python(source)
    for name, command in [("one", job), ("two", [*job, 2]), ("crash", ["true"])]:
        lab.memprof("run", "-o", name, "--", *command)

    assert "AFTER" in lab.memprof("compare", "one", "crash", "--max-increase", "5%", code=1).stderr
    (new,) = json.loads(lab.memprof("compare", "one", "two", "--format=json").stdout)[
        "new_findings"
    ]
    assert new["site"]["source"].endswith("# new")
    flags = ["--level", "counters", "--interval", 0.02, "--fail-on", "leak_suspected"]
    lab.memprof("run", *flags, "--", *job, 2, code=2)
