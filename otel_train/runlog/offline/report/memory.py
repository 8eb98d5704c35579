"""The plot of memory by part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from otel_train.core.memory import PARTS
from otel_train.runlog.offline.history import Curves
from otel_train.runlog.offline.report.charts import Chart
from otel_train.runlog.offline.report.thinning import extremes
from otel_train.runlog.offline.table import Floats

_COLOURS = ("#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#d0d0d0")
_BUCKETS = 200


def memory_charts(runs: Sequence[tuple[str, Curves]]) -> Iterator[Chart]:
    for name, history in runs:
        table = history.memory.table
        if not len(table.steps):
            continue
        parts = {part: _gibibytes(history, part) for part in PARTS}
        used = sum(sizes for part, sizes in parts.items() if part != "cache")
        # The gradients and the activations take turns in the same cached memory.
        parts["cache"] = np.maximum(_gibibytes(history, "reserved_bytes") - used, 0)
        kept = extremes(np.asarray(used), _BUCKETS)
        steps = table.steps[kept].tolist()
        if len(steps) == 1:  # which would have no width
            steps, kept = [steps[0] - 1, steps[0]], kept.repeat(2)
        title = "Device memory by part, GiB" + (f": {name}" if len(runs) > 1 else "")
        chart = Chart(title, f"On rank {history.memory.rank}, the fullest.")
        for (part, sizes), colour in zip(parts.items(), _COLOURS, strict=True):
            area = {"stackgroup": "parts", "fillcolor": colour, "line": {"width": 0}}
            points = {"x": steps, "y": sizes[kept].round(4).tolist()}
            chart.traces.append({"name": part, "mode": "lines", **points, **area})
        capacity = _gibibytes(history, "capacity_bytes")[kept].round(4).tolist()
        line = {"color": "#d55e00", "width": 2}
        chart.traces.append(
            {"name": "capacity", "mode": "lines", "x": steps, "y": capacity, "line": line}
        )
        yield chart


def _gibibytes(history: Curves, column: str) -> Floats:
    sizes: Floats = np.ma.masked_invalid(history.memory.table.mean(column)).filled(0) / 2**30
    return sizes
