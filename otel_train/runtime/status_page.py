"""The answer to `GET /`: the node's ranks, and each run's verdict, curves and incidents."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element

from otel_train.core import rank_state
from otel_train.core.curves import Curves
from otel_train.export.curve_files import read_curves
from otel_train.export.rank_files import RankProcess, RankReader
from otel_train.incidents import markup, rank_table
from otel_train.incidents.account import Account, account_of
from otel_train.incidents.finding import SECTION_TITLES, Section
from otel_train.incidents.live import is_same_process, live_runs
from otel_train.incidents.markup import prose, tag
from otel_train.incidents.run_state import RunState
from otel_train.runtime import page_curves
from otel_train.version import __version__

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta http-equiv="refresh" content="5">
<link rel="icon" href="data:,">
<title>otel-train</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #1d2125; background: #fff; max-width: 1100px;
  margin: 0 auto; padding: 24px; overflow-wrap: anywhere; }}
h1 {{ font-size: 24px; margin: 0; }}
h2 {{ font-size: 19px; margin: 32px 0 0; }}
h3 {{ font-size: 15px; margin: 20px 0 4px; }}
table {{ border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }}
th, td {{ text-align: left; vertical-align: top; padding: 3px 24px 3px 0;
  border-bottom: 1px solid #e3e7ea; }}
.quiet, footer {{ color: #5f6b76; font-size: 13px; margin: 0; }}
footer {{ margin-top: 32px; }}
{style}</style>
{body}
<footer>otel-train {version}. This page renews itself every 5 s. For programs:
<a href="metrics">metrics</a> and <a href="incidents">incidents</a>.</footer>
</html>
"""


def render(ranks: RankReader, directory: Path) -> str:
    # It is made from what /incidents gives, so it can show nothing that is private. The curves
    # are earlier values of what /metrics gives.
    processes = ranks.processes()
    runs = live_runs(ranks.read(), [rank_state.to_document(processes)])
    parts = [tag("h1", f"Training on {socket.gethostname()}")]
    for run in runs:
        parts += _run(account_of(run), _curves_of(run, processes, directory))
    if not runs:
        parts.append(
            prose("p", "No rank is reporting here. One appears once it calls `instrument`.")
        )
    style = markup.STYLE + page_curves.STYLE
    return _PAGE.format(style=style, body=markup.html(parts), version=__version__)


def _curves_of(run: RunState, processes: list[RankProcess], directory: Path) -> dict[int, Curves]:
    """Those of the run's latest start, by rank."""
    latest, found = {rank.number: rank for rank in run.ranks}, {}
    for process in processes:
        rank = latest.get(process.number) if process.run_id == run.run_id else None
        is_latest = rank is not None and is_same_process(process, rank)
        if is_latest and (curves := read_curves(directory / process.stem)):
            found[process.number] = curves
    return found


def _run(account: Account, curves: Mapping[int, Curves]) -> Iterator[Element]:
    run, verdict = account.run, account.verdict
    yield tag("h2", run.run_id)
    yield tag("p", rank_table.summary(run), style="quiet")
    if not (current := account.section(Section.CURRENT)):
        style = {True: "healthy", None: "note", False: "current"}[verdict.healthy]
        yield tag("div", prose("p", verdict.sentence), style=f"finding {style}")
    yield from map(markup.finding_block, current)
    try:
        yield from list(page_curves.blocks(curves, is_one_process=run.is_one_process))
    except (ArithmeticError, LookupError, ValueError):
        yield tag("p", "The curves cannot be drawn, since their file is damaged.", style="quiet")
    yield tag("h3", "Process" if run.is_one_process else "Ranks")
    titles, cells = rank_table.cells(run)
    first = titles.index("step") if run.is_one_process else 0
    rows = (
        tag(
            "tr",
            *(tag("td", cell) for cell in own[first:]),
            style="blamed" if number in verdict.ranks else "",
        )
        for number, own in cells.items()
    )
    yield markup.table(titles[first:], rows)
    yield tag("p", rank_table.WINDOWS, style="quiet")
    for section in SECTION_TITLES:
        yield from markup.section_blocks(account, section, account.section(section))
    yield tag("h3", "Incidents")
    yield from list(markup.incident_table(run)) or [tag("p", "None so far.")]
