"""A visitor with no browser, who speaks a page's protocol: HTTP for files and events, a WebSocket back."""

import asyncio
import base64
import gzip
import itertools
import json
import re
import secrets
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from websockets.asyncio.client import connect

from pages import walk

CONNECTIONS = 6  # that a browser opens to one server


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def text(self):
        zipped = self.headers.get("content-encoding") == "gzip"
        return (gzip.decompress(self.body) if zipped else self.body).decode()


def moves(visitor):
    """Every change of one control that the page offers. On the Workbench, of two sliders."""
    if visitor.find("tile_kv"):
        sliders = map(visitor.find, ("tile_kv", "page_size"))
        options = {
            block["key"]: ([str(stop) for stop in block["stops"]], block["value"]) for block in sliders
        }
    else:
        knobs = [block for block in visitor.blocks() if block["type"] == "segments"]
        options = {block["key"]: (dict(block["options"]), block["value"]) for block in knobs}
    return [(key, value) for key, (values, now) in options.items() for value in values if value != now]


class Visitor:
    """One tab of one browser. `link` is the server's address, with its token if it has one."""

    def __init__(self, link):
        self._link = urlsplit(link)
        self.cookie, self.session = "", f"s_{secrets.token_hex(3)}"
        self.panels, self.received = {}, []  # each panel's state by its id; every message of the socket
        self._connections, self._batches = [], itertools.count()
        self._socket = self._reader = self._script = None
        self._changed = asyncio.Event()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        for _, writer in self._connections:
            writer.close()
        if self._socket:
            await self._socket.close()
            await self._reader

    async def request(self, path, body=None, **headers):
        """By hand, since an HTTP library would take more of the CPU than the server under test does."""
        while self._connections and self._connections[-1][0].at_eof():
            self._connections.pop()[1].close()
        address = self._link.hostname, self._link.port
        reader, writer = (
            self._connections.pop() if self._connections else await asyncio.open_connection(*address)
        )
        headers = {"host": self._link.netloc, "accept-encoding": "gzip", "cookie": self.cookie} | headers
        if body is not None:
            headers |= {"content-length": len(body), "origin": f"http://{self._link.netloc}"}
        lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1"]
        lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
        writer.write("\r\n".join([*lines, "", ""]).encode() + (body or b""))
        status, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        found = dict(field.split(": ", 1) for field in fields)
        content = await reader.readexactly(int(found["content-length"]))
        self._connections.append((reader, writer))
        self.cookie = found.get("set-cookie", self.cookie).partition(";")[0]
        return Reply(int(status.split()[1]), found, content)

    async def fetch(self, path):
        reply = await self.request(path)
        assert reply.status == 200, f"{path} gave {reply.status}"
        return reply

    async def sign_in(self):
        if self._link.query and not self.cookie:
            assert (await self.request(f"/?{self._link.query}")).status == 303

    async def open(self, path, query="", assets=(), **socket_query):
        """Returns when the page is drawn. `assets` are the files to fetch, as with an empty cache."""
        await self.sign_in()
        self._path = path
        self.document = (await self.fetch(f"{path}?{query}")).text
        server_token = re.search(r'marimo-server-token data-token="(.*?)"', self.document)[1]
        self.session_headers = {"marimo-session-id": self.session, "marimo-server-token": server_token}
        remaining = iter(assets)

        async def fetch_some():
            for asset in remaining:
                await self.fetch(asset)

        await asyncio.gather(*(fetch_some() for _ in range(CONNECTIONS)))
        await self.fetch(f"{path}health")
        await self.connect(path, query, **socket_query)
        await self.until(lambda: self._script and any("ts-page" in each for each in self.received))
        await self.fetch(path + self._script.removeprefix("./"))
        await self.until(lambda: len(self.panels) == 4 and self._is_drawn())

    async def connect(self, path, query="", headers=(), **socket_query):
        fields = urlencode({"query_params": query, "session_id": self.session} | socket_query)
        self._socket = await connect(
            f"ws://{self._link.netloc}{path}ws?{fields}",
            additional_headers={"origin": f"http://{self._link.netloc}", "cookie": self.cookie}
            | dict(headers),
            max_size=None,
            proxy=None,
            open_timeout=None,
            ping_interval=None,
        )
        self._reader = asyncio.create_task(self._read())

    def blocks(self):
        return [block for panel in self.panels.values() for block in panel["blocks"]]

    def find(self, key):
        return next((block for block in self.blocks() if block["key"] == key), None)

    @property
    def cursor(self):
        """What a browser would send on reconnecting, had it seen only the start."""
        return next(json.loads(text)["id"] for text in self.received if text.startswith('{"event":"ready"'))

    def words(self):
        return " ".join(block.get("text", "") for block in self.blocks())

    def panel_of(self, key):
        return next(name for name, panel in self.panels.items() if key in [b["key"] for b in panel["blocks"]])

    async def post(self, panel, batch, events, buffers=()):
        message = {"method": "custom", "content": {"batch": batch, "events": events}}
        encoded = [base64.b64encode(buffer).decode() for buffer in buffers]
        return await self.request(
            f"{self._path}api/kernel/set_model_value",
            json.dumps({"modelId": panel, "message": message, "buffers": encoded}).encode(),
            content_type="application/json",
            **self.session_headers,
        )

    async def use(self, key, value=None, buffers=()):
        """Returns when the page has answered."""
        panel, batch = self.panel_of(key), f"{self.session}-{next(self._batches)}"
        reply = await self.post(panel, batch, [{"key": key, "value": value}], buffers)
        assert reply.status == 200, reply.text
        await self.until(lambda: self.panels[panel].get("answered") == batch)

    async def upload(self, key, name, content):
        await self.use(key, {"name": name, "size": len(content), "offset": 0}, [content])

    async def finish(self):
        """Waits for the page's jobs too."""
        await self.until(
            lambda: not self.find("busy") and (self.find("result") or {}).get("state") != "running"
        )

    async def until(self, condition, seconds=300):
        async with asyncio.timeout(seconds):
            while not condition():
                assert not self._reader.done(), "the socket closed"
                self._changed.clear()
                await self._changed.wait()

    def _is_drawn(self):
        """The toolbar is sent last."""
        return list(self.panels.values())[-1]["blocks"] or self.find("failure")

    async def _read(self):
        try:
            async for text in self._socket:
                self.received.append(text[:4000])
                if '"model-lifecycle"' in text:
                    self._take(json.loads(text)["data"]["marimo"])
                self._changed.set()
        finally:
            self._changed.set()

    def _take(self, notice):
        state = notice["message"].get("state", {})
        if spec := notice["message"].get("esm_spec"):
            self._script = spec["url"]
        if "tree" in state:
            state["blocks"] = list(walk(json.loads(state["tree"])["blocks"]))
        if "tree" in state or notice["model_id"] in self.panels:
            self.panels.setdefault(notice["model_id"], {}).update(state)
