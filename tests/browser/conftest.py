import pytest
from playwright.sync_api import expect

from servers import CHROMIUM, chromium, running_server

PATIENCE_MS = 300_000  # only a failing test waits this long


class Browser:
    """One tab on the Workbench, used as a person uses it."""

    def __init__(self, page, address):
        self.page, self.address, self.troubles = page, address, []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: self.troubles.append(str(error)))
        page.on("dialog", lambda dialog: (self.troubles.append("a script ran"), dialog.dismiss()))
        page.on("request", self._note_request)

    def _note_request(self, request):
        if not request.url.startswith((self.address, "blob:", "data:")):
            self.troubles.append(f"asked {request.url}")

    def __getitem__(self, key):
        return self.page.locator(f'[data-key="{key}"]').first

    def load(self, query=""):
        self.page.goto(self.address + query)
        self["result"].wait_for()
        self.finish()

    def answered(self):
        self.page.locator(".panel[aria-busy=true]").first.wait_for(state="detached")

    def finish(self):
        """Waits for the kernel too. Returns the verdict."""
        self.answered()
        self.page.locator("[data-state=running], [data-key=busy]").first.wait_for(state="detached")
        return self["result"].get_attribute("data-state")

    def reveal(self, key):
        self[key].evaluate("control => control.closest('details')?.setAttribute('open', '')")
        return self[key]

    def set(self, **values):
        for key, value in values.items():
            control = self.reveal(key)
            if control.locator("select").count():
                control.locator("select").select_option(value)
            else:
                control.locator("[type=text]").fill(str(value))
                control.locator("[type=text]").press("Enter")
            self.answered()

    def press(self, name, role="button"):
        self.page.get_by_role(role, name=name, exact=True).click()
        self.answered()

    def upload(self, key, name, content):
        with self.page.expect_file_chooser() as chooser:
            self.reveal(key).locator("button").click()
        with self.page.expect_request(lambda request: request.method == "POST"):
            chooser.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})
        self[key].locator("button:enabled").wait_for()

    def download(self, name):
        with self.page.expect_download() as download:
            self.press(name)
        return download.value.path().read_text()

    def figure(self, key):
        return self[key].locator(".value").inner_text()


@pytest.fixture(scope="package")
def tab(need_program):
    expect.set_options(timeout=PATIENCE_MS)
    with chromium(need_program(*CHROMIUM)) as browser, running_server() as (_, address):
        opened = Browser(browser.new_page(viewport={"width": 1440, "height": 900}), address)
        opened.load()
        yield opened


@pytest.fixture
def bench(tab):
    """A page load is slow, so the tests share one, and each starts from the opening experiment."""
    tab.set(example="A small prefill")
    tab.finish()
    yield tab
    troubles, tab.troubles[:] = list(tab.troubles), []
    assert not troubles and not tab["failure"].count()
