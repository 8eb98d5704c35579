"""Show a live table of ranks, and name one that is stuck, slow or has failed."""

from __future__ import annotations

import argparse
import time
import urllib.parse
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from otel_train import formats
from otel_train.cli import CommandError, ranks
from otel_train.cli.diagnosis import Verdict, diagnose, rank_of
from otel_train.export import seat
from otel_train.export.node import directory_for
from otel_train.records import AXES, Snapshot
from otel_train.settings import DEFAULT_PORT, read_export_settings

# Longer than a rank's publishing interval, so that two readings always differ.
_INTERVAL_SECONDS = 1.2
_READINGS_KEPT = 50

Runs = dict[str, list[Snapshot]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "urls", nargs="*", metavar="URL", help="endpoints, as HOST[:PORT] or in full (this node's)"
    )
    parser.add_argument("--once", action="store_true", help="print the table and exit")


def main(arguments: argparse.Namespace) -> int:
    urls = list(dict.fromkeys(map(_complete, arguments.urls))) or [_own_endpoint()]
    console = Console(highlight=False)
    history: deque[Runs] = deque(maxlen=_READINGS_KEPT)
    try:
        runs, problems = _read(urls)
        if arguments.once or not console.is_terminal:
            if len(problems) == len(urls):
                raise CommandError(" ".join(problems))
            history.append(runs)  # a second reading tells who works and who waits
            time.sleep(_INTERVAL_SECONDS)
            if not console.is_terminal:
                console.width = 200
            console.print(_screen(*_read(urls), history, None))
            return 0
        with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
            while True:
                live.update(_screen(runs, problems, history, console.height), refresh=True)
                history.append(runs)
                time.sleep(_INTERVAL_SECONDS)
                runs, problems = _read(urls)
    except KeyboardInterrupt:
        return 0


def _own_endpoint() -> str:
    settings = read_export_settings()
    port = seat.published_port(directory_for(settings)) or settings.port
    return seat.url(settings.host, port, local=True)


def _complete(text: str) -> str:
    try:
        url = urllib.parse.urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("it needs a host, and http or https")
        place = url.netloc if url.port or "://" in text else f"{url.netloc}:{DEFAULT_PORT}"
    except ValueError as error:
        raise CommandError(f"{text!r} is no endpoint: {error}") from None
    return url._replace(netloc=place, path=url.path.rstrip("/") or "/metrics").geturl()


def _read(urls: list[str]) -> tuple[Runs, list[str]]:
    def one(url: str) -> list[Snapshot] | str:
        try:
            return ranks.fetch(url)
        except OSError as error:
            return f"Cannot read {url}: {getattr(error, 'reason', error)}."

    with ThreadPoolExecutor(64) as pool:
        answers = list(pool.map(one, urls))
    found = [snapshot for answer in answers if not isinstance(answer, str) for snapshot in answer]
    # A rank that has restarted on another host is still on show at its old one.
    newest: dict[str, dict[int, Snapshot]] = defaultdict(dict)
    for snapshot in sorted(found, key=lambda snapshot: snapshot.start_time or 0):
        newest[snapshot.labels.get("run_id", "")][rank_of(snapshot)] = snapshot
    runs = {run_id: [own[rank] for rank in sorted(own)] for run_id, own in newest.items()}
    return runs, [answer for answer in answers if isinstance(answer, str)]


def _screen(runs: Runs, problems: list[str], history: deque[Runs], height: int | None) -> Group:
    parts: list[RenderableType] = [Text(formats.printable(p), "yellow") for p in problems]
    rows = None if height is None else max((height - len(parts)) // max(len(runs), 1) - 6, 3)
    for run_id in sorted(runs, key=lambda name: all(s.state != "running" for s in runs[name])):
        snapshots = runs[run_id]
        verdict = diagnose(snapshots, [past[run_id] for past in history if run_id in past])
        parts += [
            Text.assemble((formats.printable(run_id), "bold"), "  ", _summary(snapshots)),
            Text(formats.printable(verdict.sentence), "green" if verdict.healthy else "bold red"),
            _table(snapshots, verdict, rows),
            Text(),
        ]
    return Group(*parts[: -1 if runs else None] or [Text("No rank is reporting here.")])


def _summary(snapshots: list[Snapshot]) -> str:
    info = next((snapshot.info for snapshot in snapshots if snapshot.info), {})
    size = info.get("world_size", str(len(snapshots)))
    count = size if size == str(len(snapshots)) else f"{len(snapshots)} of {size}"
    sizes = [f"{axis} {n}" for axis in AXES if (n := info.get(f"{axis}_size", "1")) != "1"]
    words = [info.get("model"), f"{count} rank{'s' * (size != '1')}", " x ".join(sizes)]
    return formats.printable(", ".join(filter(None, words)))


def _eta(snapshot: Snapshot) -> float | None:
    target, step, seconds = snapshot.target_steps, snapshot.global_step, snapshot.step_seconds
    if target is None or step is None or seconds is None or snapshot.state != "running":
        return None
    return max(target - step, 0) * seconds


def _memory(snapshot: Snapshot) -> str:
    if snapshot.peak_allocated_bytes is not None and snapshot.capacity_bytes:
        return f"{snapshot.peak_allocated_bytes / 2**30:.1f}/{snapshot.capacity_bytes / 2**30:.0f}G"
    resident = snapshot.resident_bytes
    return formats.UNKNOWN if resident is None else f"{resident / 2**30:.1f}G rss"


def _table(snapshots: list[Snapshot], verdict: Verdict, rows: int | None) -> Table:
    axes = [a for a in AXES if any(s.labels.get(f"{a}_rank", "0") != "0" for s in snapshots)]
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    for title in ("rank", "host", *axes, "step", "phase", "loss", "tok/s", "MFU", "memory", "ETA"):
        # In a narrow terminal the host is cut short, and never a number.
        justify: Literal["left", "right"] = "left" if title in ("host", "phase") else "right"
        table.add_column(title, justify=justify, no_wrap=title != "host", overflow="ellipsis")
    # Where not all fit, the ranks that the sentence names come first.
    shown = sorted(snapshots, key=lambda s: rank_of(s) not in verdict.ranks)[:rows]
    for snapshot in sorted(shown, key=rank_of):
        running = snapshot.state == "running"
        cells = (
            snapshot.labels["rank"],
            snapshot.labels.get("host", formats.UNKNOWN),
            *(snapshot.labels.get(f"{axis}_rank", formats.UNKNOWN) for axis in axes),
            formats.whole(snapshot.global_step),
            (snapshot.phase if running else snapshot.state) or formats.UNKNOWN,
            formats.loss(snapshot.loss),
            formats.scaled(snapshot.tokens_per_second),
            formats.percent(snapshot.mfu),
            _memory(snapshot),
            formats.duration(_eta(snapshot)),
        )
        style = "red" if rank_of(snapshot) in verdict.ranks else None
        table.add_row(*(Text(formats.printable(cell)) for cell in cells), style=style)
    if len(shown) < len(snapshots):
        table.caption = f"and {len(snapshots) - len(shown)} more ranks"
    return table
