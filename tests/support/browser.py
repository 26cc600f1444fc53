"""Headless Chromium with no network."""

import shutil

from selenium import webdriver

from .lab import wait_until

FLAGS = """--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync
    --disable-background-networking --disable-component-update --disable-dev-shm-usage
    --window-size=1280,1000"""


class Browser(webdriver.Chrome):
    def __init__(self, directory):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        for flag in [*FLAGS.split(), f"--user-data-dir={directory}"]:
            options.add_argument(flag)
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        super().__init__(options, webdriver.ChromeService(shutil.which("chromedriver")))
        self.set_network_conditions(offline=True, latency=0, throughput=0)

    def set_scheme(self, scheme):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})

    def open(self, path, scheme="light"):
        """Returns how many seconds the page took to draw."""
        self.set_scheme(scheme)
        self.get(path.as_uri())

        def when_ready():
            assert self.errors() == []
            return self.value("document.body.dataset.ready")

        return float(wait_until(when_ready, "the page")) / 1000

    def value(self, expression):
        return self.execute_script(f"return {expression}")

    def errors(self):
        return [entry for entry in self.get_log("browser") if entry["level"] == "SEVERE"]
