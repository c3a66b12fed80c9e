"""Opens every page of an installed Tilescope in a browser. .ci/install runs this with the command's path."""

import shutil
import sys
from urllib.parse import urljoin

from servers import CHROMIUM, chromium, running_server

PATIENCE_MS = 300_000


def check(page, address):
    errors = []
    page.on("pageerror", errors.append)
    page.set_default_timeout(PATIENCE_MS)
    page.goto(address)
    page.wait_for_selector("[data-state=correct]")
    page.get_by_role("tab", name="Roofline").click()
    page.wait_for_selector("[data-key=sweep] .point")
    others = [link.get_attribute("href") for link in page.locator("nav a:not([aria-current])").all()]
    assert others
    for path in others:
        page.goto(urljoin(address, path))
        page.wait_for_selector(".ts-view .card")
        assert not page.locator("[data-key=failure]").count(), path
    assert not errors, errors


if __name__ == "__main__":
    with (
        running_server([sys.argv[1], "--port", "0", "--no-browser"]) as (_, address),
        chromium(next(filter(None, map(shutil.which, CHROMIUM)))) as browser,
    ):
        check(browser.new_page(), address)
