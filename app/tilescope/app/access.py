"""Where the server listens, by which names it may be reached, and who may use it."""

import errno
import hmac
import ipaddress
import re
import secrets
import socket
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

import psutil

from tilescope.spec.errors import InputError

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 8750
_PORTS_TRIED = 20
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_NAME = r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*"
_TOKEN = r"[A-Za-z0-9._~-]{12,256}"  # these characters stand in a link as they are
_SCHEME_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, repr=False)
class Access:
    """With no token, everyone who reaches the server may use it."""

    token: str = ""
    names: tuple[str, ...] = _LOOPBACK_NAMES  # that a Host header may hold, besides this computer's addresses
    public_url: str = ""  # as a browser writes it in an Origin header

    @classmethod
    def choose(cls, host: str, bound: str, token: str | None, public_url: str | None) -> Self:
        """For a server told to listen on `host`, which is the address `bound`."""
        if token is not None and not re.fullmatch(_TOKEN, token):
            raise InputError(
                "the token must be 12 to 256 letters, digits or any of . _ ~ -; leave it out for a random one"
            )
        names, origin = [*_LOOPBACK_NAMES, _bare_host(host)], ""
        is_shared = not ipaddress.ip_address(bound).is_loopback
        if is_shared:
            own_name = socket.gethostname().lower()
            names += [own_name, f"{own_name.partition('.')[0]}.local"]
        if public_url is not None:
            origin = _origin_of(public_url)
            names.append(str(urlsplit(origin).hostname))
        if token is None and (is_shared or origin):
            token = secrets.token_urlsafe(18)
        return cls(token or "", tuple(names), origin)

    def knows_host(self, host: str, arrived_at: str) -> bool:
        """A foreign Host is how DNS rebinding reaches a server. Any port will do: a tunnel may change it."""
        found = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d+)?", host.lower())
        return found is not None and (found[1] or found[2]) in (
            *self.names,
            arrived_at.removeprefix("::ffff:"),
        )

    def knows_origin(self, origin: str, host: str) -> bool:
        """A proxy may or may not pass the browser's Host on, so the public address is always known."""
        return bool(origin) and origin.lower() in (f"http://{host.lower()}", self.public_url)

    def is_token(self, given: str) -> bool:
        return hmac.compare_digest(given.encode(), self.token.encode())

    def new_cookie(self) -> str:
        """Names a new visitor, and proves that they had the token without holding it."""
        return self._signed(secrets.token_hex(12))

    def visitor_in(self, cookie: str) -> str:
        """The visitor that a cookie names; "" unless this token signed it."""
        visitor = cookie.partition(".")[0]
        return visitor if hmac.compare_digest(cookie.encode(), self._signed(visitor).encode()) else ""

    def _signed(self, visitor: str) -> str:
        return f"{visitor}.{hmac.digest(self.token.encode(), visitor.encode(), 'sha256').hex()}"


def listen(port: int | None, host: str = LOOPBACK) -> socket.socket:
    """With no port named, on the first free one from the default on. Port 0 is any free one."""
    if port is not None and not 0 <= port < 1 << 16:
        raise InputError(f"port is {port}, but must be from 0 to 65535")
    advice = "give one of this computer's addresses, or 0.0.0.0 for all of them"
    try:
        found = socket.getaddrinfo(_bare_host(host), None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        raise InputError(f"host {host!r} is not a known name; {advice}") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    both_families = address[0] == "::" and socket.has_dualstack_ipv6()
    for tried in [*range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TRIED), 0] if port is None else [port]:
        try:
            listener = socket.create_server((address[0], tried), family=family, dualstack_ipv6=both_families)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise InputError(f"host {host!r} is not an address of this computer; {advice}") from None
            cause = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        else:
            # Connections inherit this. asyncio sets it only on sockets of its own making, and without it
            # a small answer waits 40 ms for the acknowledgement of the one before.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
    raise InputError(f"port {tried} {cause}; give another with --port, or leave that out")


def addresses(host: str, bound: str, port: int) -> list[str]:
    """The server's own URLs. The first one works on this computer."""
    names = [_bare_host(host)]
    if ipaddress.ip_address(bound).is_unspecified:
        known = [each.address for found in psutil.net_if_addrs().values() for each in found]
        names = [LOOPBACK, *(name for name in known if _is_network_address(name))]
    return [f"http://[{name}]:{port}/" if ":" in name else f"http://{name}:{port}/" for name in names]


def _is_network_address(name: str) -> bool:
    try:
        address = ipaddress.IPv4Address(name)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_link_local)


def _bare_host(host: str) -> str:
    """In lower case, and without the brackets of an IPv6 address."""
    name = host.strip().lower().removeprefix("[").removesuffix("]")
    try:
        return str(ipaddress.ip_address(name))
    except ValueError:
        if re.fullmatch(_NAME, name) and not re.fullmatch(r"[\d.]+", name):
            return name
    raise InputError(
        f"host is {host!r}, but must be only an address or a name, such as 0.0.0.0; a port goes in --port"
    )


def _origin_of(url: str) -> str:
    found = re.fullmatch(
        rf"(https?)://({_NAME}|\[[0-9a-f:]+\])(?::(?P<port>\d{{1,5}}))?/?", url.strip().lower()
    )
    if not found:
        raise InputError(
            f"the public URL is {url!r}, but must be like https://tilescope.example.edu, with no path"
        )
    scheme, name = found[1], found[2]
    port = int(found["port"] or _SCHEME_PORTS[scheme])
    return f"{scheme}://{name}" if port == _SCHEME_PORTS[scheme] else f"{scheme}://{name}:{port}"
