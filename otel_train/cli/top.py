"""Show a live table of ranks, and name one that is stuck, slow or has failed."""

from __future__ import annotations

import argparse
import time
from collections import deque
from collections.abc import Mapping
from typing import Literal

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from otel_train.cli import CommandError, endpoints
from otel_train.cli.account_view import VERDICT_STYLES
from otel_train.cli.endpoints import Runs
from otel_train.core import formats
from otel_train.incidents import rank_table
from otel_train.incidents.account import account_of
from otel_train.incidents.finding import Section
from otel_train.incidents.run_state import RunState
from otel_train.incidents.verdict import Verdict

_READINGS_KEPT = 50


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "urls", nargs="*", metavar="URL", help="endpoints, as HOST[:PORT] or in full (this node's)"
    )
    parser.add_argument("--once", action="store_true", help="print the table and exit")


def main(arguments: argparse.Namespace) -> int:
    urls = endpoints.urls_of(arguments.urls)
    console = Console(highlight=False)
    history: deque[Runs] = deque(maxlen=_READINGS_KEPT)
    try:
        runs, problems = endpoints.read(urls)
        if arguments.once or not console.is_terminal:
            if all(url in problems for url in urls):
                raise CommandError(" ".join(problems.values()))
            time.sleep(endpoints.READING_SECONDS)  # a second reading tells who works and who waits
            if not console.is_terminal:
                console.width = 400
            console.print(_screen(*endpoints.read(urls, [runs]), None))
            return 0
        with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
            while True:
                live.update(_screen(runs, problems, console.height), refresh=True)
                history.append(runs)
                time.sleep(endpoints.READING_SECONDS)
                runs, problems = endpoints.read(urls, history)
    except KeyboardInterrupt:
        return 0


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
    return Group(*parts[: -1 if runs else None] or [Text("No rank is reporting here.")])


def _table(run: RunState, verdict: Verdict, rows: int | None) -> Table:
    titles, cells = rank_table.cells(run)
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    for title in titles:
        # In a narrow terminal the host is cut short, and never a number.
        justify: Literal["left", "right"] = "left" if title in ("host", "phase") else "right"
        table.add_column(title, justify=justify, no_wrap=title != "host", overflow="ellipsis")
    # Where not all fit, the ranks that the sentence names come first.
    shown = sorted(cells, key=lambda rank: rank not in verdict.ranks)[:rows]
    for rank in sorted(shown):
        style = "red" if rank in verdict.ranks else None
        table.add_row(*(Text(formats.printable(cell)) for cell in cells[rank]), style=style)
    if len(shown) < len(cells):
        table.caption = f"and {len(cells) - len(shown)} more ranks"
    return table
