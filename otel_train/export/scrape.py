"""The HTTP server behind /, /metrics, /incidents and /healthz."""

from __future__ import annotations

import contextlib
import gzip
import json
import math
import pkgutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from otel_train.core import rank_state
from otel_train.export.collection import Collection
from otel_train.export.directory import SCRAPED, write_json
from otel_train.export.exposition import CONTENT_TYPE, exposition
from otel_train.export.rank_files import RankReader

MAX_CONNECTIONS = 128


class _Handler(BaseHTTPRequestHandler):
    """Answers one request, on a thread of its own."""

    server: ScrapeServer
    timeout = 10
    server_version, sys_version = "otel-train", ""

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/" and self.server.page is not None:
            page = pkgutil.resolve_name(self.server.page)(self.server.ranks, self.server.directory)
            self._send(page.encode(), "text/html; charset=utf-8")
        elif path == "/healthz":
            self._send(b"ok\n", "text/plain")
        elif path == "/incidents":
            document = rank_state.to_document(self.server.ranks.processes())
            self._send(json.dumps(document).encode(), "application/json")
        elif path == "/metrics":
            body, read_at = self.server.render()
            self._send(body, CONTENT_TYPE)
            # Our own commands watch for a person. A rank does not wait for them as it ends.
            if not self.headers.get("User-Agent", "").startswith("otel-train"):
                with contextlib.suppress(OSError):
                    write_json(self.server.directory / SCRAPED, read_at)
        else:
            self.send_error(404, "The metrics are at /metrics")

    def _send(self, body: bytes, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, 1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not worth a line each."""


class ScrapeServer(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, directory: Path, page: str | None = None) -> None:
        """`page` names the function that makes HTML of the directory. It is imported on demand."""
        super().__init__(listener.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.directory = directory
        self.page = page
        self.ranks = RankReader(directory)
        self._collection = Collection(directory)
        self._rendering = threading.Lock()
        self._rendered = b"", -math.inf
        self._connections: dict[Any, None] = {}
        self._connections_lock = threading.Lock()

    def render(self) -> tuple[bytes, float]:
        """The exposition, and when the files were read, which is after it was asked for.

        Those that wait share the next one. On a busy node, scrapes that have timed out would
        otherwise queue up faster than they are rendered.
        """
        asked_at = time.monotonic()
        with self._rendering:
            if self._rendered[1] <= asked_at:
                data, read_at = self._collection.collect()
                self._rendered = exposition(data), read_at
            return self._rendered

    def process_request(self, request: Any, client_address: Any) -> None:
        # At the limit the oldest connection goes, so idle clients cannot lock Prometheus out.
        with self._connections_lock:
            self._connections[request] = None
            if len(self._connections) > MAX_CONNECTIONS:
                oldest = next(iter(self._connections))
                del self._connections[oldest]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._connections_lock:
            self._connections.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up sees its own failure; a rank's stderr is no place for it."""
