"""Show a live table of ranks, and name one that is stuck, slow or has failed."""

from __future__ import annotations

import argparse
import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Literal

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from otel_train.cli import CommandError, endpoints, whole_job
from otel_train.cli.account_view import VERDICT_STYLES
from otel_train.cli.endpoints import Runs
from otel_train.core import formats
from otel_train.incidents import rank_table
from otel_train.incidents.account import account_of
from otel_train.incidents.finding import Section
from otel_train.incidents.run_state import RunState
from otel_train.incidents.verdict import Verdict

_READINGS_KEPT = 50
_JOB_SECONDS = 5.0  # between two readings, each of which takes many queries

Readings = Iterator[tuple[Runs, Mapping[str, str]]]  # with the problems, by URL


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "urls", nargs="*", metavar="URL", help="endpoints, as HOST[:PORT] or in full (this node's)"
    )
    parser.add_argument("--once", action="store_true", help="print the table and exit")
    whole_job.configure(parser)


def main(arguments: argparse.Namespace) -> int:
    console = Console(highlight=False)
    is_once = arguments.once or not console.is_terminal
    job = whole_job.named_in(arguments, arguments.urls)
    readings = _of_job(job) if job else _of_endpoints(endpoints.urls_of(arguments.urls), is_once)
    try:
        first = next(readings)
        if is_once:
            if not console.is_terminal:
                console.width = 400
            console.print(_screen(*first, None))
            return 0
        with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
            for runs, problems in itertools.chain([first], readings):
                live.update(_screen(runs, problems, console.height), refresh=True)
    except KeyboardInterrupt:
        pass
    return 0


def _of_endpoints(urls: list[str], is_once: bool) -> Readings:
    history: deque[Runs] = deque(maxlen=_READINGS_KEPT)
    while True:
        runs, problems = endpoints.read(urls, history)
        if history or not is_once:  # a second reading tells who works and who waits
            yield runs, problems
        elif all(url in problems for url in urls):
            raise CommandError(" ".join(problems.values()))
        history.append(runs)
        time.sleep(endpoints.READING_SECONDS)


def _of_job(job: whole_job.WholeJob) -> Readings:
    """Only the first reading must succeed: a port-forward may drop, and come back."""
    yield [job.read(with_progress=True)], {}
    while True:
        time.sleep(_JOB_SECONDS)
        try:
            yield [job.read()], {}
        except CommandError as error:
            yield [], {job.prometheus.url: str(error)}


def _screen(runs: Runs, problems: Mapping[str, str], height: int | None) -> Group:
    parts: list[RenderableType] = [Text(formats.printable(p), "yellow") for p in problems.values()]
    rows = None if height is None else max((height - len(parts)) // max(len(runs), 1) - 8, 3)
    for run in runs:
        account = account_of(run)
        verdict, summary = account.verdict, rank_table.summary(run)
        parts += [
            Text.assemble((formats.printable(run.run_id), "bold"), "  ", summary),
            Text(formats.printable(verdict.sentence), VERDICT_STYLES[verdict.healthy]),
        ]
        if verdict.healthy is not False and (past := account.section(Section.PAST)):
            parts.append(Text(formats.printable(f"Earlier: {past[-1].sentence}"), "yellow"))
        parts += [_table(run, verdict, rows), Text()]
    if runs:
        parts[-1] = Text(rank_table.WINDOWS, "dim")
    return Group(*parts or [Text("No rank is reporting here.")])


def _table(run: RunState, verdict: Verdict, rows: int | None) -> Table:
    titles, cells = rank_table.cells(run)
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    for title in titles:
        # In a narrow terminal the host is cut short, and never a number.
        justify: Literal["left", "right"] = "left" if title in ("host", "phase") else "right"
        table.add_column(title, justify=justify, no_wrap=title != "host", overflow="ellipsis")
    # Where not all fit, the ranks that the sentence names come first.
    named = set(verdict.ranks)
    shown = sorted(cells, key=lambda rank: rank not in named)[:rows]
    for rank in sorted(shown):
        style = "red" if rank in named else None
        table.add_row(*(Text(formats.printable(cell)) for cell in cells[rank]), style=style)
    if len(shown) < len(cells):
        table.caption = f"and {len(cells) - len(shown)} more ranks"
    return table
