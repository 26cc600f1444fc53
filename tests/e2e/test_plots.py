"""The dashboard in a real browser, and the static images."""

from xml.etree import ElementTree

import pytest
from PIL import Image
from selenium.webdriver import ActionChains

from support import EXAMPLES, JOBS, MIB
from support.browser import Browser
from support.events import line_of
from support.lab import wait_until

LEAK = f"leaky_training.py:{line_of(JOBS / 'leaky_training.py', '# The leak.')}"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


def plot(lab, recording, name, *flags):
    lab.memprof("plot", recording, "--output", name, *flags)
    return lab.dir / name


def text_in(svg):
    return " ".join(" ".join(ElementTree.parse(svg).getroot().itertext()).split())


def test_the_dashboard_leads_with_the_leak_and_zooms_and_hovers(lab, leak, browser):
    browser.open(plot(lab, leak.path, "x.html"))

    assert LEAK in browser.find_element("id", "findings").text.split("Fix:")[0]
    for chart in ["timeline", "layers", "peak", "end", "comparison", "heatmap"]:
        assert browser.find_elements("css selector", f"#{chart} .main-svg"), chart
    page = browser.find_element("tag name", "main").text
    assert "Held by: predictions[*]" in browser.find_element("id", "findings").text
    assert "predictions[*]" in browser.find_element("id", "holders").text
    assert "× Linear)" in browser.find_element("id", "modules").text
    assert "Memory breakdown" in page and "Segments and free blocks" in page
    allocated = browser.value("timeline_ = document.getElementById('timeline').data[0]")
    assert max(filter(None, allocated["y"])) * MIB == leak.result["peak_allocated_bytes"]

    area = browser.find_element("css selector", "#timeline .nsewdrag")
    ActionChains(browser).move_to_element_with_offset(area, 450, 0).perform()
    hover = "document.querySelector('#timeline .hoverlayer').textContent"
    wait_until(lambda: "MiB" in browser.value(hover), "the hover")

    def span(chart):
        return browser.value(f"document.getElementById('{chart}')._fullLayout.xaxis.range")

    before = span("timeline")
    ActionChains(browser).click_and_hold().move_by_offset(-200, 0).release().perform()
    wait_until(lambda: span("timeline")[0] > before[0], "the zoom")
    wait_until(lambda: span("layers") == span("timeline"), "the linked axis")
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
    browser.open(plot(lab, hostile_names, "x.html"))

    assert "</script><img" in browser.value("document.getElementById('heatmap').textContent")
    assert not browser.find_elements("tag name", "img")
    assert "</script><img" in text_in(plot(lab, hostile_names, "x.svg", "--kind", "heatmap"))


def test_a_flame_graph_of_many_stacks_says_what_it_folded(lab, browser):
    lab.call(EXAMPLES / "synthetic", "sites", 2000, lab.recording)
    browser.open(plot(lab, lab.recording, "x.html"))

    flame = browser.value("document.getElementById('end').data[0]")
    assert (flame["labels"][-1], flame["values"][-1]) == ("2,000 smaller calls", 2000 * 512)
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
    browser.open(lab.dir / "both.html")

    assert len(list((lab.dir / "plots").iterdir())) == 4
    assert browser.value("document.getElementById('timeline').data.length") == 2


@pytest.mark.parametrize(
    ("flags", "valid"),
    [(["-o", "x.gif"], ".svg"), (["--palette", "jet"], "colorblind"), (["-k", "pie"], "heatmap")],
)
def test_an_unknown_choice_lists_the_valid_ones(lab, leak, flags, valid):
    assert valid in lab.memprof("plot", leak.path, *flags, code=1).stderr


def test_an_empty_recording_gets_a_message(lab):
    lab.memprof("monitor", "--duration", 0.2, "-o", lab.recording)

    assert "no process" in lab.memprof("plot", lab.recording, "-o", "x.png", code=1).stderr
    assert "no process" in lab.memprof("export", lab.recording, "-o", "x.csv", code=1).stderr
    assert not list(lab.dir.glob("x.*"))
