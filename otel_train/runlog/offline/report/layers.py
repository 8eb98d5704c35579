"""Heat maps of each layer's norms against the step."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from otel_train.runlog.offline import layers
from otel_train.runlog.offline.history import Curves
from otel_train.runlog.offline.report.charts import Chart
from otel_train.runlog.offline.table import Floats

_TITLES = {"grad_norm": "Gradient norm by layer", "weight_norm": "Weight norm by layer"}
_MAX_CELLS = 30_000
_MAX_COLUMNS = 400
# The colours span at least this factor on either side of a layer's median.
_LEAST_FACTOR = {"grad_norm": 4.0, "weight_norm": 1.1}
_SCALE = [[0, "#0072b2"], [0.5, "#f4f4f4"], [1, "#d55e00"]]


def layer_charts(runs: Sequence[tuple[str, Curves]]) -> Iterator[Chart]:
    for name, history in runs:
        for kind, title in _TITLES.items():
            if norms := layers.norms(history.layers, kind):
                note = "Against each layer's own median. A gap is unknown or not finite."
                chart = Chart(title + (f": {name}" if len(runs) > 1 else ""), note, wide=True)
                chart.traces.append(_heat_map(history.layers.steps, norms, _LEAST_FACTOR[kind]))
                yield chart


def _heat_map(steps: Any, norms: dict[str, Any], least_factor: float) -> dict[str, Any]:
    values = np.ma.masked_invalid(np.ma.stack(list(norms.values())))
    medians = np.array([[np.median(row.compressed()) if row.count() else np.nan] for row in values])
    # A column has the highest norm of its steps, so that no spike is lost.
    width = -(-len(steps) // min(_MAX_COLUMNS, max(_MAX_CELLS // len(norms), 1)))
    starts = np.arange(0, len(steps), width)
    highest = np.fmax.reduceat(values.filled(np.nan), starts, axis=1)
    with np.errstate(all="ignore"):
        doublings = np.log2(highest / medians)
    extent = np.abs(doublings[np.isfinite(doublings)]).max(initial=math.log2(least_factor))
    ticks = [float(extent) * share for share in (-1, -0.5, 0, 0.5, 1)]
    times = "\N{MULTIPLICATION SIGN}"
    return {
        "type": "heatmap",
        "x": steps[starts].tolist(),
        "y": [html.escape(layer, quote=False) for layer in norms],
        "z": _cells(doublings),
        "customdata": _cells(highest),
        "hovertemplate": "%{y}, step %{x}: %{customdata}<extra></extra>",
        "hoverongaps": False,
        "zmin": ticks[0],
        "zmax": ticks[-1],
        "colorscale": _SCALE,
        "colorbar": {
            "thickness": 12,
            "tickvals": ticks,
            "ticktext": [f"{2**tick:,.3g}{times}" for tick in ticks],
        },
    }


def _cells(values: Floats) -> list[list[float | None]]:
    return [[float(f"{v:.4g}") if math.isfinite(v) else None for v in row] for row in values]
