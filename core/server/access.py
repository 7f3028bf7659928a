"""Who may use the server, and the socket that it listens on."""

import errno
import hmac
import ipaddress
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

import attrs
from starlette.datastructures import Headers

from core import ArchfitError
from core.server.errors import ApiError

_BACKLOG = 4096


def _lowercase(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name.lower() for name in names)


@attrs.frozen(kw_only=True)
class Access:
    api_key: str | None = attrs.field(default=None, repr=False)
    is_local: bool = True
    """Whether only this machine can connect."""

    own_name: str = "localhost"
    """What it was told to listen on."""

    allowed_hosts: frozenset[str] = attrs.field(default=frozenset(), converter=_lowercase)

    def check(self, path: str, headers: Headers) -> None:
        """A web page can reach a local port, under its own name too if it rebinds its DNS."""
        host, origin = headers.get("host", ""), headers.get("origin")
        name = _host_name(f"//{host}")
        if (
            self.is_local
            and host
            and not (is_loopback(name) or name in {self.own_name.lower(), *self.allowed_hosts})
        ):
            raise _foreign("Host", host)
        is_own = origin is None or origin.partition("://")[2] == host != ""
        if not (is_own or _host_name(origin or "") in self.allowed_hosts):
            raise _foreign("Origin", origin)
        if self.api_key and path != "/health" and not self._has_key(self.api_key, headers):
            raise ApiError(
                "the API key is missing or wrong: send it as `Authorization: Bearer KEY`, "
                "or as `x-api-key: KEY`",
                401,
                code="invalid_api_key",
            )

    def _has_key(self, key: str, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in given)


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Take the port now. Clients that connect while the model loads wait in the backlog."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_public or is_loopback(str(address[0]))):
            raise ArchfitError(
                f"on {host}, anyone who can reach this machine could use the model: set --api-key "
                "or ARCHFIT_API_KEY, or pass --no-auth if you mean that"
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ArchfitError(
                f"port {port} is in use on {host}: pick another with --port"
            ) from None
        raise ArchfitError(f"cannot listen on {host}, port {port}: {error}") from None
    # Connections inherit this. Without it, a token could wait 40 ms for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _foreign(header: str, value: str | None) -> ApiError:
    return ApiError(
        f"the {header} {value!r:.200} is refused, so that no web page can use this server. "
        "If it is yours, name it with --allow-host",
        403,
    )
