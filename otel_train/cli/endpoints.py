"""Finds the endpoints that a command is to read, and reads their runs."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import socket
import time
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from otel_train.cli import CommandError, ranks, web
from otel_train.core import launch, rank_state
from otel_train.core.settings import DEFAULT_PORT, read_export_settings
from otel_train.export import lease
from otel_train.export.node import directory_for
from otel_train.incidents import clocks
from otel_train.incidents.clocks import Sighting
from otel_train.incidents.live import processes_of, runs_of
from otel_train.incidents.run_state import RunState

# Longer than a rank's publishing interval, so that two readings always differ.
READING_SECONDS = 1.2
AT_ONCE = 128
_TIMEOUT_SECONDS = 3.0

Runs = list[RunState]


def urls_of(texts: Iterable[str]) -> list[str]:
    """With none, this node's endpoint."""
    urls = [url for text in texts for url in _each_address(url_of(text))]
    return list(dict.fromkeys(urls)) or [_own_endpoint()]


def _own_endpoint() -> str:
    settings = read_export_settings()
    port = lease.published_port(directory_for(settings)) or settings.port
    return lease.url(settings.host, port, local=True)


def url_of(text: str) -> str:
    try:
        url = web.completed(text, DEFAULT_PORT)
    except ValueError as error:
        raise CommandError(f"{text!r} is no endpoint: {error}") from None
    path = url.path.rstrip("/").removesuffix("/incidents")
    return url._replace(path=path or "/metrics").geturl()


def is_unknown_name(text: str) -> bool:
    """Whether it is a bare word that no host has, and so may have been meant as a folder."""
    if ":" in text:
        return False
    try:
        socket.getaddrinfo(text, None)
    except (OSError, UnicodeError):
        return True
    return False


def _each_address(url: str) -> list[str]:
    """A name with several addresses, such as a headless Service's, stands for all of them.

    A host's IPv4 and IPv6 addresses are one endpoint, so only one family counts. Behind TLS or on
    the web's own port there is a proxy, which goes by the name.
    """
    parts, families = urllib.parse.urlsplit(url), dict[int, set[str]]()
    if parts.scheme == "http" and parts.port not in (None, 80):
        with contextlib.suppress(OSError, UnicodeError):  # the request will name the cause
            for *_, address in socket.getaddrinfo(parts.hostname, None, type=socket.SOCK_STREAM):
                found = str(address[0])
                families.setdefault(ipaddress.ip_address(found).version, set()).add(found)
    most = max((families[version] for version in sorted(families)), key=len, default=set())
    if len(most) < 2 or launch.is_loopback(parts.hostname or ""):
        return [url]
    hosts = (f"[{host}]" if ":" in host else host for host in sorted(most))
    return [parts._replace(netloc=f"{host}:{parts.port}").geturl() for host in hosts]


@dataclass
class Answer:
    """What one endpoint said."""

    url: str
    sightings: list[Sighting] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # by the URL that could not be read
    has_timed_out: bool = False


@dataclass
class _Reply:
    """To one request, with the times on our clock between which it was made."""

    url: str
    body: web.Body | OSError
    asked_at: float
    answered_at: float

    def text(self) -> str:
        if isinstance(self.body, OSError):
            raise self.body
        return self.body.text()


def ask(urls: Sequence[str], *, given_by_user: bool = True) -> Iterator[Answer]:
    """An address that no user gave may not redirect, and is soon given up on."""

    def get(url: str) -> _Reply:
        asked_at = time.time()
        body: web.Body | OSError
        try:
            body = web.request(
                url, _TIMEOUT_SECONDS, redirects=given_by_user, hasty=not given_by_user
            )
        except OSError as error:
            body = error
        return _Reply(url, body, asked_at, time.time())

    def get_both(url: str) -> tuple[_Reply, _Reply]:
        parts, metrics = urllib.parse.urlsplit(url), get(url)
        address = parts._replace(path=f"{parts.path.rpartition('/')[0]}/incidents").geturl()
        return metrics, metrics if isinstance(metrics.body, OSError) else get(address)

    # Parsing in the threads would hold up their readings of the clock.
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield from (_answer(*replies) for replies in pool.map(get_both, urls))


def _answer(metrics: _Reply, incidents: _Reply) -> Answer:
    answer, snapshots, document = Answer(metrics.url), [], None
    reply, form = metrics, "in Prometheus's text format"
    try:
        snapshots = ranks.parse(metrics.text())
        # An older endpoint has no such route, and its ranks count no incidents.
        if any(snapshot.incidents for snapshot in snapshots):
            reply, form = incidents, "JSON"
            document = json.loads(incidents.text())
    except (OSError, RecursionError, ValueError) as error:
        cause = getattr(error, "reason", error)
        answer.has_timed_out = isinstance(cause, TimeoutError)
        cause = cause if isinstance(error, OSError) else f"its answer is not {form} ({error})"
        answer.problems[reply.url] = f"Cannot read {reply.url}: {cause}."
    if not snapshots:
        return answer
    if (sent_at := rank_state.sent_at(document)) is not None:
        clock = clocks.compare(sent_at, incidents.asked_at, incidents.answered_at)
    else:
        read_at = max(map(clocks.read_at, snapshots))
        clock = clocks.compare(read_at, metrics.asked_at, metrics.answered_at)
    answer.sightings = [Sighting(state, *clock) for state in processes_of(snapshots, [document])]
    return answer


def read(urls: Sequence[str], before: Sequence[Runs] = ()) -> tuple[Runs, dict[str, str]]:
    """The runs, and a sentence for each URL that could not be read, given earlier readings."""
    answers = list(ask(urls))
    processes = clocks.on_one_clock([one for answer in answers for one in answer.sightings])
    problems = sorted(problem for answer in answers for problem in answer.problems.items())
    return runs_of(processes, before), dict(problems)
