"""The page's main path in Chromium and in Firefox, against a real daemon and broker.

It uses Selenium, since Playwright cannot drive Debian's Firefox ESR.
"""

import os
import time

import numpy as np
import pytest
from selenium import webdriver
from selenium.common.exceptions import WebDriverException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

from shm_daemon.simulation.rotor import Rotor, RotorSimulator
from tests.servers import find_program, wait_until
from tests.web.live_rig import make_config, publish_signal

TOKEN = "a token with ünlauts"
TIMEOUT_S, POLL_INTERVAL_S = 60, 0.1


def start_chromium(download_directory):
    options = webdriver.ChromeOptions()
    options.binary_location = find_program("chromium")
    for flag in "headless", "disable-background-networking", "disable-component-update":
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.add_experimental_option("prefs", {"download.default_directory": download_directory})
    return webdriver.Chrome(options, webdriver.ChromeService(find_program("chromedriver")))


def start_firefox(download_directory):
    options = webdriver.FirefoxOptions()
    options.binary_location = find_program("firefox-esr")
    options.add_argument("--headless")
    options.set_preference("browser.download.folderList", 2)  # the directory below
    options.set_preference("browser.download.dir", download_directory)
    return webdriver.Firefox(options, webdriver.FirefoxService(find_program("geckodriver")))


BROWSERS = {
    "chromium": (start_chromium, "chromedriver"),
    "firefox-esr": (start_firefox, "geckodriver"),
}


class Page:
    """Each method retries until the page allows it, since the page redraws by itself."""

    def __init__(self, driver, download_directory):
        self.driver, self._download_directory = driver, download_directory
        self._wait = WebDriverWait(driver, TIMEOUT_S, POLL_INTERVAL_S, [WebDriverException])

    def find_all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def wait_for_text(self, selector, text):
        def has_text(_driver):
            return any(text in e.get_property("textContent") for e in self.find_all(selector))

        self._wait.until(has_text, f"{selector} lacks {text!r}")

    def use_element(self, selector, action, text=""):
        """Call `action` with the first displayed element of `selector` that contains `text`."""

        def try_action(_driver):
            for element in self.find_all(selector):
                if element.is_displayed() and text in element.text:
                    action(element)
                    return True
            return False

        self._wait.until(try_action, f"cannot use {selector} {text!r}")

    def click_button(self, text, scope=""):
        self.use_element(f"{scope} button", lambda button: button.click(), text)

    def fill_input(self, selector, text):
        self.use_element(selector, lambda field: (field.clear(), field.send_keys(text)))

    def submit_command(self, button_text, **fields):
        self.click_button(button_text)
        for name, text in ({"by": "night shift"} | fields).items():
            self.fill_input(f"#command input[name={name}]", text)
        self.use_element("#command .primary", lambda button: button.click())

    def download_file(self, button_text, pattern):
        self.click_button(button_text)
        paths = self._download_directory.glob
        return wait_until(lambda: [p for p in paths(pattern) if p.stat().st_size], TIMEOUT_S)[0]


@pytest.fixture(params=BROWSERS)
def page(request, require_program, tmp_path):
    start_browser, driver_name = BROWSERS[request.param]
    require_program(request.param)
    require_program(driver_name)
    with start_browser(str(tmp_path)) as driver:
        driver.set_window_size(1400, 1000)
        yield Page(driver, tmp_path)


def test_page_follows_rig_from_learning_to_alarm_and_next_article(mosquitto, start_daemon, page):
    rig = {"learning_s": 200, "silence_s": 3600}
    storage = {"capture_after_s": 1}
    daemon = start_daemon(make_config(mosquitto, rig, web={"token": TOKEN}, storage=storage))
    page.driver.get(daemon.url)
    rotor, start_s = Rotor.make_composite(2, 2048.0), time.time()
    simulator = RotorSimulator(rotor)

    for token, expected_error in ("a wrong one", ""), (TOKEN, "That is not the token."):
        page.wait_for_text("#sign-in-error", expected_error)
        page.fill_input("input[name=token]", token)
        page.click_button("Sign in")
    page.wait_for_text(".tile .condition", "Unknown")
    for duration_s, condition in (40, "Learning"), (240, "Healthy"):
        publish_signal(mosquitto, simulator, duration_s, start_s)
        page.wait_for_text(".tile .condition", condition)
    page.wait_for_text(".tile", "3,000 rpm")

    simulator.rotor = rotor.scale(frequency=0.93)
    publish_signal(mosquitto, simulator, 48, start_s)
    page.wait_for_text("title", "Damage · Critical alarm · shm-daemon")
    page.wait_for_text(".spectrum .legend", "Changed")
    capture_path = page.download_file("Download capture", "*.npz")
    assert list(np.load(capture_path)["channels"]) == list(simulator.channels)
    page.submit_command("Acknowledge…", comment="stopping the rig")
    page.wait_for_text(".alarms", "by night shift: stopping the rig")
    report_path = page.download_file("Report", "pit.disc-7.html")
    assert "<b>Damage found</b>" in report_path.read_text("utf-8")

    page.submit_command("Mount article…", name="../up")
    page.wait_for_text("#command-error", "../up")
    page.click_button("Cancel", "#command")
    page.submit_command("Mount article…", name="disc-8")
    page.wait_for_text(".tile", "disc-8")
    wait_until(lambda: not page.find_all(".figure"))
    publish_signal(mosquitto, RotorSimulator(rotor, seed=2), 48, start_s + 1000)
    page.use_element("#compared", lambda menu: Select(menu).select_by_value("disc-7"))
    page.wait_for_text(".spectrum .caption", "Reference: disc-7")
    assert "compared_article=disc-7" in page.driver.current_url
    page.submit_command("Learn…", minutes="2")
    page.wait_for_text(".logbook", "began to relearn")
