"""HTTP requests, to endpoints and to Prometheus."""

from __future__ import annotations

import functools
import http.client
import urllib.parse
import urllib.request
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from otel_train.core import launch

_MAX_BYTES = 256 << 20
# It allows for one lost packet. A firewall that drops them all must not hold a command up.
_CONNECT_SECONDS = 1.5


class Body(NamedTuple):
    """An answer as it came, which takes a twentieth of the memory of its text."""

    content: bytes
    is_gzip: bool

    def text(self) -> str:
        """Raises ValueError if it is none."""
        if not self.is_gzip:
            return self.content.decode()
        try:
            return zlib.decompressobj(31).decompress(self.content, _MAX_BYTES).decode()
        except zlib.error as error:
            raise ValueError(error) from None


def completed(address: str, default_port: int) -> urllib.parse.SplitResult:
    """A URL, or HOST[:PORT]. Raises ValueError, with the cause, if it is neither."""
    url = urllib.parse.urlsplit(address if "://" in address else f"http://{address}")
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("it needs a host, and http or https")
    return (
        url if url.port or "://" in address else url._replace(netloc=f"{url.netloc}:{default_port}")
    )


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Follows no redirect, so that a request goes only to the address that was given."""

    def redirect_request(self, *_: Any) -> None:
        """The redirect is then raised as an HTTPError."""


class _HastyConnection(http.client.HTTPConnection):
    """Has a short timeout for connecting, and the caller's for the answer."""

    def connect(self) -> None:
        patience, self.timeout = self.timeout, _CONNECT_SECONDS
        super().connect()
        self.sock.settimeout(patience)


class _HastyHandler(urllib.request.HTTPHandler):
    """Opens plain HTTP requests with a `_HastyConnection`."""

    def http_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(_HastyConnection, req)


@functools.cache
def _opener(direct: bool, redirects: bool, hasty: bool) -> urllib.request.OpenerDirector:
    handlers: list[Any] = [urllib.request.ProxyHandler({} if direct else None)]
    if not redirects:
        handlers.append(_NoRedirects)
    if hasty:
        handlers.append(_HastyHandler)
    return urllib.request.build_opener(*handlers)


def request(
    url: str,
    timeout: float,
    *,
    form: Mapping[str, object] | None = None,
    token: str = "",
    redirects: bool = False,
    hasty: bool = False,
) -> Body:
    """Raises OSError, with the cause.

    If `hasty`, it goes through no proxy, and soon gives up on a host that is not there.
    """
    headers = {"User-Agent": "otel-train", "Accept-Encoding": "gzip"}
    data = None if form is None else urllib.parse.urlencode(form).encode()
    try:
        parts = urllib.parse.urlsplit(url)
        # A proxy could read a token that is not sent through TLS.
        is_exposed = bool(token) and parts.scheme == "http"
        direct = hasty or is_exposed or launch.is_loopback(parts.hostname or "")
        asked = urllib.request.Request(url, data, headers)
        if token:
            asked.add_unredirected_header("Authorization", f"Bearer {token}")
        with _opener(direct, redirects, hasty).open(asked, timeout=timeout) as response:
            return Body(response.read(_MAX_BYTES), response.headers["Content-Encoding"] == "gzip")
    except (ValueError, http.client.HTTPException) as error:
        raise OSError(f"its answer is not text over HTTP ({error})") from None
