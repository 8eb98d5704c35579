"""Puts the report together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2
from plotly.offline import get_plotlyjs

from otel_train.core import formats
from otel_train.runlog.offline.history import History
from otel_train.runlog.offline.lifetime import PARTS
from otel_train.runlog.offline.report import account, configs
from otel_train.runlog.offline.report.charts import MAX_SCALARS, Charts
from otel_train.runlog.offline.report.layers import layer_charts
from otel_train.runlog.offline.report.memory import memory_charts
from otel_train.runlog.offline.report.overview import Findings, Overview, colour_of
from otel_train.version import __version__


def render(
    histories: Sequence[History],
    findings: Sequence[Findings],
    style: str,
    part_words: Mapping[str, str],
) -> str:
    """`findings` has one for each run, and `style` is their CSS. `part_words` names a budget's."""
    overview = Overview(histories, findings)
    runs = [(run.label, run.history) for run in overview.runs]
    abandoned = [
        (f"{name}, abandoned {number}" if len(h.abandoned) > 1 else f"{name}, abandoned", curves)
        for name, h in runs
        for number, curves in enumerate(h.abandoned, 1)
    ]
    marks = [*(run.findings.marks for run in overview.runs), *([] for _ in abandoned)]
    charts = Charts([*runs, *abandoned], marks, overview.eval_name)
    scalars = len(charts.scalars)
    some = f": the first {MAX_SCALARS} of {scalars:,}" if scalars > MAX_SCALARS else ""
    losses = charts.losses()
    sections = {
        "Training": charts.training(),
        f"Custom scalars{some}": charts.custom(),
        "Time and memory by part": [*charts.phases(), *memory_charts(runs)],
        "Layers": list(layer_charts(runs)),
    }
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(source).render(
        title=runs[0][0] if len(runs) == 1 else f"{len(runs)} runs",
        overview=overview,
        runs=overview.runs,
        verdict=overview.verdict(part_words) if len(runs) > 1 else [],
        colour_of=colour_of,
        sentences=account.sentences,
        all_settings=configs.all_settings,
        style=style,
        lives=[(name, h.lifetime) for name, h in runs if h.lifetime.has_lost_time],
        parts=PARTS,
        formats=formats,
        losses=losses,
        sections=sections,
        charts=[vars(chart) for section in (losses, *sections.values()) for chart in section],
        comparisons=configs.comparisons(runs),
        plotly=get_plotlyjs(),
        version=__version__,
    )
