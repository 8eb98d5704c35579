"""A line on stderr every `log_every` steps, and a summary at the end."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection
from statistics import median

from otel_train.core import formats, scalars
from otel_train.core.rates import MEDIAN_LOSS_STEPS, rates, timed_amounts
from otel_train.runlog.downsample import Reading, Readings
from otel_train.runlog.output import Output
from otel_train.runlog.rows import Row
from otel_train.runlog.sinks.console_lines import Part, columns, fits, show

# Of evals' results, and as many of other scalars.
MAX_CUSTOM = 8
# A line that is too wide loses its figures in this order.
_DISPENSABLE = ("flops", "data", "grad_norm", "learning_rate", "peak", "step_seconds", "mfu", "eta")


class _Scalars:
    """The custom scalars that are worth showing, and their values since the last line."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[float]] = {}
        self._steps: dict[str, int] = {}
        self._unshown: set[str] = set()
        self._counts = {True: 0, False: 0}  # by whether they are of an eval

    def add(self, row: Row, own_figures: Collection[str]) -> None:
        step = row["global_step"]
        for name, value in row.get("values", {}).items():
            if name not in self._recent and not self._admit(name, own_figures):
                continue
            # Only a name that is logged at every step is smoothed: an eval result is not.
            if self._steps.get(name) != step - 1 or scalars.is_eval(name):
                self._recent[name].clear()
            self._recent[name].append(float(value))
            self._steps[name] = step
            self._unshown.add(name)

    def _admit(self, name: str, own_figures: Collection[str]) -> bool:
        is_eval = scalars.is_eval(name)
        if self._counts[is_eval] >= MAX_CUSTOM:
            return False
        if scalars.is_bookkeeping(name) or scalars.copy_of(name) in own_figures:
            return False
        self._counts[is_eval] += 1
        self._recent[name] = deque(maxlen=MEDIAN_LOSS_STEPS)
        return True

    def take(self, own_figures: Collection[str]) -> dict[int, list[Part]]:
        """By the step at which they were logged, the earliest first."""
        by_step = defaultdict(list)
        for name, recent in self._recent.items():
            if name in self._unshown and scalars.copy_of(name) not in own_figures:
                text = f"{formats.printable(name)} {recent[-1]:.4g}"
                if len(recent) > 1 and all(map(math.isfinite, recent)):
                    text = f"median {formats.printable(name)} {median(recent):.4g}"
                by_step[self._steps[name]].append(Part("rest", text))
        self._unshown.clear()
        return dict(sorted(by_step.items()))


class Console:
    """The sink, which runs on a thread of its own."""

    name = "the console"
    closing_seconds = 1.0
    takes_second_end = True

    def __init__(self, every: int) -> None:
        self._readings = Readings(every)
        self._run: Row = {}
        self._losses: deque[float] = deque(maxlen=MEDIAN_LOSS_STEPS)
        self._scalars = _Scalars()
        self._own_figures: set[str] = set()  # as `scalars.copy_of` names them
        self._sums: dict[str, float] = defaultdict(float)
        self._last_step: Row = {}
        self._last_loss: float | None = None
        self._fullest: Row = {}  # the sample with the highest peak
        self._due: Reading | None = None
        # By the width: how many of _DISPENSABLE are left out. It never falls, so columns stay put.
        self._left_out: dict[int, int] = defaultdict(int)

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            # A line waits for the scalars that the script logs just after its step.
            if row["type"] in ("step", "end"):
                self._print_due()
            self._note(row)
            for reading in self._readings.of(row):
                self._due = reading if reading.values or row["type"] == "step" else self._due
        has_ended = rows[-1]["type"] == "end"
        self._print_due(with_eta=not has_ended)
        if has_ended:
            for step, parts in self._scalars.take(self._own_figures).items():
                show([self._progress(step), *parts])
            show(self._summary(rows[-1]))

    def _note(self, row: Row) -> None:
        if row["type"] in ("run", "info"):
            self._run = row
        elif row["type"] == "step":
            self._note_step(row)
        elif row["type"] == "scalars":
            self._scalars.add(row, self._own_figures)
        elif row.get("peak_allocated_bytes", -1) > self._fullest.get("peak_allocated_bytes", -1):
            self._fullest = row

    def _note_step(self, row: Row) -> None:
        sums, self._last_step = self._sums, row
        sums["steps"] += 1
        if row["step_seconds"]:
            sums["timed steps"] += 1
        for name, amount in timed_amounts(row["step_seconds"] or 0, row).items():
            sums[name] += amount
        if row["loss"] is not None:
            self._own_figures.add("loss")
            self._last_loss = loss = float(row["loss"])
            if math.isfinite(loss):
                self._losses.append(loss)
        if "grad_norm" in row:
            self._own_figures.add("grad_norm")
        if "learning_rates" in row:
            self._own_figures.add("learning_rate")

    @property
    def _is_alone(self) -> bool:
        return bool(self._run["info"].get("world_size", "1") == "1")

    def _print_due(self, *, with_eta: bool = True) -> None:
        if self._due is None:
            return
        reading, self._due, width = self._due, None, columns()
        while True:
            left_out = _DISPENSABLE[: self._left_out[width]]
            line = self._line(reading, left_out if with_eta else (*left_out, "eta"))
            if fits(line, width) or left_out == _DISPENSABLE:
                break
            self._left_out[width] += 1
        logged = self._scalars.take(self._own_figures)
        if fits([*line, *logged.get(reading.step, ())], width):
            line += logged.pop(reading.step, ())
        lines = [(step, [self._progress(step), *parts]) for step, parts in logged.items()]
        for _, parts in sorted([(reading.step, line), *lines], key=lambda pair: pair[0]):
            show(parts)

    def _line(self, reading: Reading, left_out: Collection[str]) -> list[Part]:
        values = reading.values
        seconds = values.get("step_seconds")
        parts = [self._progress(reading.step, None if "eta" in left_out else seconds)]
        parts += self._loss(values.get("loss"))
        norm = values.get("grad_norm")
        if norm is not None and ("grad_norm" not in left_out or not math.isfinite(norm)):
            parts.append(Part("rest", f"grad norm {norm:.3g}"))
        lrs = [rate for name, rate in values.items() if name.startswith("learning_rate/")]
        if lrs and "learning_rate" not in left_out:
            parts.append(Part("rest", _learning_rates(lrs)))
        found = {name.removeprefix("device_"): value for name, value in values.items()}
        parts += self._speed(found, left_out)
        if "peak" not in left_out:
            parts += _memory(values)
        if seconds is not None and "step_seconds" not in left_out:
            text = f"{formats.duration(seconds)}/step"
            if "data_seconds" in values and "data" not in left_out:
                text += f" (data {formats.duration(values['data_seconds'])})"
            parts.append(Part("rest", text))
        return parts

    def _progress(self, step: int, step_seconds: float | None = None) -> Part:
        if not (total := self._run.get("target_steps")):
            return Part("step", f"step {step:,}")
        text = f"step {step:>{len(f'{total:,}')},}/{total:,}"
        if step_seconds and step < total:
            text += f" ETA {formats.duration((total - step) * step_seconds)}"
        return Part("step", text)

    def _loss(self, latest: float | None) -> list[Part]:
        whose = "" if self._is_alone else f"rank {self._run['labels']['rank']}'s "
        parts = []
        if latest is not None and not math.isfinite(latest):
            parts.append(Part("bad", f"{whose}loss {latest}"))
        elif latest is not None:
            name = "median loss" if len(self._losses) > 1 else "loss"
            parts.append(Part("loss", f"{whose}{name} {formats.loss(median(self._losses))}"))
        if steps := self._readings.nonfinite_steps:
            parts.append(Part("bad", f"not finite in {formats.count(steps, 'step')}"))
        return parts

    def _speed(self, found: dict[str, float], left_out: Collection[str]) -> list[Part]:
        """`found` has the keys that `rates` gives."""
        texts = []
        if units := [unit for unit in ("tokens", "samples") if f"{unit}_per_second" in found]:
            rate = f"{formats.scaled(found[f'{units[0]}_per_second'])} {units[0]}/s"
            texts.append(rate if self._is_alone else f"{rate}/device")
        if "flops_per_second" in found and "flops" not in left_out:
            texts.append(formats.scaled(found["flops_per_second"], "FLOP/s"))
        if "mfu" in found and "mfu" not in left_out:
            texts.append(f"MFU {formats.percent(found['mfu'])}")
        return [Part("speed", text) for text in texts]

    def _summary(self, end: Row) -> list[Part]:
        sums, phases = self._sums, end["total_phase_seconds"]
        total = sum(phases.values())
        name, steps = formats.printable(self._run["labels"]["run_id"]), int(sums["steps"])
        took = f"{formats.count(steps, 'step')} in {formats.duration(total)}"
        state = "ended" if end.get("awaits_status") else end["state"]
        parts = [Part("step", f"{name} {state}: {took}"), *self._loss(self._last_loss)]
        parts += self._speed(rates(sums.get, self._last_step.get("peak_flops")), ["flops"])
        parts += _memory(self._fullest)
        if timed := sums["timed steps"]:
            parts.append(Part("rest", f"{formats.duration(sums['seconds'] / timed)}/step"))
        shares = sorted(((s / total, p) for p, s in phases.items() if s >= total / 100))[::-1]
        if shares:
            times = ", ".join(f"{phase} {share:.0%}" for share, phase in shares)
            parts.append(Part("rest", f"of all its time: {times}"))
        return parts


def _learning_rates(by_group: list[float]) -> str:
    distinct = list(dict.fromkeys(f"{rate:.2e}" for rate in by_group))
    if len(distinct) > 2:
        return f"lr {min(by_group):.2e} to {max(by_group):.2e}"
    return "lr " + ", ".join(distinct)


def _memory(values: Row) -> list[Part]:
    if (peak := values.get("peak_allocated_bytes")) is None:
        return []
    share = f" ({peak / values['capacity_bytes']:.0%})" if values.get("capacity_bytes") else ""
    return [Part("memory", f"peak {peak / 2**30:.1f} GiB{share}")]


OUTPUT = Output(lambda settings: settings.console, lambda run: Console(run.settings.log_every))
