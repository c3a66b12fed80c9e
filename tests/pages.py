"""Drives a page's panels with no browser: the same messages in, the same blocks out."""

import itertools
import json
import time

from tilescope.app.workbench.bench import Workbench

_batches = map(str, itertools.count())


def walk(blocks):
    for block in blocks:
        yield block
        yield from walk(block.get("tools", []) + block.get("children", []))


class Visit:
    def __init__(self, link="", wait=True, page=Workbench):
        self.bench = page(link)
        self.panels = [self.bench.top, self.bench.view, self.bench.controls, self.bench.toolbar]
        self.downloads = {}
        for panel in self.panels:
            panel.send = lambda message, buffers: self.downloads.update(
                {message["download"]: buffers[0].decode()}
            )
        self.bench.draw()
        if wait:
            self.finish()

    @property
    def experiment(self):
        return self.bench.editor.experiment

    def blocks(self, panels=None):
        return [block for panel in panels or self.panels for block in walk(json.loads(panel.tree)["blocks"])]

    def find(self, key):
        return next((block for block in self.blocks() if block["key"] == key), None)

    def words(self, key):
        found = self.find(key)
        return " ".join(block.get("text", "") for block in walk([found])).strip() if found else ""

    def use(self, key, value=None, wait=True, buffers=()):
        panel = next(
            panel for panel in self.panels if any(block["key"] == key for block in self.blocks([panel]))
        )
        panel._handle_custom_msg(
            {"batch": next(_batches), "events": [{"key": key, "value": value}]}, list(buffers)
        )
        self.bench.handle_events(1)
        if wait:
            self.finish()

    def upload(self, key, name, content):
        """In two pieces, as a large file comes."""
        half = len(content) // 2
        for offset, piece in ((0, content[:half]), (half, content[half:])):
            self.use(key, {"name": name, "size": len(content), "offset": offset}, buffers=[piece])

    def until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline
            self.bench.handle_events(0.05)

    def finish(self):
        self.until(lambda: not self.find("busy") and self.find("result")["state"] != "running")

    def views(self):
        return [key for key, _ in self.find("view")["options"]]
