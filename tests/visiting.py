"""The static site in a real Chromium, driven as a visitor would."""

import importlib.util
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

LOADING_MS = 120_000

_spec = importlib.util.spec_from_file_location("web_build", Path(__file__).resolve().parents[1] / "web" / "build.py")
web_build = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(web_build)


@contextmanager
def chromium():
    """It can resolve no name, so it reaches only loopback."""
    from playwright.sync_api import sync_playwright

    offline = ["--disable-background-networking", "--disable-component-update"]
    offline.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)


@contextmanager
def served(folder):
    """The address of a site in `folder`."""
    with web_build.server_for(folder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


class Visit:
    def __init__(self, browser, address, **options):
        self.address = address
        self.requests, self.faults = [], []
        context = browser.new_context(**options)
        context.on("request", self.requests.append)
        self.page = page = context.new_page()
        page.set_default_timeout(LOADING_MS)
        page.on("pageerror", self.faults.append)
        page.on("console", lambda message: message.type == "error" and self.faults.append(message.text))
        page.on("dialog", lambda dialog: (self.faults.append(dialog), dialog.dismiss()))
        page.goto(address)

    def settle(self):
        """Waits until the page has been idle for a moment."""
        self.page.evaluate(
            """async () => {
              const busy = () => !document.querySelector("#status progress").hidden
                || document.querySelector("#result[aria-busy=true]:not([hidden])");
              for (let idle = 0; idle < 16; idle = busy() ? 0 : idle + 1) await new Promise((go) => setTimeout(go, 25));
            }"""
        )

    def give(self, *files, button="[data-choose='']:visible"):
        with self.page.expect_file_chooser() as chooser:
            self.page.click(button)
        chooser.value.set_files(list(files))
        self.settle()

    def ask(self, **fields):
        for name, value in fields.items():
            field = self.page.locator(f"#question [name={name}]")
            field.select_option(value) if name in ("kind", "unit", "precision", "weights") else field.fill(value)
        self.settle()

    def open_row(self, device):
        row = self.page.locator(f"details[data-device='{device}']")
        row.locator("summary").press("Enter")
        self.settle()
        return row

    def saved(self, kind):
        with self.page.expect_download() as download:
            self.page.click(f"[data-save={kind}]")
        return Path(download.value.path()).read_text("utf-8")

    @property
    def error(self):
        return self.page.text_content("#error")
