"""Finds the endpoints that a command is to read, and reads their runs."""

from __future__ import annotations

import json
import urllib.parse
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from otel_train.cli import CommandError, ranks
from otel_train.core.records import Snapshot
from otel_train.core.settings import DEFAULT_PORT, read_export_settings
from otel_train.export import lease
from otel_train.export.node import directory_for
from otel_train.incidents.live import live_runs
from otel_train.incidents.run_state import RunState

# Longer than a rank's publishing interval, so that two readings always differ.
READING_SECONDS = 1.2

Runs = list[RunState]


def urls_of(texts: Iterable[str]) -> list[str]:
    """With none, this node's endpoint."""
    return list(dict.fromkeys(map(_complete, texts))) or [_own_endpoint()]


def _own_endpoint() -> str:
    settings = read_export_settings()
    port = lease.published_port(directory_for(settings)) or settings.port
    return lease.url(settings.host, port, local=True)


def _complete(text: str) -> str:
    try:
        url = urllib.parse.urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("it needs a host, and http or https")
        place = url.netloc if url.port or "://" in text else f"{url.netloc}:{DEFAULT_PORT}"
    except ValueError as error:
        raise CommandError(f"{text!r} is no endpoint: {error}") from None
    path = url.path.rstrip("/").removesuffix("/incidents")
    return url._replace(netloc=place, path=path or "/metrics").geturl()


def read(urls: Sequence[str], before: Sequence[Runs] = ()) -> tuple[Runs, dict[str, str]]:
    """The runs, and a sentence for each URL that could not be read, given earlier readings."""
    problems: dict[str, str] = {}

    def one(url: str) -> tuple[list[Snapshot], Any]:
        snapshots, address = [], url
        try:
            snapshots = ranks.fetch(url)
            parts = urllib.parse.urlsplit(url)
            address = parts._replace(path=f"{parts.path.rpartition('/')[0]}/incidents").geturl()
            # An older endpoint has no such route, and its ranks count no incidents.
            has_route = any(snapshot.incidents for snapshot in snapshots)
            return snapshots, json.loads(ranks.get(address)) if has_route else None
        except (OSError, RecursionError, ValueError) as error:
            problems[address] = f"Cannot read {address}: {getattr(error, 'reason', error)}."
            return snapshots, None

    with ThreadPoolExecutor(64) as pool:
        answers = list(pool.map(one, urls))
    snapshots = [snapshot for found, _ in answers for snapshot in found]
    runs = live_runs(snapshots, [document for _, document in answers], before)
    return runs, dict(sorted(problems.items()))
