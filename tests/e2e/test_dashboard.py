"""The dashboard under a user's mouse and keys. `analyze --at` and PyTorch check its figures."""

import itertools
import json
import math
import random
import re

import pytest
from selenium.webdriver import Keys

from support import EXAMPLES, JOBS, MIB, TESTS, TORCH
from support.dashboard import Dashboard
from support.events import line_of
from support.lab import new_lab

LEAK = f"leaky_training.py:{line_of(JOBS / 'leaky_training.py', '# The leak.')} in evaluate"
TOTALS = ["allocated_bytes", "reserved_bytes", "used_bytes"]
FULL = pytest.mark.full
# A spike and a pause come before the failure.
SPIKE_THEN_OOM = """
    import time, torch
    def take(mib):
        return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
    small = [take(10) for _ in range(99)]
    time.sleep(0.3)
    torch.empty(290 * MIB, dtype=torch.uint8, device="cuda")
    time.sleep(1)
    report(**torch_counters())
    take(2000)
    """


@pytest.fixture(scope="module")
def jobs(leak):
    """Records a job, by its name, when it is first asked for."""

    def run(*command, **options):
        return lab.run(*TORCH, *command, **options), lab.recording

    def ranks(count):
        env = {"GPUSIM_DEVICES": count, "GPUSIM_LEDGER": lab.dir / f"{count}-gpus"}
        for marker in lab.dir.glob("ready-*"):
            marker.unlink()
        return run(JOBS / "uneven_ranks.py", count, env=env)

    def snapshot():
        lab.call(*TORCH, JOBS / "snapshot_training.py", "leak.pickle", "{}")
        return lab.analyze("leak.pickle"), lab.dir / "leak.pickle"

    def spike():
        env = {"GPUSIM_CAPACITY_MIB": 3072, "GPUSIM_LEDGER": lab.dir / "small-gpu"}
        flags = ["--oom-flight-recorder", "--oom-dump-dir", "bundles"]
        return lab.run(*lab.torch(SPIKE_THEN_OOM), code=1, env=env, flags=flags), lab.recording

    def record(name):
        if name not in recorded:
            lab.recording = lab.dir / f"{name}.memprof"
            trace, path = recipes[name]()
            trace.path, trace.page = path, lab.dir / f"{name}.html"
            lab.memprof("plot", path, "--output", trace.page)
            recorded[name] = trace
        return recorded[name]

    settings = json.dumps({"per_device_train_batch_size": 48})
    expandable = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    recipes = {
        "leak": lambda: (leak, leak.path),
        "long": lambda: run(JOBS / "leaky_training.py", 500),
        "expandable": lambda: run(JOBS / "leaky_training.py", 10, env=expandable),
        "ebpf": lambda: run(JOBS / "leaky_training.py", 10, flags=["--capture", "ebpf"]),
        "counters": lambda: run(JOBS / "leaky_training.py", 10, 0.2, flags=["--level", "counters"]),
        "trainer": lambda: run(JOBS / "diagnosed/trainer.py", settings, code=1),
        "ranks": lambda: ranks(3),
        "eight-ranks": lambda: ranks(8),
        "snapshot": snapshot,
        "spike": spike,
    }
    recorded = {}
    with new_lab() as lab:
        yield record


@pytest.fixture
def show(browser, jobs):
    yield lambda name, **options: Dashboard(browser, jobs(name).page, **options)
    assert browser.errors() == []


def location(site):
    path = site["file"].split("-packages/")[1] if "-packages/" in site["file"] else None
    return f"{path or site['file'].split('/')[-1]}:{site['line']} in {site['function']}"


def mebibytes(number):
    return f"{number / MIB:.1f} MiB"


def check_moment(lab, page):
    """Compares the chosen moment with the report of the command that the page gives for it."""
    report = json.loads(
        lab.memprof(*page.command("#moment"), "--blocks", "--format", "json").stdout
    )
    track = page.browser.value("[chosenTrack().pid, chosenTrack().device]")
    (process,) = [it for it in report["processes"] if it["pid"] == track[0]]
    (device,) = [it for it in process["devices"] if it["device"] == track[1]]
    own = [it for it in process["sites"] if it["device"] == track[1] and it["in_allocated"]]
    sites = sorted((location(it), it["live_bytes"]) for it in own if it["live_bytes"])

    assert page.exact_bytes("#moment-totals .size") == [device[name] for name in TOTALS]
    assert page.sites() == sites
    if sites:
        assert page.exact_bytes("#flame .root .size") == [device["allocated_bytes"]]
    if sites and "no map" not in page.text("#segments .heading"):
        shown = page.browser.value("segmentsAt(chosenHistory(), STATE.moment.row)")
        blocks = [block for segment in shown for block in segment["blocks"]]
        assert [size for size, site in blocks if site] == [it["size"] for it in device["blocks"]]
        assert sum(size for size, _ in blocks) == device["reserved_bytes"]
        assert f"{page.moment():.6f} s" in page.text("#segments .heading")
        return True
    return False


@pytest.mark.parametrize(
    "name",
    ["leak", "trainer"]
    + [
        pytest.param(name, marks=FULL)
        for name in ["long", "snapshot", "eight-ranks", "expandable", "ebpf", "counters"]
    ],
)
def test_ten_seeded_moments_agree_with_analyze_at(lab, show, name):
    page, seeded, moments, maps = show(name), random.Random(name), set(), 0
    opening = page.text("#views [aria-pressed=true]")
    for number in range(10):
        if number % 2:
            start = seeded.uniform(0.5, 0.9)
            page.drag(start, start + seeded.uniform(0.01, 0.05))
        else:
            page.press_button(opening, "#views")
        if panels := page.find_all(".panel .chart"):
            page.click(seeded.choice(panels))
        share = seeded.uniform(0.1, 0.9)
        page.click_at(share, seeded.choice(["#timeline", "#layers"][: 1 + (name != "counters")]))

        if not page.find_all("#summary-notice") and "the end" not in page.text("#moment h2"):
            assert page.share_of(page.moment()) == pytest.approx(share, abs=0.01)
        maps += check_moment(lab, page)
        moments.add(page.moment())

    assert len(moments) >= 7 and (maps >= 7 or name == "counters")


def test_a_zoom_shows_what_moves_inside_a_step_and_one_reset_undoes_it(show, leak):
    page = show("leak")
    page.press_button("Whole run")
    whole, top = page.axis("x"), page.axis("y", "#layers")[1]
    assert max(page.traces()["allocated"]["y"][1:]) * MIB == leak.result["peak_allocated_bytes"]

    page.press_button("Typical step")
    assert len(set(page.traces()["allocated"]["y"])) > 50
    assert page.axis("y", "#layers")[1] < 0.9 * top
    step = page.axis("x")
    page.drag(0.2, 0.4, "#layers")
    zoomed = page.axis("x")
    assert zoomed == page.axis("x", "#layers")
    assert (zoomed[1] - zoomed[0]) / (step[1] - step[0]) == pytest.approx(0.2, abs=0.01)

    moment = page.moment()
    page.point(0.5).double_click().perform()
    assert page.axis("x") == page.axis("x", "#layers") == whole
    assert page.moment() == moment


def test_a_pointer_just_after_a_fall_stays_within_its_pixel(browser, show):
    show("leak")
    distances = browser.value("""[...chosenHistory().times].slice(100, 2100).map((time) =>
        Math.abs(pointedAt(chosenTrack(), time + 1, 100).time - (time + 1)))""")

    assert len(distances) == 2000 and max(distances) <= 100


def test_the_keys_go_from_change_to_change_and_zoom(lab, show):
    page = show("leak")
    page.press_button("Typical step")
    page.click_at(0.5)
    page.type(Keys.ARROW_RIGHT)
    before, view = page.moment(), page.axis("x")

    page.type(Keys.ARROW_RIGHT)
    assert page.moment() > before and check_moment(lab, page)
    page.type(Keys.ARROW_LEFT, "+")
    zoomed = page.axis("x")
    assert page.moment() == before
    assert zoomed[1] - zoomed[0] == pytest.approx((view[1] - view[0]) / 2)
    page.type("0")
    assert page.text("#views [aria-pressed=true]") == "Whole run"


def test_a_tooltip_is_anywhere_on_a_chart_with_a_total_and_no_empty_row(show):
    page = show("leak")
    page.press_button("Typical step")
    for share, height in [(0.1, -80), (0.5, 0), (0.9, 80)]:
        _, totals = page.tooltip(share, height=height)
        _, sites = page.tooltip(share, "#layers", height=height)

        assert sites["total allocated"] == totals["allocated"] and LEAK in sites
        assert totals["total of gpu:0"] == "8.0 GiB"
        assert not {"", "0 B", "unknown"} & {*totals.values(), *sites.values()}


def test_a_summary_says_so_and_its_command_gives_every_event(lab, browser, show, jobs):
    page = show("long")
    for view in ["Peak step", "Typical step"]:
        page.press_button(view)
        assert page.text("#detail") == "Every recorded change in view is on this page."
    first = page.browser.value("chosenHistory().turnStarts[20][1] / 1e9")
    page.press_button("Whole run")
    page.drag(page.share_of(first), page.share_of(first) + 0.02)
    assert "only a summary" in page.text("#detail") and "summary" in page.tooltip(0.5)[0]
    page.click_at(0.5)
    check_moment(lab, page)
    view, summarized = page.axis("x"), page.traces()["allocated"]["y"]

    lab.memprof(*page.command("#summary-notice"))
    page = Dashboard(browser, lab.dir / "zoom.html")
    assert page.text("#detail") == "Every recorded change in view is on this page."
    assert page.axis("x") == pytest.approx(view, abs=0.002)
    # The summary had the peak, though an interval at its edge may reach further.
    assert max(page.traces()["allocated"]["y"]) == pytest.approx(max(summarized), abs=4.1)
    page.click_at(0.37)
    assert check_moment(lab, page)


def test_a_spike_is_not_carried_to_the_oom_or_across_the_pause(lab, show, jobs):
    page, job = show("spike"), jobs("spike")
    failed = job.summary["findings"][0]["post_mortem"]["seconds"]
    held = mebibytes(job.result["allocated_bytes"])
    page.press_button("Whole run")

    text, rows = page.tooltip(page.share_of(failed) + 0.002)
    assert "Out of memory" in text and "A request for 2.0 GiB failed at job" in text
    assert rows["allocated"] == held
    assert page.tooltip(page.share_of(failed - 0.5), "#layers")[1]["total allocated"] == held
    top = next(iter(page.traces("#layers").values()))
    in_pause = [y for x, y in zip(top["x"], top["y"], strict=True) if x <= failed - 0.5][-1]
    assert in_pause * MIB == job.result["allocated_bytes"] < max(top["y"]) * MIB


def test_a_bundles_dashboard_opens_on_its_oom(browser, jobs):
    job = jobs("spike")
    (path,) = job.path.parent.glob("bundles/*/dashboard.html")
    page = Dashboard(browser, path)

    assert page.text("#moment h2").startswith("At the OOM")
    assert page.exact_bytes("#moment-totals .size")[0] == job.result["allocated_bytes"]
    assert sum(size for _, size in page.sites()) == job.result["allocated_bytes"]


def test_the_page_rounds_as_analyze_does(lab, browser, show):
    show("leak")
    seeded = random.Random(1)
    ties = [int((whole + part) * MIB) for whole in [1, 2, 37, 629] for part in [0.25, 0.75]]
    sizes = [*ties, 1280 * MIB, 1024 * MIB - 1, 1023, *(seeded.getrandbits(34) for _ in range(12))]
    for size in sizes:
        (lab.dir / "x.csv").write_text(f"timestamp,memory_allocated\n1,{size}\n2,{size}\n")
        text = re.search(r"allocated +(\S+ \S+)", lab.memprof("analyze", "x.csv").stdout)[1]
        assert browser.value(f"size({size})") == text
    assert browser.value(f"size({1280 * MIB})") == "1.2 GiB"


def test_an_oom_opens_on_its_climb_with_the_post_mortem_and_what_would_fit(lab, show, jobs):
    page, job = show("trainer"), jobs("trainer")
    finding = job.summary["findings"][0]
    state, card = finding["post_mortem"], page.text(".finding")
    answer = lab.memprof("whatif", job.path).stdout.splitlines()

    assert page.text("#views [aria-pressed=true]") == "Climb to the OOM"
    assert 0.9 < page.share_of(state["seconds"]) < 1 and page.moment() == state["seconds"]
    assert page.traces()["allocated"]["y"][0] < 0.2 * max(page.traces()["allocated"]["y"])
    assert f"at {state['seconds']:.3f} s, step 1" in card
    assert state["held_by"][0]["path"] in card and location(state["requested_at"]) in card
    assert answer[0] in card and answer[1] in card and "gradient_checkpointing=True" in card
    assert finding["advice"].replace("`", "") in card
    parts = page.exact_bytes("#post-mortem td.size")
    assert parts[0] == state["allocated_bytes"] and state["free_bytes"] in parts
    assert state["held_by"][0]["bytes"] in parts

    then = json.loads(lab.memprof(*page.command("#moment"), "--format", "json").stdout)["findings"]
    assert [(it["cause"], it["held_by"]) for it in then] == [
        (it["cause"], it["held_by"]) for it in job.summary["findings"]
    ]

    page.click(page.find(".oom-stack > summary"))
    assert len(page.find_all(".oom-stack li:not(.fold)")) == len(state["stack"])
    assert "trainer.train()" in page.text(".oom-stack")
    page.click_at(0.3)
    assert not page.find_all("#post-mortem")
    page.press_button("Show the post-mortem")
    assert page.moment() == state["seconds"] and page.find_all("#post-mortem")


def test_a_box_of_the_flame_graph_gives_its_whole_stack_and_a_way_back(show, leak):
    page = show("leak")
    page.press_button("End", "#moment")
    (site,) = [
        it for it in leak.process()["sites"] if it["device"] == "gpu:0" and location(it) == LEAK
    ]
    boxes = len(page.find_all("#flame .box"))
    page.click(page.boxes()[LEAK])

    assert page.text("#stack .marked").startswith(LEAK) and site["file"] in page.text("#stack")
    assert page.text("#flame > .box:not(.caller)").replace("\n", "").startswith(LEAK)
    assert re.match(r"\+\d+\slinear.py", page.find_all("#flame .box")[-1].text)
    assert "linear.py" not in page.text("#stack")
    page.click(page.find_all("#stack summary")[-1])
    assert "torch/nn/modules/linear.py" in page.text("#stack")
    calls = [
        it.get_attribute("textContent") for it in page.find_all("#stack li > code:first-child")
    ]
    assert calls[:2] == [location(it) for it in site["stack"][::-1][:2]] and len(calls) > 5

    page.click(page.find("#unzoom"))
    assert len(page.find_all("#flame .box")) == boxes and not page.find_all("#stack")
    page.click(page.find_all("#flame button.box")[1])
    page.type(Keys.ESCAPE)
    assert not page.find_all("#unzoom")
    page.click(page.find("#sites .site button"))
    assert page.text("#stack .marked").startswith(LEAK)


def test_variables_follow_the_moment_and_holders_and_modules_have_trees(show, leak):
    page = show("leak")
    page.press_button("End", "#moment")
    (kept,) = [it for it in leak.device()["held_by"] if it["path"] == "predictions[*]"]
    assert "predictions[*]" in page.text("#variables tr")
    assert page.exact_bytes("#variables .size")[0] == kept["bytes"]
    assert page.exact_bytes("#holders .size")[0] == kept["bytes"]
    names = [it.text for it in page.find_all("#holders .tree code")]
    assert names[:2] == ["predictions[*]", "step"]
    assert names[names.index(".optimizer.state[*]") + 1] == "['exp_avg']"
    assert "40 × float32 [8, 128, 1000]" in page.text("#holders")
    modules = page.text("#modules").replace("\xa0", " ")
    assert "× Linear)" in modules and "parameters: 4 × float32 [1024, 256]" in modules
    late_and_cut = """nearestWalk({history: chosenHistory(), walks: [
        {seconds: STATE.moment.time / 1e9 - 0.1, explained: 1},
        {seconds: STATE.moment.time / 1e9 + 5, explained: 1, isCut: true}]})"""
    assert page.browser.value(late_and_cut) == 1

    page.press_button("Typical step")
    page.click_at(0.9)
    rows = zip(page.find_all("#variables tr"), page.exact_bytes("#variables .size"), strict=True)
    (then,) = [size for row, size in rows if "predictions[*]" in row.text]
    assert 0.3 * kept["bytes"] < then < 0.7 * kept["bytes"]


def test_the_segment_map_has_holes_first_a_key_and_every_segment(show, jobs):
    page = show("trainer")
    count = jobs("trainer").device()["cache"]["segment_count"]

    def rows():
        kinds = [it.get_attribute("class") for it in page.find_all(".map tr[class]")]
        times = [
            it.text.removesuffix(" ×") for it in page.find_all(".map tr[class] > :first-child")
        ]
        return kinds, sum(int(it or 1) for it in times)

    kinds, shown = rows()
    assert set(kinds) == {"holes"} and count > 48
    assert f"{count} segments" in page.text("#segment-totals")
    assert f"And {count - shown} more segments" in page.text("#segments")
    assert page.text("#segments .legend").startswith("free\ntransformers/")
    page.press_button("Show all", "#segments")
    kinds, shown = rows()
    assert shown == count and kinds == sorted(kinds, key=["holes", "empty", "full"].index)


@pytest.mark.parametrize(
    ("name", "count"), [("ranks", 3), pytest.param("eight-ranks", 8, marks=FULL)]
)
def test_another_rank_or_theme_keeps_the_zoom_the_metric_and_the_colors(show, name, count):
    page, panels = show(name), [f".panel:nth-child({it + 1})" for it in range(count)]
    assert page.text(".panel.chosen b").startswith(f"rank {count - 1} ")
    moment = page.moment()
    page.press_button("Typical step")
    page.find("#timeline").send_keys("---")
    page.find("#metric").send_keys("by peak")
    view, colors = page.axis("x"), {k: v["color"] for k, v in page.traces("#layers").items()}
    assert all(len(page.traces(panel)["steps"]["x"]) >= 3 * 4 for panel in panels)

    page.click(page.find(f"{panels[0]} .chart"))
    own = {name: it["color"] for name, it in page.traces("#layers").items()}
    assert "rank 0 " in page.text("#moment .heading") and "samples" not in page.text("#moment")
    assert len(own) >= 4 and own.items() < colors.items()
    page.click(page.find(f"{panels[-1]} .chart"))
    assert page.moment() == moment
    page.click(page.find(f"{panels[0]} button"))
    page.find("#picker").send_keys(Keys.ARROW_DOWN)
    page.type(Keys.ARROW_DOWN)
    assert page.text(".panel.chosen b").startswith("rank 2 ")
    assert page.browser.switch_to.active_element == page.find("#picker")

    page.set_scheme("dark")
    assert [page.axis("x", chart) for chart in ["#timeline", "#layers", *panels]] == [view] * (
        count + 2
    )
    assert page.find("#metric").get_attribute("value") == "peak_memory"
    peaks = page.browser.value("chosenTrack().functions.map((it) => it.peak_bytes)")
    assert page.browser.value("document.getElementById('comparison').data[0].x") == peaks
    page.point(0.5, panels[1]).double_click().perform()
    (whole,) = {tuple(page.axis("x", chart)) for chart in ["#timeline", "#layers", *panels]}
    assert whole[0] < view[0] and page.text("#views [aria-pressed=true]") == "Whole run"


def test_a_stretch_of_one_file_among_several_keeps_all_findings_and_one_clock(lab, browser, jobs):
    files = [
        jobs("leak").path,
        jobs("trainer").path,
        TESTS.parent / "memprof/tests/imported/oom-2.1.2.log",
    ]
    lab.memprof("plot", *files, "--output", "all.html")
    page = Dashboard(browser, lab.dir / "all.html")
    verdict, findings = page.text("#verdict"), page.find("#findings").get_attribute("textContent")
    lab.memprof(*page.command(".oom-fit"))
    check_moment(lab, page)
    page.press_button("Show on the timeline", ".finding:last-of-type")
    moment = page.moment()
    assert 0 < page.share_of(moment) < 1 and moment < 3600

    lab.memprof("plot", *files, "--from", moment - 0.01, "--to", moment + 0.01, "-o", "part.html")
    page = Dashboard(browser, lab.dir / "part.html")
    assert page.text("#verdict") == verdict and not page.find_all(".panel")
    assert len(page.find_all(".finding")) == findings.count("Fix: ")
    assert page.moment() == moment and check_moment(lab, page)


def test_each_gpu_of_a_log_has_its_samples(lab, browser):
    header = "timestamp, index, memory.used [MiB], memory.total [MiB]\n"
    row = "2026/12/01 10:00:{:02}.000, {}, {} MiB, 40960 MiB\n"
    rows = [row.format(at, gpu, 1000 * gpu + 10 * at + 5) for at in range(50) for gpu in range(2)]
    (lab.dir / "smi.csv").write_text(header + "".join(rows))
    lab.memprof("plot", "smi.csv", "--from", 10, "--to", 20, "--output", "x.html")
    page = Dashboard(browser, lab.dir / "x.html")
    for gpu, panel in enumerate(page.find_all(".panel .chart")):
        page.click(panel)
        page.click_at(0.35)
        assert page.exact_bytes("#moment-totals .size") == [None, None, (1000 * gpu + 135) * MIB]
    assert gpu == 1 and page.axis("x") == pytest.approx([10, 20])


@pytest.mark.parametrize("name", ["oom-2.1.2.log", "trace-2.1.2.json.gz", "timeline-2.1.2.json.gz"])
def test_a_click_never_falls_between_the_events_of_one_time(lab, browser, name):
    path = TESTS.parent / "memprof/tests/imported" / name
    lab.memprof("plot", path, "--output", "x.html")
    page = Dashboard(browser, lab.dir / "x.html")
    page.press_button("Whole run")
    for share in [0.005, 0.02, 0.8]:
        page.click_at(share)
        report = lab.analyze(path, flags=["--at", page.moment()]).device()
        assert page.exact_bytes("#moment-totals .size") == [report[it] for it in TOTALS]


def oklab(color):
    channels = [int(color[at : at + 2], 16) / 255 for at in [1, 3, 5]]
    linear = [it / 12.92 if it <= 0.04045 else ((it + 0.055) / 1.055) ** 2.4 for it in channels]
    cones = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
    axes = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]

    def times(matrix, vector):
        return [sum(a * b for a, b in zip(row, vector, strict=True)) for row in matrix]

    return times(axes, [it ** (1 / 3) for it in times(cones, linear)])


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize(
    "name",
    [
        "trainer",
        "ranks",
        *(pytest.param(it, marks=FULL) for it in ["leak", "eight-ranks", "snapshot"]),
    ],
)
def test_nothing_is_cut_at_1024_pixels_and_the_colors_differ(show, name, scheme):
    page = show(name, scheme=scheme, width=1024)
    page.click(page.find_all("#flame button.box")[2])
    assert page.browser.value("innerWidth") == 1024 and page.cut_texts() == []
    page.drag(0.88, 0.9)
    assert page.cut_texts() == []

    names = ["surface", "other", *(f"color-{it}" for it in range(12))]
    colors = page.browser.value(f"{names}.map(themeColor)")
    pairs = itertools.combinations(colors, 2)
    # A difference of 0.02 can just be seen.
    assert [it for it in pairs if math.dist(*map(oklab, it)) < 0.1] == []
    layers = [it["color"] for it in page.traces("#layers").values() if it["color"] in colors]
    assert len(layers) == len(set(layers)) >= 3


@FULL
@pytest.mark.parametrize("files", [1, 32])
def test_a_trace_that_does_not_compress_stays_under_15_mb(lab, browser, files):
    (lab.dir / "runs").mkdir()
    lab.call(EXAMPLES / "synthetic", "noise", 1_500_000 // min(files, 8), "runs/0.memprof")
    for number in range(1, files):
        (lab.dir / f"runs/{number}.memprof").hardlink_to(lab.dir / "runs/0.memprof")
    lab.memprof("plot", "runs", "--output", "x.html")
    page = Dashboard(browser, lab.dir / "x.html")

    assert (lab.dir / "x.html").stat().st_size < 15e6
    assert len(page.find_all(".panel")) == (files > 1) * files
    assert (
        page.exact_bytes("#moment-totals .size")[0]
        == lab.analyze("runs/0.memprof").device()["peak_allocated_bytes"]
    )
