"""Headless Chromium, for the page."""

import os
import shutil

from selenium import webdriver

from tests.support.servers import free_port

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
]


def is_present():
    return shutil.which("chromium") and shutil.which("chromedriver")


class Browser(webdriver.Chrome):
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        for flag in FLAGS:
            options.add_argument(flag)
        if os.geteuid() == 0:
            options.add_argument("--no-sandbox")
        super().__init__(options, webdriver.ChromeService(shutil.which("chromedriver"), port=free_port()))

    def show(self, path, now, width=1280, height=900, scheme="light", fragment="", scripts=True):
        """Open a page as if it were `now`."""
        self.get("about:blank")
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        clock = {"source": f"Date.now = () => {now * 1000}"}
        added = self.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", clock)
        self.get(path.as_uri() + fragment)
        self.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", added)

    def one(self, selector):
        return self.find_element("css selector", selector)

    def all(self, selector):
        return [each for each in self.find_elements("css selector", selector) if each.is_displayed()]

    def press(self, *keys):
        webdriver.ActionChains(self).send_keys(*keys).perform()
        return self.switch_to.active_element
