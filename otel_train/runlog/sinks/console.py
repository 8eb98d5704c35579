"""A line on stderr every `log_every` steps, and a summary at the end."""

from __future__ import annotations

import math
import os
import sys
from collections import defaultdict, deque
from statistics import median

from otel_train.core import formats, messages
from otel_train.core.rates import rates, timed_amounts
from otel_train.runlog.downsample import Reading, Readings
from otel_train.runlog.output import Output
from otel_train.runlog.rows import Row

SMOOTHING_STEPS = 20
MAX_CUSTOM = 8
_COLOURS = {"step": "1", "loss": "32", "bad": "1;31", "speed": "36", "memory": "35", "rest": "0"}

Part = tuple[str, str]  # a key of _COLOURS, and text


class Console:
    """The sink, which runs on a thread of its own."""

    name = "the console"
    closing_seconds = 1.0
    takes_second_end = True

    def __init__(self, every: int) -> None:
        self._readings = Readings(every)
        self._run: Row = {}
        self._losses: deque[float] = deque(maxlen=SMOOTHING_STEPS)
        self._custom: dict[str, deque[float]] = {}
        self._sums: dict[str, float] = defaultdict(float)
        self._last_loss: float | None = None
        self._due: Reading | None = None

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
            _print(self._summary(rows[-1]))

    def _note(self, row: Row) -> None:
        sums = self._sums
        if row["type"] in ("run", "info"):
            self._run = row
        elif row["type"] == "step":
            sums["steps"] += 1
            if row["loss"] is not None:
                self._last_loss = loss = float(row["loss"])
                if math.isfinite(loss):
                    self._losses.append(loss)
                    sums["loss"] += loss
                    sums["losses"] += 1
            for name, amount in timed_amounts(row["step_seconds"] or 0, row).items():
                sums[name] += amount
        for name, value in row.get("values", {}).items():
            if name in self._custom or len(self._custom) < MAX_CUSTOM:
                recent = self._custom.setdefault(name, deque(maxlen=SMOOTHING_STEPS))
                # Only a name that is logged at every step is smoothed: an eval result is not.
                if row["global_step"] - sums[f"at {name}"] > 1:
                    recent.clear()
                recent.append(float(value))
                sums[f"at {name}"] = row["global_step"]

    @property
    def _is_alone(self) -> bool:
        return bool(self._run["info"].get("world_size", "1") == "1")

    def _whose(self) -> str:
        return "loss" if self._is_alone else f"rank {self._run['labels']['rank']}'s loss"

    def _rate(self, rate: float, unit: str) -> str:
        text = f"{formats.scaled(rate)} {unit}/s"
        return text if self._is_alone else f"{text}/device"

    def _print_due(self, *, with_eta: bool = True) -> None:
        if self._due is not None:
            reading, self._due = self._due, None
            values = reading.values
            parts = [
                self._progress(reading, with_eta),
                *self._learning(values),
                *self._speed(values),
            ]
            parts += _memory(values)
            if "step_seconds" in values:
                text = f"{formats.duration(values['step_seconds'])}/step"
                if "data_seconds" in values:
                    text += f" (data {formats.duration(values['data_seconds'])})"
                parts.append(("rest", text))
            for name, recent in self._custom.items():
                value = median(recent) if all(map(math.isfinite, recent)) else recent[-1]
                parts.append(("rest", f"{formats.printable(name)} {value:.4g}"))
            _print(parts)

    def _progress(self, reading: Reading, with_eta: bool) -> Part:
        text = f"step {reading.step:,}"
        if total := self._run.get("target_steps"):
            text = f"step {reading.step:>{len(f'{total:,}')},}/{total:,}"
            seconds = reading.values.get("step_seconds")
            if with_eta and seconds and reading.step < total:
                text += f" ETA {formats.duration((total - reading.step) * seconds)}"
        return "step", text

    def _learning(self, values: dict[str, float]) -> list[Part]:
        parts: list[Part] = []
        if not math.isfinite(values.get("loss", 0)):
            parts.append(("bad", f"{self._whose()} {values['loss']}"))
        elif "loss" in values:
            mean = formats.loss(self._sums["loss"] / self._sums["losses"])
            smoothed = formats.loss(median(self._losses))
            parts.append(("loss", f"{self._whose()} {smoothed} (mean {mean})"))
        parts += self._nonfinite()
        if "grad_norm" in values:
            parts.append(("rest", f"grad norm {values['grad_norm']:.3g}"))
        if lrs := [rate for name, rate in values.items() if name.startswith("learning_rate/")]:
            parts.append(("rest", "lr " + ", ".join(dict.fromkeys(f"{r:.2e}" for r in lrs))))
        return parts

    def _nonfinite(self) -> list[Part]:
        steps = self._readings.nonfinite_steps
        return [("bad", f"not finite in {formats.count(steps, 'step')}")] if steps else []

    def _speed(self, values: dict[str, float]) -> list[Part]:
        texts = []
        if "device_tokens_per_second" in values:
            texts.append(self._rate(values["device_tokens_per_second"], "tokens"))
        elif "device_samples_per_second" in values:
            texts.append(self._rate(values["device_samples_per_second"], "samples"))
        if "device_flops_per_second" in values:
            texts.append(formats.scaled(values["device_flops_per_second"], "FLOP/s"))
        if "mfu" in values:
            texts.append(f"MFU {formats.percent(values['mfu'])}")
        return [("speed", text) for text in texts]

    def _summary(self, end: Row) -> list[Part]:
        sums, phases = self._sums, end["total_phase_seconds"]
        total = sum(phases.values())
        name, steps = formats.printable(self._run["labels"]["run_id"]), int(sums["steps"])
        took = f"{formats.count(steps, 'step')} in {formats.duration(total)}"
        parts: list[Part] = [("step", f"{name} {end['state']}: {took}")]
        if not math.isfinite(self._last_loss or 0):
            parts.append(("bad", f"{self._whose()} {self._last_loss}"))
        elif self._losses:
            parts.append(("loss", f"{self._whose()} {formats.loss(median(self._losses))}"))
        parts += self._nonfinite()
        if (rate := rates(sums.get).get("tokens_per_second")) is not None:
            parts.append(("speed", self._rate(rate, "tokens")))
        shares = sorted(((s / total, p) for p, s in phases.items() if s >= total / 100))[::-1]
        times = ", ".join(f"{phase} {share:.0%}" for share, phase in shares)
        return [*parts, *_memory(end), *([("rest", times)] if times else [])]


def _memory(values: Row) -> list[Part]:
    if (peak := values.get("peak_allocated_bytes")) is None:
        return []
    share = f" ({peak / values['capacity_bytes']:.0%})" if values.get("capacity_bytes") else ""
    return [("memory", f"peak {peak / 2**30:.1f} GiB{share}")]


def _print(parts: list[Part]) -> None:
    stream = sys.stderr
    coloured = stream.isatty() and not os.environ.get("NO_COLOR")
    coloured = coloured and os.environ.get("TERM") != "dumb"
    line = " | ".join(
        f"\033[{_COLOURS[k]}m{text}\033[0m" if coloured else text for k, text in parts
    )
    with messages.clear_of_bars():
        stream.write(line + "\n")
        stream.flush()


OUTPUT = Output(lambda settings: settings.console, lambda run: Console(run.settings.log_every))
