"""A reviewer at a real browser: Debian's Chromium, which can reach nothing but this machine."""

import shutil
import time
from pathlib import Path

from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.common.by import By

_FLAGS = [
    "--headless=new",
    "--no-sandbox",  # Chromium's own sandbox does not start under root, as in a container
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
#: What is left for a page in a window on a screen of 1280 by 720.
SMALL_LAPTOP = 1280, 600


def wait_for(condition, seconds=20):
    """The first true result of ``condition``."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the browser did not get there in time"
        time.sleep(0.02)
    return result


class Browser:
    def __init__(self, downloads):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        for flag in _FLAGS:
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        self.driver = webdriver.Chrome(options, Service(shutil.which("chromedriver")))
        self.downloads = Path(downloads)
        self.downloads.mkdir(parents=True, exist_ok=True)
        self.driver.execute_cdp_cmd(
            "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(self.downloads)}
        )
        self.resize(*SMALL_LAPTOP)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.driver.quit()

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def open(self, page):
        self.driver.get(page if isinstance(page, str) else Path(page).absolute().as_uri())

    def reload(self):
        self.driver.refresh()

    def evaluate(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def press(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def element(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def text(self, selector):
        """What can be seen of an element's text."""
        return self.element(selector).text

    def click(self, words):
        """Click the first visible button with these words on it."""
        buttons = self.driver.find_elements(By.XPATH, f'//button[contains(., "{words}")]')
        next(button for button in buttons if button.is_displayed()).click()

    def double_click(self, selector):
        webdriver.ActionChains(self.driver, duration=0).double_click(self.element(selector)).perform()

    def press_with_shift(self, key):
        webdriver.ActionChains(self.driver).key_down(Keys.SHIFT).send_keys(key).key_up(Keys.SHIFT).perform()

    def new_tab(self, page):
        """Open a page in another tab, and return that tab."""
        self.driver.switch_to.new_window("tab")
        self.resize(*SMALL_LAPTOP)
        self.open(page)
        return self.tab

    @property
    def tab(self):
        return self.driver.current_window_handle

    def turn_to(self, tab):
        self.driver.switch_to.window(tab)

    def close_other_tabs(self):
        first, *others = self.driver.window_handles
        for tab in others:
            self.turn_to(tab)
            self.driver.close()
        self.turn_to(first)

    def labels(self):
        """The labels as text, as T shows them."""
        return self.driver.execute_script(
            """document.getElementById("as-text").click();
            document.getElementById("text-dialog").close();
            document.activeElement.blur();
            return document.getElementById("labels-text").value"""
        )

    def download(self, target):
        """Press D, and move the file that arrives to ``target``."""
        self.press("d")
        return self.take_download(target)

    def take_download(self, target):
        (file,) = wait_for(lambda: [file for file in self.downloads.glob("*.dat") if file.stat().st_size])
        return Path(shutil.move(file, target))

    def load(self, file):
        """Choose a labels file, and return the page's answer."""
        self.evaluate("document.getElementById('message-text').textContent = ''")
        self.element("#file").send_keys(str(file))
        return wait_for(lambda: self.text("#message-text"))

    def errors(self):
        """The scripts' errors and blocked requests since the last call."""
        return [line["message"] for line in self.driver.get_log("browser") if line["level"] == "SEVERE"]
