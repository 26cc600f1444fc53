"""Each kind of plot, as a page in a real browser and as an image."""

import re
from xml.etree import ElementTree

import pytest
from PIL import Image

from support import EXAMPLES, JOBS, MIB
from support.dashboard import Dashboard
from support.events import line_of

LEAK = f"leaky_training.py:{line_of(JOBS / 'leaky_training.py', '# The leak.')}"


def plot(lab, recording, name, *flags):
    lab.memprof("plot", recording, "--output", name, *flags)
    return lab.dir / name


def text_in(svg):
    return " ".join(" ".join(ElementTree.parse(svg).getroot().itertext()).split())


def test_the_dashboard_leads_with_the_leak_and_fetches_nothing(lab, leak, browser):
    page = Dashboard(browser, plot(lab, leak.path, "x.html"))

    assert page.text("#verdict") == "Verdict: a leak in predictions[*]."
    assert LEAK in page.text("#findings").split("Fix:")[0]
    for chart in ["timeline", "layers", "comparison", "heatmap"]:
        assert page.find_all(f"#{chart} .main-svg"), chart
    assert "live tensors" in page.text("#breakdown")
    assert browser.errors() == []
    assert browser.value("performance.getEntriesByType('resource')") == []


def test_the_dashboard_follows_a_dark_theme(lab, leak, browser):
    page, shades = plot(lab, leak.path, "x.html"), []
    for scheme in ["light", "dark"]:
        browser.open(page, scheme)
        shade = browser.value("getComputedStyle(document.body).backgroundColor")
        shades.append(int(shade.split(",")[1]))

    assert shades[0] > 200 and shades[1] < 60


def test_names_stay_text(lab, hostile_names, browser):
    page = Dashboard(browser, plot(lab, hostile_names, "x.html"))
    page.click(next(box for label, box in page.boxes().items() if "<img" in label))

    assert "</script><img" in page.tooltip(0.98, "#layers")[0]
    for part in ["heatmap", "sites", "stack", "layers-legend"]:
        assert "</script><img" in page.find(f"#{part}").get_attribute("textContent"), part
    assert not browser.find_elements("tag name", "img")
    assert "</script><img" in text_in(plot(lab, hostile_names, "x.svg", "--kind", "heatmap"))


def test_a_flame_graph_of_many_stacks_says_what_it_folded(lab, browser):
    lab.call(EXAMPLES / "synthetic", "sites", 2000, lab.recording)
    page = Dashboard(browser, plot(lab, lab.recording, "x.html"))
    page.press_button("End")

    assert page.find_all("#flame .box")[-1].text.startswith("2,000 smaller calls")
    assert page.exact_bytes("#flame .size")[-1] == 2000 * 512
    assert browser.errors() == []


@pytest.mark.parametrize("kind", ["timeline", "comparison", "heatmap"])
def test_a_single_plot_in_each_format(lab, leak, browser, kind):
    flags = ["--kind", kind, "--size", "8x5", "--dpi", 50, "--palette", "colorblind"]
    browser.open(plot(lab, leak.path, "x.html", *flags))
    image = Image.open(plot(lab, leak.path, "x.png", *flags))
    text = text_in(plot(lab, leak.path, "x.svg", *flags))

    assert browser.find_elements("css selector", f"#{kind} .main-svg")
    assert image.size == (400, 250) and len(image.getcolors(1 << 20)) > 20
    assert ("allocated" if kind == "timeline" else "evaluate") in text


def test_each_palette_and_metric_draws_a_different_image(lab, leak):
    palettes = ["viridis", "deep", "muted", "bright", "pastel", "dark", "colorblind"]
    choices = [["--palette", name] for name in palettes]
    choices += [["--metric", "execution_time"], ["--metric", "peak_memory"], ["--font-size", 20]]
    images = {plot(lab, leak.path, "x.svg", "-k", "comparison", *it).read_text() for it in choices}

    assert len(images) == len(choices)


def test_analyze_writes_every_plot_and_compare_overlays_two_runs(lab, leak, hostile_names, browser):
    lab.memprof("analyze", leak.path, "--visualization", "--plot-dir", "plots")
    lab.memprof("compare", leak.path, hostile_names, "--output", "both.html")
    page = Dashboard(browser, lab.dir / "both.html")

    assert len(list((lab.dir / "plots").iterdir())) == 4
    assert [it.text.split(":")[0] for it in page.find_all(".legend > span")] == ["before", "after"]
    assert "before: trace.memprof" in page.tooltip(0.9)[1]


@pytest.mark.parametrize(
    ("flags", "valid"),
    [(["-o", "x.gif"], ".svg"), (["--palette", "jet"], "colorblind"), (["-k", "pie"], "heatmap")],
)
def test_an_unknown_choice_lists_the_valid_ones(lab, leak, flags, valid):
    assert valid in lab.memprof("plot", leak.path, *flags, code=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plot --from 2 --to 1", "--from must be earlier than --to"),
        ("plot --from 9999", "no process ran between --from and --to"),
        ("plot --to -1", "seconds since the recording's start"),
        ("plot --from 1 --kind heatmap", "--kind dashboard or timeline"),
        ("analyze --at soon", "seconds since the recording's start"),
    ],
)
def test_a_bad_time_says_what_to_give(lab, leak, arguments, message):
    assert message in lab.memprof(*arguments.split(), leak.path, code=1).stderr


def test_an_image_of_a_stretch_has_only_that(lab, leak):
    peak = leak.device()["peak_allocated_seconds"]
    flags = ["--kind", "timeline", "--from", peak - 0.004, "--to", peak + 0.001]
    ticks = text_in(plot(lab, leak.path, "x.svg", *flags)).split()
    times = [float(it) for it in ticks if re.fullmatch(r"\d+\.\d{3,}", it)]

    assert len(times) >= 3 and all(peak - 0.004 <= it <= peak + 0.001 for it in times)


def test_an_image_of_a_stretch_refits_its_size_axis(lab):
    rows = [f"{100 + at},{(1000 + 2 * at) * MIB}\n" for at in range(50)]
    (lab.dir / "x.csv").write_text("timestamp,memory_allocated\n" + "".join(rows))

    def ticks(*flags):
        words = text_in(plot(lab, "x.csv", "x.svg", "--kind", "timeline", *flags)).split()
        return [float(it) for it in words if re.fullmatch(r"[\d.]+", it)]

    sizes = [it for it in ticks("--from", 10, "--to", 20) if not 10 <= it <= 20]
    assert len(sizes) >= 3 and all(1015 <= it <= 1045 for it in sizes)
    assert 500 in ticks(), "the whole run starts at zero"


def test_a_report_at_a_moment_says_so_and_one_after_the_end_is_the_whole(lab, leak):
    peak = leak.device()["peak_allocated_seconds"]
    then, late = (lab.memprof("analyze", leak.path, "--at", it) for it in [peak, "1h"])
    report = lab.analyze(leak.path, flags=["--at", peak])

    assert report.device()["allocated_bytes"] == leak.result["peak_allocated_bytes"]
    assert report.summary["at_seconds"] == peak and "at_seconds" not in leak.summary
    assert f"up to {peak} s" in then.stdout and f"Largest at {peak} s" in then.stdout
    assert late.stdout == lab.memprof("analyze", leak.path).stdout and "whole run" in late.stderr


def test_an_empty_recording_gets_a_message(lab):
    lab.memprof("monitor", "--duration", 0.2, "-o", lab.recording)

    assert "no process" in lab.memprof("plot", lab.recording, "-o", "x.png", code=1).stderr
    assert "no process" in lab.memprof("export", lab.recording, "-o", "x.csv", code=1).stderr
    assert not list(lab.dir.glob("x.*"))
