"""How fast `memprof whatif` replays a long trace, in how much memory, and searches over batches."""

from support.replay import record

from .table import heading, row
from .throughput import MB, timed

JOB = "replayed_models.py"


def whatif(lab):
    short, long = (
        record(lab, JOB, {"name": "autocast", "batch": 4, "steps": steps}, f"steps{steps}")[0]
        for steps in (600, 6000)
    )
    events = lab.analyze(long).summary["recordings"][0]["events"]
    heading(f"A transformer's 6,000 steps, {events / 1e6:.1f} million events")
    analyzing = timed(lab, "analyze", long)[1]
    _, early_seconds, early = timed(lab, "whatif", short, "--capacity", "4GiB")
    _, seconds, late = timed(lab, "whatif", long, "--capacity", "4GiB")
    speed = events / seconds / 1e6
    row("whatif --capacity", f"{speed:.1f} million a second", "2", speed >= 2)
    row("  its time, against analyze's", f"{seconds / analyzing:.1f}")
    row("  against a tenth of the steps", f"{seconds / early_seconds:.1f}")
    value = f"{early / MB:.0f} MB, then {late / MB:.0f} MB"
    row("  memory at 600 and 6,000 steps", value, "flat", late <= 1.2 * early)
    for name, arguments in [("whatif", []), ("analyze", ["--optimize"])]:
        seconds = timed(lab, name, long, *arguments)[1]
        row(" ".join([name, *arguments]), f"{seconds:.1f} s, {seconds / analyzing:.0f} x analyze")

    heading("The largest batch, from two runs")
    for job, options, name in [
        ("replayed_trainer.py", {}, "3 steps of the Hugging Face Trainer"),
        (JOB, {"name": "autocast", "steps": 600}, "600 steps of the transformer"),
    ]:
        paths = [record(lab, job, options | {"batch": it}, f"batch{it}")[0] for it in (2, 3)]
        seconds = timed(lab, "whatif", *paths, "--batch", "2,3", "--capacity", "80GiB")[1]
        row(name, f"{seconds:.1f} s", "5", seconds <= 5)
