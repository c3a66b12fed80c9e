"""One server that listens beyond loopback, and visitors who speak its protocol."""

import asyncio
import os
import re
import signal
from contextlib import AsyncExitStack
from urllib.parse import urlencode, urlsplit

import numpy as np
import psutil
import pytest
from marimo._server.api.router import build_routes
from websockets.exceptions import InvalidStatus

from servers import TILESCOPE, running_server
from tilescope.app.access import Access
from tilescope.app.assets import PLOTLY_ASSET
from tilescope.app.guard import MAX_REQUEST_BYTES
from tilescope.app.page import PAGES
from visitors import Visitor, moves

PATHS = [f"{path}/" for path in PAGES.values()]
SLOW = "v=1&heads=32&kv_heads=8&head_dim=128&kv_len=4096&q_len=4096&tile_q=4&tile_kv=1"  # a minute of kernel
HUGE_PLAN = "v=1&batch=8192&kv_len=100..16000&q_len=100&heads=64&kv_heads=8&tile_q=8&machine=ascend910b"
# Python runs this first in the server and in each worker.
NOTE_NETWORK = """
import sys

def note(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        with open(__file__ + ".log", "a") as log:
            print(event, arguments[0], file=log)

sys.addaudithook(note)
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Whatever the tests do, the server looks up only the address that it listens on, and calls nobody."""
    home = tmp_path_factory.mktemp("server")
    (home / "sitecustomize.py").write_text(NOTE_NETWORK)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILESCOPE_STORE", str(home / "tuning.sqlite"))
        patch.setenv("PYTHONPATH", str(home), prepend=os.pathsep)
        patch.delenv("TILESCOPE_TOKEN", raising=False)
        with running_server([*TILESCOPE, "--host", "0.0.0.0", "--port", "0", "--no-browser"]) as found:
            yield found
    assert (home / "sitecustomize.py.log").read_text() == "socket.getaddrinfo 0.0.0.0\n"


@pytest.fixture
def tab(served):
    """Makes a tab of a new browser. They are all closed when the test ends."""
    runner, tabs = asyncio.Runner(), AsyncExitStack()

    def new(link=served[1]):
        tabs.push_async_exit(visitor := Visitor(link))
        return visitor

    new.run = runner.run
    yield new
    runner.run(tabs.aclose())
    runner.close()


def opened(tab, path="/", query=""):
    tab.run((visitor := tab()).open(path, query))
    return visitor


def refusal_of_socket(tab, visitor, path, **headers):
    with pytest.raises(InvalidStatus) as refusal:
        tab.run(visitor.connect(path, headers=headers))
    return refusal.value.response.status_code


def test_nothing_is_served_without_the_token(served, tab):
    member, stranger = tab(), tab(served[1].partition("?")[0])
    tab.run(member.sign_in())
    name, _, cookie = member.cookie.partition("=")
    token = urlsplit(served[1]).query.removeprefix("token=")
    assert len(token) >= 20 and token not in cookie
    addresses = [f"/assets/{PLOTLY_ASSET}", "/assets/favicon.ico"]
    addresses += [path + rest for path in PATHS for rest in ("", "health", "@file/widget.js")]
    assert {tab.run(member.request(address)).status for address in addresses} == {200}
    for wrong in (
        "",
        token,
        "0" + cookie,
        Access("another-servers-token").new_cookie(),
        Access().new_cookie(),
    ):
        stranger.cookie = f"{name}={wrong}"
        for address in [*addresses, "/nothing", "/?token=", f"/?token={token[:-1]}", "/?token=%C3%A9"]:
            assert tab.run(stranger.request(address)).status == 403, address
        for path in PATHS:
            assert tab.run(stranger.request(f"{path}api/kernel/set_model_value", b"{}")).status == 403
            assert refusal_of_socket(tab, stranger, path) == 403


def test_a_link_keeps_its_page_and_loses_its_token(served, tab):
    query = urlsplit(served[1]).query
    asked = tab.run(tab().request("/learn/?page=homework&code=%22%3E%3Cb%3E"))
    assert 'name="code" value="&quot;&gt;&lt;b&gt;"' in asked.text and "<b>" not in asked.text
    reply = tab.run(tab().request(f"/learn/?page=homework&{query}&code=a"))
    assert (reply.status, reply.headers["location"]) == (303, "/learn/?page=homework&code=a")
    assert "HttpOnly" in reply.headers["set-cookie"]
    assert tab.run(tab().request(f"//example.test/?{query}")).headers["location"] == "/example.test/"


def test_other_sites_are_refused_even_with_the_token(tab):
    tab.run((member := tab()).sign_in())
    for path in PATHS:
        for foreign in ({"origin": "http://example.test"}, {"origin": "null"}, {"host": "example.test"}):
            assert tab.run(member.request(path, **foreign)).status == 403
        assert refusal_of_socket(tab, member, path, origin="http://example.test") == 403


def test_a_request_that_is_too_large_is_refused_unread(tab):
    tab.run((member := tab()).sign_in())
    assert tab.run(member.request("/", **{"content-length": MAX_REQUEST_BYTES + 1})).status == 413


def test_marimos_own_endpoints_are_closed(tab):
    def paths_of(routes, prefix=""):
        for route in routes:
            inner = getattr(route, "routes", None)
            yield from paths_of(inner, prefix + route.path) if inner else [prefix + route.path]

    member = opened(tab, "/learn/")
    assert not any(
        secret in member.document + str(member.received) for secret in (os.getcwd(), "site-packages")
    )
    theirs = {re.sub(r"\{.*?\}", "learn.py", path) for path in paths_of(build_routes())}
    assert {"/api/files/file_details", "/api/kernel/function_call"} <= theirs
    theirs |= {"/assets/..%2F..%2F__init__.py", "/assets/../__init__.py", "/@file/9-..%2Flearn.py"}
    answered = {
        path
        for path in theirs
        for body in (None, b"{}")
        if path != "/api/kernel/set_model_value"
        and tab.run(member.request(f"/learn{path}", body, **member.session_headers)).status not in (404, 405)
    }
    assert answered == {"/", "/health"}


@pytest.fixture
def server_files(tmp_path):
    """Files that the app would accept as uploads. Reading one moves its time of access."""
    np.savez(tmp_path / "tensors.npz", x=np.ones((2, 8), "f4"), w=np.ones((4, 8), "f4"))
    (tmp_path / "config.json").write_text(
        '{"num_hidden_layers": 2, "hidden_size": 96, "num_attention_heads": 6}'
    )
    (tmp_path / "chip.toml").write_text('version = 1\nbase = "a100"')
    (tmp_path / "trace.csv").write_text("arrival_s,input_tokens,output_tokens\n0,5,5\n")
    (tmp_path / "1_lesson.py").write_text("import marimo")
    (tmp_path / "control").write_text("read")
    for path in tmp_path.iterdir():
        os.utime(path, (0, path.stat().st_mtime))
    (tmp_path / "control").read_text()
    if not (tmp_path / "control").stat().st_atime:
        pytest.skip("this file system does not note when a file is read")
    (tmp_path / "control").unlink()
    yield tmp_path
    assert [path.name for path in tmp_path.iterdir() if path.stat().st_atime] == []


def test_no_link_opens_a_file_of_the_server(tab, server_files):
    named = {"machine": "chip.toml", "tensors": "tensors.npz", "model": "config.json"}
    links = {
        "/": named,
        "/tune/": {"machine": "chip.toml", "profile": "chip.toml"},
        "/serve/": {"machine": "chip.toml", "model": "config.json"}
        | {"workload": "trace.csv", "classes": "chip.toml", "draft_model": "config.json"},
        "/learn/": {"page": "1_lesson.py"},
    }
    for path, fields in links.items():
        for field, name in fields.items():
            visitor = opened(tab, path, urlencode({"v": 1, field: server_files / name}))
            assert visitor.find("message") and "Tilescope failed" not in visitor.words(), (path, field)
            if visitor.find("stop"):  # the page's opening work, which would only slow the next
                tab.run(visitor.use("stop"))
    tab.run((visitor := tab()).open("/learn/", file=server_files / "1_lesson.py"))
    assert visitor.find("page_01_why_tile")


def test_no_control_or_upload_opens_a_file_of_the_server(tab, server_files):
    def name_files(visitor, **files):
        for key, name in files.items():
            tab.run(visitor.use(key, str(server_files / name)))
        tab.run(visitor.finish())
        assert "Tilescope failed" not in visitor.words()

    both = {"model": "config.json", "machine": "chip.toml"}
    name_files(bench := opened(tab), **both, link="chip.toml", example="chip.toml", hub="config.json")
    assert "not a Hub name" in bench.words()
    name_files(opened(tab, "/tune/"), **both, profile="chip.toml", sessions="chip.toml")
    name_files(serve := opened(tab, "/serve/", "v=1&requests=5"), **both, workload="trace.csv")
    tab.run(serve.use("driver", "model"))
    name_files(serve, checkpoint="", go="")
    assert "Hub name" in serve.words()
    tab.run(serve.use("driver", "trace"))
    classes = f"version = 1\n[[class]]\nname = 'a'\nmodel = '{server_files / 'config.json'}'"
    tab.run(serve.upload("classes_file", "classes.toml", classes.encode()))
    assert "must be a preset here" in serve.words()
    for key, content in (
        ("open", f"version = 1\ntensors = '{server_files / 'tensors.npz'}'"),
        ("open", f"version = 1\nmachine = '{server_files / 'chip.toml'}'"),
        ("open", f"version = 1\n[machine]\nbase = '{server_files / 'chip.toml'}'"),
        ("machine_file", f"version = 1\nbase = '{server_files / 'chip.toml'}'"),
    ):
        tab.run(bench.upload(key, str(server_files / "chip.toml"), content.encode()))
        assert re.search("names a file|base is|unknown key 'base'", bench.words())


def test_a_visitor_cannot_enter_anothers_session(tab):
    owner, other = opened(tab), tab()
    config = b'{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 96, "num_attention_heads": 6}'
    tab.run(owner.upload("config", "private-model.json", config))
    assert "private-model" in str(owner.blocks())
    other.session = owner.session
    tab.run(other.open("/", cursor=owner.cursor))
    assert '"event":"reset"' in str(other.received)  # as when a laptop wakes, and its session has expired
    assert "private-model" not in str(other.blocks()) and not other.panels.keys() & owner.panels.keys()
    tab.run(owner.use("tile_kv", "48"))
    assert owner.find("tile_kv")["value"] == "48" != other.find("tile_kv")["value"]


def test_tuning_sessions_are_a_visitors_own(tab):
    owner = opened(tab, "/tune/", "v=1&op=matmul&m=16&n=64&k=64&dtype=f16&machine=a100")
    for key, value in (("session", "private-session"), ("start", None)):
        tab.run(owner.use(key, value))
    tab.run(owner.until(lambda: "private-session (finished)" in str(owner.find("sessions"))))
    (again := tab()).cookie = owner.cookie
    tab.run(again.open("/tune/"))
    assert "private-session" in str(again.find("sessions"))
    assert "private-session" not in str(opened(tab, "/tune/").blocks())


def test_answers_outlast_a_reload_and_are_a_browsers_own(tab):
    first = opened(tab, "/learn/", "page=1")
    tab.run(first.use("exercise1.shape", "64 × 64"))
    (again := tab()).cookie = first.cookie
    tab.run(again.open("/learn/"))
    assert "✓ Solved" in again.words() and "✓ Solved" not in opened(tab, "/learn/").words()
    tab.run(again.use("clear_answers"))
    assert "✓ Solved" not in again.words()


def test_a_small_class(tab):
    async def learn(seed):
        await (visitor := tab()).open("/learn/", "page=10_serving")
        key, value = (offered := moves(visitor))[seed % len(offered)]
        await visitor.use(key, value)
        return visitor, offered, (key, value)

    async def together():
        return await asyncio.gather(*map(learn, range(12)))

    for visitor, offered, move in tab.run(together()):
        assert [each for each in offered if visitor.find(each[0])["value"] == each[1]] == [move]
        assert not visitor.find("failure") and not visitor.find("message")


def test_long_runs_and_a_killed_worker_harm_nobody_else(served, tab):
    def is_running(visitor):
        return visitor.find("busy") and not re.search("Waiting|Starting", visitor.words())

    workers = psutil.Process(served[0].pid).children()
    slow = [opened(tab, "/", f"{SLOW}&seed={seed}") for seed in range(len(workers) + 1)]
    tab.run(slow[0].until(lambda: is_running(slow[0])))
    quick = opened(tab, "/", "v=1&seed=77")
    tab.run(quick.finish())
    assert quick.find("result")["state"] == "correct" and quick.find("crowded")
    assert all(visitor.find("busy") for visitor in slow)

    for visitor in slow[1:]:
        tab.run(visitor.use("stop"))
    for worker in psutil.Process(served[0].pid).children():
        worker.send_signal(signal.SIGKILL)
    tab.run(slow[0].finish())
    assert "the worker process ended" in slow[0].words()
    tab.run(quick.use("measure_again"))
    tab.run(quick.finish())
    assert quick.find("result")["state"] == "correct" and not quick.find("message")


def test_a_huge_plan_holds_up_nobody_else(tab):
    """Plans are made in the server's own process, and this one takes seconds."""

    async def beside_it():
        opening = asyncio.create_task((heavy := tab()).open("/", HUGE_PLAN))
        while "Opening" not in heavy.words():
            await asyncio.sleep(0.01)
        for _ in range(3):
            await learner.use(*moves(learner)[0])
        assert not opening.done()
        opening.cancel()

    learner = opened(tab, "/learn/")
    tab.run(beside_it())
