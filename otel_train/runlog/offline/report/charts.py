"""The plots, as plotly.js takes them."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from otel_train.core.records import PHASES
from otel_train.core.scalars import is_bookkeeping, is_eval
from otel_train.runlog.offline.history import Column, Curves
from otel_train.runlog.offline.report.marks import Mark, placed
from otel_train.runlog.offline.report.overview import COLOURS, colour_of
from otel_train.runlog.offline.report.thinning import extremes, means
from otel_train.runlog.offline.table import Steps, Table

_PHASE_COLOURS = {
    "startup": "#f0e442",
    "data": "#d55e00",
    "forward": "#56b4e9",
    "backward": "#0072b2",
    "optimizer": "#009e73",
    "other": "#999999",
    "eval": "#cc79a7",
    "generate": "#8c6d31",
    "checkpoint": "#e69f00",
    "idle": "#d0d0d0",
}
_INCIDENT_COLOUR = "#c62828"
MAX_SCALARS = 200
_MAX_BUCKETS = 800
# Over all lines, each bucket being three points of some 20 bytes.
_ALL_BUCKETS = 60_000
_MEMORY = {
    "peak_allocated_bytes": "peak allocated",
    "reserved_bytes": "reserved",
    "capacity_bytes": "capacity",
    "resident_bytes": "host",
}


@dataclass
class Chart:
    """One plot. The page's script reads these fields."""

    title: str
    note: str = ""
    tick_format: str = "~g"
    from_zero: bool = True
    wide: bool = False
    is_loss: bool = False  # the page can smooth it, and give it a log axis
    # None leaves it to the number of lines. With many runs, the table is the key to the colours.
    has_legend: bool | None = None
    traces: list[dict[str, Any]] = field(default_factory=list)
    # Steps at which a run went on after a restart, each with the run's colour.
    restarts: list[tuple[int, str]] = field(default_factory=list)
    marks: list[dict[str, Any]] = field(default_factory=list)


def _short(values: Any) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]


def _label(text: str) -> str:
    """plotly.js reads tags in names."""
    return html.escape(text, quote=False)


class Charts:
    """All the plots of a report."""

    def __init__(
        self,
        runs: Sequence[tuple[str, Curves]],
        marks: Sequence[Sequence[Mark]],
        eval_name: str | None,
    ) -> None:
        """`marks` holds each run's. `eval_name` is the scalar that is plotted beside the loss."""
        self._eval_name = eval_name
        self._runs = runs
        self._marks = marks
        self.scalars = list(dict.fromkeys(name for _, history in runs for name in history.custom))
        lines = sum(20 + min(len(history.custom), MAX_SCALARS) for _, history in runs)
        self._buckets = max(min(_ALL_BUCKETS // lines, _MAX_BUCKETS), 8)

    def _of_ranks(self, note: str) -> str:
        """Nothing, if every run is a single process."""
        sizes = (part.world_size for _, history in self._runs for part in history.parts)
        return note if max(sizes) > 1 else ""

    def _each(self, chart: Chart) -> Iterator[tuple[Curves, str, str]]:
        drawn = []
        if len(self._runs) > 1:
            chart.has_legend = len(self._runs) <= len(COLOURS)
        for index, (name, history) in enumerate(self._runs):
            colour, before = colour_of(index), len(chart.traces)
            yield history, name, colour
            if len(chart.traces) > before:
                steps = [part.first_step for part in history.parts[1:]]
                chart.restarts += [(step, colour) for step in steps if step is not None]
                drawn.append(index)
        self._mark(chart, drawn)

    def _mark(self, chart: Chart, indices: Sequence[int]) -> None:
        """Give it the incidents of these runs."""
        marks = []
        for index in indices:
            for mark in self._marks[index]:
                if len(self._runs) == 1:
                    marks.append((mark, _INCIDENT_COLOUR))
                else:
                    named = mark._replace(
                        description=f"{mark.description}, in {self._runs[index][0]}"
                    )
                    marks.append((named, colour_of(index)))
        steps = [step for trace in chart.traces for step in trace["x"][:1] + trace["x"][-1:]]
        span = max(steps, default=0) - min(steps, default=0)
        chart.marks = placed(marks, span * (1 if chart.wide else 2))

    def _line(
        self,
        chart: Chart,
        steps: Steps,
        column: Column,
        name: str,
        colour: str,
        dash: str = "solid",
    ) -> None:
        known, values = ~np.ma.getmaskarray(column), np.ma.getdata(column)
        finite = np.isfinite(values)
        bad, steps, values = steps[known & ~finite], steps[known & finite], values[known & finite]
        common = {"name": _label(name), "legendgroup": name}
        if len(values):
            kept = extremes(values, self._buckets)
            is_thinned = len(kept) < len(values) and dash == "solid"
            line = {
                "color": colour,
                "width": 1 if is_thinned or dash != "solid" else 1.5,
                "dash": dash,
            }
            mode = "lines+markers" if len(kept) < 30 and dash == "solid" else "lines"
            points = {"x": steps[kept].tolist(), "y": _short(values[kept])}
            faint = {"opacity": 0.45, "showlegend": False} if is_thinned else {}
            chart.traces.append({**common, **points, "mode": mode, "line": line, **faint})
            if is_thinned:
                x, y = (means(numbers, self._buckets // 2) for numbers in (steps, values))
                line = {"color": colour, "width": 2}
                smooth = {"x": x.round().tolist(), "y": _short(y), "mode": "lines", "line": line}
                chart.traces.append({**common, **smooth})
        if len(bad):
            x = bad[extremes(bad.astype(np.float64), self._buckets // 4)].tolist()
            top = float(values.max()) if len(values) else 0.0
            marker = {"color": colour, "symbol": "x", "size": 9}
            label = _label(f"{name}: not finite")
            chart.traces.append(
                {"name": label, "x": x, "y": [top] * len(x), "mode": "markers", "marker": marker}
                | {"hoverinfo": "x+name"}
            )

    def _of_steps(self, chart: Chart, column: str) -> Chart:
        for history, name, colour in self._each(chart):
            self._line(chart, history.steps.steps, history.columns()[column](), name, colour)
        return chart

    def _loss(self) -> Chart:
        chart = Chart(
            "Loss", self._of_ranks("The mean across ranks."), from_zero=False, is_loss=True
        )
        chart.wide = self._eval_name is None
        for history, name, colour in self._each(chart):
            columns, steps = history.columns(), history.steps.steps
            mean, highest = columns["loss"](), columns["loss_max"]()
            if np.ma.filled(highest > mean, False).any():
                chart.note = "The mean across ranks, and dotted, the maximum."
                finite = np.ma.masked_invalid(highest)
                self._line(chart, steps, finite, f"{name}: maximum", colour, "dot")
            self._line(chart, steps, mean, name, colour)
        return chart

    def _throughput(self) -> Chart:
        choices = {
            "tokens_per_second": ("Tokens/s", "The whole job's, without eval and checkpoints."),
            "device_tokens_per_second": ("Tokens/s per device", "Not every rank's log is here."),
            "samples_per_second": ("Samples/s", "The whole job's, without eval and checkpoints."),
        }

        def runs_with(column: str) -> int:
            return sum(bool(history.columns()[column]().count()) for _, history in self._runs)

        column = max(choices, key=runs_with)
        return self._of_steps(Chart(*choices[column], tick_format="~s"), column)

    def _learning_rates(self) -> Chart:
        chart = Chart("Learning rate", tick_format=".1e")
        for history, name, colour in self._each(chart):
            rates = [
                (column.partition("/")[2], history.steps.steps, make)
                for column, make in history.columns().items()
                if column.startswith("learning_rate/")
            ]
            rates += [
                (group, table.steps, partial(table.mean, "value"))
                for group, table in history.later_rates.items()
            ]
            for group, steps, make in rates:
                label = f"{name}: group {group}" if len(rates) > 1 else name
                self._line(chart, steps, make(), label, colour, "solid" if group == "0" else "dash")
        return chart

    def _memory(self) -> Chart:
        chart = Chart("Memory, GiB", self._of_ranks("On the rank where it is highest."))
        for history, name, colour in self._each(chart):
            dashes = ("solid", "dash", "dot", "dashdot")
            fields = [field for field in _MEMORY if field in history.samples.names]
            for column, dash in zip(fields, dashes, strict=False):
                gibibytes = history.samples.highest(column) / 2**30
                label = f"{name}: {_MEMORY[column]}" if len(self._runs) > 1 else _MEMORY[column]
                self._line(chart, history.samples.steps, gibibytes, label, colour, dash)
        return chart

    def phases(self) -> Iterator[Chart]:
        for index, (name, history) in enumerate(self._runs):
            title = "Seconds per step, by phase" + (f": {name}" if len(self._runs) > 1 else "")
            chart = Chart(
                title,
                f"{self._of_ranks('The mean across ranks. ')}A start's first step is left out.",
            )
            timed = ~np.ma.getmaskarray(history.steps.mean("step_seconds"))
            phases, buckets = history.phases(), self._buckets // 4
            for phase in filter(phases.__contains__, PHASES) if timed.any() else ():
                if (seconds := phases[phase]()[timed]).any():
                    colour = _PHASE_COLOURS[phase]
                    chart.traces.append(
                        {
                            "name": phase,
                            "x": means(history.steps.steps[timed], buckets).round().tolist(),
                            "y": _short(means(seconds, buckets)),
                            "stackgroup": "phases",
                            "mode": "lines",
                            "fillcolor": colour,
                            "line": {"width": 0, "color": colour},
                        }
                    )
            chart.restarts = [(p.first_step, "#333") for p in history.parts[1:] if p.first_step]
            self._mark(chart, [index])
            if chart.traces:
                yield chart

    def _scalar(self, chart: Chart, scalar: str) -> Chart:
        for history, name, colour in self._each(chart):
            table = history.custom.get(scalar, Table())
            self._line(chart, table.steps, table.mean("value"), name, colour)
        return chart

    def losses(self) -> list[Chart]:
        charts = [self._loss()]
        if (name := self._eval_name) is not None:
            charts.append(
                self._scalar(Chart("Eval loss", name, from_zero=False, is_loss=True), name)
            )
        return [chart for chart in charts if chart.traces]

    def training(self) -> list[Chart]:
        charts = [
            self._throughput(),
            self._of_steps(Chart("MFU", self._of_ranks("The mean across ranks."), "~%"), "mfu"),
            self._memory(),
            self._of_steps(Chart("Gradient norm", "Before clipping."), "grad_norm"),
            self._learning_rates(),
            self._of_steps(Chart("Loss scale", tick_format="~s"), "loss_scale"),
        ]
        return [chart for chart in charts if chart.traces]

    def custom(self) -> list[Chart]:
        """The evals come first, and a trainer's bookkeeping last."""
        names = [name for name in self.scalars[:MAX_SCALARS] if name != self._eval_name]
        names.sort(key=lambda name: (is_bookkeeping(name), not is_eval(name), name))
        charts = [self._scalar(Chart(name, from_zero=False), name) for name in names]
        return [chart for chart in charts if chart.traces]
