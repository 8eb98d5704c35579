"""Puts the report together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
from plotly.offline import get_plotlyjs

from otel_train.core import formats
from otel_train.runlog.offline.history import History
from otel_train.runlog.offline.lifetime import PARTS
from otel_train.runlog.offline.report import account, configs
from otel_train.runlog.offline.report.charts import COLOURS, MAX_SCALARS, Charts
from otel_train.runlog.offline.report.layers import layer_charts
from otel_train.runlog.offline.report.marks import Mark
from otel_train.runlog.offline.report.memory import memory_charts
from otel_train.version import __version__


class Findings(NamedTuple):
    """A run's account. All but the marks is HTML, in which users' text has been escaped."""

    incidents: str
    table: str
    others: str
    marks: Sequence[Mark]


def render(histories: Sequence[History], findings: Sequence[Findings], style: str) -> str:
    """`findings` has one for each run, and `style` is their CSS."""
    ids = Counter(history.run_id for history in histories)
    runs = [
        (h.run_id if ids[h.run_id] == 1 else f"{h.run_id} ({h.source.folder})", h)
        for h in histories
    ]
    abandoned = [
        (f"{name}, abandoned {number}" if len(h.abandoned) > 1 else f"{name}, abandoned", curves)
        for name, h in runs
        for number, curves in enumerate(h.abandoned, 1)
    ]
    marks = [*(own.marks for own in findings), *([] for _ in abandoned)]
    charts = Charts([*runs, *abandoned], marks)
    scalars = len(charts.scalars)
    some = f": the first {MAX_SCALARS} of {scalars:,}" if scalars > MAX_SCALARS else ""
    sections = {
        "Training": [*charts.training(), *memory_charts(runs)],
        "Layers": list(layer_charts(runs)),
        f"Custom scalars{some}": charts.custom(),
    }
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(source).render(
        title=runs[0][0] if len(runs) == 1 else f"{len(runs)} runs",
        runs=[
            (name, COLOURS[n % len(COLOURS)], account.sentences(h), configs.settings(h.opening))
            for n, (name, h) in enumerate(runs)
        ],
        findings=findings,
        style=style,
        notes=[history.source.notes for history in histories],
        lives=[(name, h.lifetime) for name, h in runs if h.lifetime.wall_seconds],
        parts=PARTS,
        formats=formats,
        sections=sections,
        charts=[vars(chart) for section in sections.values() for chart in section],
        comparisons=configs.comparisons(runs),
        plotly=get_plotlyjs(),
        version=__version__,
    )
