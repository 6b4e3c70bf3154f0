"""Start `torchrelay ui`, and use its pages as a person would."""

import os
import shlex
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from tests.cli.history.browser import FLAWS
from tests.support.backends import TORCHRELAY

WIDE, PHONE = 1280, 360
TIMEOUT_MS = 120_000
_FOREIGN_ELEMENTS = "body :is(script, iframe, style, [onerror], img:not(.brand img), a[href^='//'])"

expect.set_options(timeout=TIMEOUT_MS)


class Server:
    def __init__(self, process):
        self.process = process
        self.url = process.stdout.readline().strip()

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait()


@contextmanager
def serving(*flags, env=None):
    with tempfile.TemporaryFile("w+") as errors:
        command = [TORCHRELAY, "ui", *map(str, flags)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=env) as process:
            try:
                yield Server(process)
            finally:
                process.kill()
                errors.seek(0)
                print(said := errors.read())
        assert "Traceback" not in said


class Tab:
    """With DASHBOARD_SHOTS set to a directory, `check` leaves screenshots there."""

    def __init__(self, browser, label):
        # The pages must work under their policy, and be harmless even where it is ignored.
        ignores_policy = label == "local"
        self.page = browser.new_page(
            viewport={"width": WIDE, "height": 900}, bypass_csp=ignores_policy, reduced_motion="reduce"
        )
        self.page.set_default_timeout(TIMEOUT_MS)
        self.url = ""
        self._label, self._requests, self._errors = label, [], []
        self.page.on("request", lambda request: self._requests.append(request.url))
        for event in ("pageerror", "dialog"):
            self.page.on(event, lambda error: self._errors.append(error))

    def connect(self, server):
        self.page.goto("about:blank")
        self._requests.clear()
        self.url = server.url
        return self.open("")

    def open(self, path):
        self.page.goto(self.url + path)
        return self.page

    def shows(self, selector, text):
        """Wait until the first match has that text, with no reload."""
        expect(self.page.locator(selector).first).to_contain_text(text, use_inner_text=True)

    def press(self, name):
        """Reach a link or button with the Tab key alone, and press Enter."""
        target = self.page.locator(":is(a, button):visible").filter(has_text=name).first
        target.wait_for()
        for _ in range(100):
            if target.evaluate("element => element === document.activeElement"):
                return self.page.keyboard.press("Enter")
            self.page.keyboard.press("Tab")
        raise AssertionError(f"the Tab key does not reach {name}")

    def run_command(self, section):
        """Return the output of the command that a part of the page shows."""
        shown = self.page.inner_text(f"{section} .command code")
        command = shown.replace("torchrelay", shlex.quote(TORCHRELAY), 1)
        return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout

    def figures(self, section):
        return self.page.eval_on_selector_all(
            f"{section} .headlines .card",
            "cards => Object.fromEntries(cards.map(card => [...card.children].map(each => each.innerText)))",
        )

    def check(self, name):
        """Check what must hold of every view: at either width, no text overlaps or sticks out."""
        for width in (PHONE, WIDE):
            self.page.set_viewport_size({"width": width, "height": 900})
            assert self.page.evaluate(FLAWS) == [], f"{name} at {width} px"
            if folder := os.environ.get("DASHBOARD_SHOTS"):
                for scheme in ("dark", "light"):
                    self.page.emulate_media(color_scheme=scheme)
                    file = Path(folder, f"{self._label}-{name}-{width}-{scheme}.png")
                    self.page.screenshot(path=file, full_page=True)
        assert self.page.locator(_FOREIGN_ELEMENTS).count() == 0
        assert not set("\x1b\x07\u202e") & set(self.page.content())
        assert [each for each in self._requests if not each.startswith(self.url)] == []
        assert self._errors == []
