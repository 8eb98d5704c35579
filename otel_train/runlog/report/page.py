"""Puts the report together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from importlib import resources

import jinja2
from plotly.offline import get_plotlyjs

from otel_train.runlog.history import History
from otel_train.runlog.report import account, configs
from otel_train.runlog.report.charts import COLOURS, MAX_SCALARS, Charts
from otel_train.version import __version__


def render(histories: Sequence[History]) -> str:
    ids = Counter(history.run_id for history in histories)
    runs = [
        (h.run_id if ids[h.run_id] == 1 else f"{h.run_id} ({h.source.folder})", h)
        for h in histories
    ]
    charts = Charts(runs)
    some = f": the first {MAX_SCALARS} of {len(charts.scalars):,}" * (
        len(charts.scalars) > MAX_SCALARS
    )
    sections = {"Training": charts.training(), f"Custom scalars{some}": charts.custom()}
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(source).render(
        title=runs[0][0] if len(runs) == 1 else f"{len(runs)} runs",
        runs=[
            (name, COLOURS[n % len(COLOURS)], account.sentences(h), configs.settings(h.opening))
            for n, (name, h) in enumerate(runs)
        ],
        sections=sections,
        charts=[vars(chart) for section in sections.values() for chart in section],
        comparisons=configs.comparisons(runs),
        plotly=get_plotlyjs(),
        version=__version__,
    )
