"""Starts `tilescope` and a browser, for the tests and the benchmark."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

TILESCOPE = [sys.executable, "-c", "import sys; from tilescope.app.cli import main; sys.exit(main())"]
CHROMIUM = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def running_server(command=(*TILESCOPE, "--port", "0", "--no-browser")):
    """Yields the process and its address."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = next(filter(None, (re.search(r"http://\S+", line) for line in server.stdout)))
            yield server, found[0]
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.wait(30)
            finally:
                server.kill()


@contextmanager
def chromium(program):
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update", "--no-pings"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=flags + ["--no-sandbox"] * (os.geteuid() == 0)
        )
        yield browser
        browser.close()
