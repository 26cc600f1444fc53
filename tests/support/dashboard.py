"""A dashboard in the browser, worked with real mouse and key events and read as a user reads it."""

import base64
import gzip
import re
import shlex

from selenium.webdriver import ActionChains

from .lab import wait_until

# The texts that reach beyond what shows them, or over each other in a chart.
CUT_TEXTS = """
    const boxOf = (it) => it.getBoundingClientRect();
    const isOutside = (a, b) => a.left < b.left - 1 || a.right > b.right + 1;
    const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
    const cut = [];
    for (const chart of document.querySelectorAll(".js-plotly-plot")) {
        const texts = [...chart.querySelectorAll("text")].filter((it) => it.textContent.trim());
        const boxes = texts.map(boxOf), whole = boxOf(chart);
        const isBad = (box, index) => isOutside(box, whole) || box.top < whole.top - 1
            || box.bottom > whole.bottom + 1
            || boxes.slice(0, index).some((it) => overlap(it, box));
        cut.push(...texts.filter((_, index) => isBad(boxes[index], index)));
    }
    for (const it of document.querySelectorAll("section *:not(svg, svg *, .box *), header *")) {
        const box = boxOf(it);
        if (box.width && isOutside(box, boxOf(it.closest("section, header")))) cut.push(it);
    }
    const page = document.documentElement;
    const isTooWide = page.scrollWidth > page.clientWidth;
    return [...cut.map((it) => it.textContent), ...(isTooWide ? ["the page"] : [])];
"""


def unpacked(path):
    """A dashboard's file, with its histories as text."""

    def unpack(match):
        return gzip.decompress(base64.b64decode(match[1]))

    contents, count = re.subn(rb'(?<="history":)"([\w+/=]+)"', unpack, path.read_bytes())
    assert count > 0
    return contents


class Dashboard:
    def __init__(self, browser, path, scheme="light", width=1280):
        self.browser = browser
        browser.set_window_size(width, 1000)
        browser.open(path, scheme)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def find_all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def text(self, selector):
        return self.find(selector).text

    def boxes(self):
        """The flame graph's boxes by their labels, which the page may show shortened."""
        labels = self.find_all("#flame .label")
        return {it.get_attribute("textContent"): it for it in labels}

    def actions(self):
        return ActionChains(self.browser, duration=0)

    def click(self, element):
        self.scroll_to(element)
        self.actions().move_to_element(element).click().perform()

    def press_button(self, text, inside="main"):
        (button,) = [it for it in self.find_all(f"{inside} button") if it.text == text]
        self.click(button)

    def type(self, *keys):
        self.actions().send_keys(*keys).perform()

    def scroll_to(self, element):
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)

    def point(self, share, chart="#timeline", actions=None, height=0):
        """Moves the mouse to a share of the chart's time axis."""
        area = self.find(f"{chart} .area")
        self.scroll_to(area)
        offset = round((share - 0.5) * area.rect["width"])
        return (actions or self.actions()).move_to_element_with_offset(area, offset, height)

    def click_at(self, share, chart="#timeline"):
        self.point(share, chart).click().perform()

    def drag(self, start, end, chart="#timeline"):
        self.point(end, chart, self.point(start, chart).click_and_hold()).release().perform()

    def tooltip(self, share, chart="#timeline", height=0):
        """Returns its whole text, and its rows by name."""
        self.point(share, chart, height=height).perform()
        cells = [cell.text for cell in self.find_all("#tooltip td")]
        return self.text("#tooltip"), dict(zip(cells[::2], cells[1::2], strict=True))

    def axis(self, name, chart="#timeline"):
        return self.browser.value(
            f"document.querySelector('{chart} .plot').layout.{name}axis.range"
        )

    def share_of(self, seconds):
        start, end = self.axis("x")
        return (seconds - start) / (end - start)

    def traces(self, chart="#timeline"):
        """The named traces that are drawn, each with its points in view and its color."""
        describe = "(it) => [it.name, {x: it.x, y: it.y, color: it.line?.color}]"
        traces = f"document.querySelector('{chart} .plot').data.filter((it) => it.name)"
        return dict(self.browser.value(f"{traces}.map({describe})"))

    def exact_bytes(self, selector):
        """The sizes in the elements, which have their bytes as titles."""
        titles = self.browser.value(
            f"[...document.querySelectorAll('{selector}')].map((it) => it.title)"
        )
        return [int(it.split()[0].replace(",", "")) if it else None for it in titles]

    def command(self, inside):
        """The arguments of a command that the page suggests."""
        program, *arguments = shlex.split(self.text(f"{inside} .command"))
        assert program == "memprof"
        return arguments

    def moment(self):
        return float(self.command("#moment")[-1])

    def sites(self):
        """Every site of the moment's table, with its bytes."""
        while more := [it for it in self.find_all("#sites button") if it.text == "show more"]:
            self.click(more[0])
        names = self.browser.value(
            "[...document.querySelectorAll('#sites .site button')].map((it) => it.title)"
        )
        return sorted(zip(names, self.exact_bytes("#sites .site > .size"), strict=True))

    def set_scheme(self, scheme):
        before = self.traces()["allocated"]["color"]
        self.browser.set_scheme(scheme)
        wait_until(lambda: self.traces()["allocated"]["color"] != before, "the other theme")

    def cut_texts(self):
        return self.browser.execute_script(CUT_TEXTS)
