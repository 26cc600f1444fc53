"""The README's example and picture. With `UPDATE_README=1`, the test first rewrites both."""

import os
import re

from support import MEMPROF, TESTS, TORCH
from support.browser import Browser

README = TESTS.parent / "README.md"
PICTURE = TESTS.parent / "docs/dashboard.png"
EXAMPLE = re.compile(r"(?<=\$ memprof run -o train.memprof -- python train.py\n)(.|\n)*?(?=```\n)")
TRAIN = """\
    import time

    import torch
    from torch import nn

    model = nn.Sequential(*[nn.Linear(4096, 4096) for _ in range(6)]).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    predictions = []
    for step in range(60):
        batch = torch.randn(3072, 4096, device="cuda")
        output = model(batch)
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        predictions.append(output.detach())
        time.sleep(0.1)  # The simulated GPU takes no time.
    """


def take_picture(lab):
    lab.memprof("plot", "train.memprof", "--output", "train.html")
    with Browser(lab.dir / "chromium") as browser:
        browser.open(lab.dir / "train.html")
        bottom = "document.getElementById('moment').getBoundingClientRect().bottom"
        size = {"width": 1264, "height": round(browser.value(bottom)) + 8}
        metrics = size | {"deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        browser.open(lab.dir / "train.html")
        browser.save_screenshot(PICTURE)


def answer(report):
    """The verdict and the fix, without the figures, which vary."""
    parts = [re.search(it, report, re.M)[0] for it in [r"^Verdict: .*", r"Fix: .*(\n {7}.*)*"]]
    return [re.sub(r"[\d.,]*\d", "N", " ".join(part.split())) for part in parts]


def test_the_readmes_example_is_what_run_prints(lab):
    lab.script(TRAIN, "train.py")
    on_node = ["unshare", "--uts", "sh", "-c", 'hostname node-1 && exec "$@"', "sh"]
    run = [MEMPROF, "run", "-o", "train.memprof", "--", *TORCH, "train.py"]
    report = lab.call(*on_node, *run).stdout.lstrip()
    if os.environ.get("UPDATE_README"):
        README.write_text(EXAMPLE.sub(lambda _: report, README.read_text(), count=1))
        take_picture(lab)

    assert answer(EXAMPLE.search(README.read_text())[0]) == answer(report), "set UPDATE_README=1"
    assert len(report.splitlines()) <= 40
