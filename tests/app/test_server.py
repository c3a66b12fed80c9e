import signal
import socket
import subprocess
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from servers import TILESCOPE, running_server
from tilescope.app import access
from tilescope.app.cli import main

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "dGlsZXNjb3BlLXRlc3RzIQ==",
}


@pytest.fixture(scope="module")
def host():
    with running_server() as (_, address):
        yield urlsplit(address).netloc


def get(host, path, headers):
    connection = HTTPConnection(host, timeout=60)
    try:
        connection.request("GET", path, headers=headers)
        return connection.getresponse()
    finally:
        connection.close()


@pytest.mark.parametrize(
    ("path", "base", "served"), [("/", {}, 200), ("/ws?session_id=s_test", UPGRADE, 101)]
)
def test_only_this_site_is_served(host, path, base, served):
    for foreign in (
        {"Origin": "http://example.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "example.test"},
        {"Host": "localhost.example.test:80", "Origin": "http://localhost.example.test:80"},
    ):
        assert get(host, path, base | foreign).status == 403
    assert get(host, path, base | {"Origin": f"http://{host}"}).status == served


def test_pages_may_not_ask_other_sites(host):
    assert host.startswith("127.0.0.1:")
    assert get(host, "/", {}).headers["content-security-policy"].startswith("default-src 'self'")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["--token", "short"], "12 to 256"),
        (["--host", "0.0.0.0:80"], "a port goes in --port"),
        (["--public-url", "https://example.test/class"], "with no path"),
        (["--port", "70000"], "0 to 65535"),
    ],
)
def test_bad_settings_are_named(given, cause, capsys):
    assert main(["--no-browser", *given]) == 2 and cause in capsys.readouterr().err


def test_only_a_private_server_goes_without_a_token():
    assert not access.Access.choose("localhost", "127.0.0.1", None, None).token
    assert access.Access.choose("::", "::", None, None).token
    proxied = access.Access.choose("127.0.0.1", "127.0.0.1", None, "HTTPS://Class.Example.test:443/")
    assert proxied.token and proxied.knows_host("class.example.test", "127.0.0.1")
    assert proxied.knows_origin("https://class.example.test", "127.0.0.1:8750")
    assert not proxied.knows_origin("https://class.example.test.other.test", "127.0.0.1:8750")


def test_a_busy_port(host, monkeypatch):
    port = int(host.rpartition(":")[2])
    done = subprocess.run([*TILESCOPE, "--port", str(port), "--no-browser"], capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and f"port {port} is in use" in done.stderr
    monkeypatch.setattr(access, "DEFAULT_PORT", port)
    with access.listen(None) as listener:
        assert listener.getsockname()[1] != port and listener.family == socket.AF_INET
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_ctrl_c_ends_the_server_and_its_workers():
    with running_server() as (process, address):
        assert get(urlsplit(address).netloc, "/ws?session_id=s_open", UPGRADE).status == 101
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert workers and not psutil.wait_procs(workers, 30)[1]
