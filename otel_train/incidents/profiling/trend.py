"""Keeps the course of a rank's budget in a few spans of steps, which are shortest at both ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate

from otel_train.core.profile import Course, Span
from otel_train.core.records import StepRecord

MAX_SPANS = 20
# Steps are first gathered in blocks of this many, or of this share of the steps so far.
_BLOCK_STEPS, _BLOCK_SHARE = 8, 0.002


class Trend:
    """Spans go by the steps' numbers, so all ranks have the same ones."""

    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._block: list[StepRecord] = []
        self._stride = 1  # a long block is known by some of its steps
        self._first: StepRecord | None = None
        self._ends_after = 0

    def add(self, step: StepRecord) -> None:
        if self._first is None:
            steps = max(_BLOCK_STEPS, int(step.number * _BLOCK_SHARE))
            self._first, self._ends_after = step, step.number + steps - 1
            self._stride = steps // (16 * _BLOCK_STEPS) | 1
        if step.parts and not step.number % self._stride:
            self._block.append(step)
        if step.number >= self._ends_after:
            first, block, self._first, self._block = self._first, self._block, None, []
            if len(block) > 1:
                self._spans.append(_span(first, step.number - first.number + 1, block))
            if len(self._spans) > MAX_SPANS:
                self._join_two()

    def course(self) -> Course:
        return Course.of(self._spans)

    def _join_two(self) -> None:
        """Those that are shortest for their distance from the nearer end of the run."""
        starts = list(accumulate((span.steps for span in self._spans), initial=0))

        def length(index: int) -> float:
            start, end = starts[index], starts[index + 2]
            return (end - start) / (min(2 * start, starts[-1] - end) + 2 * _BLOCK_STEPS)

        index = min(range(len(self._spans) - 1), key=length)
        one, other = self._spans[index : index + 2]
        weight = other.steps / (one.steps + other.steps)
        joined = Span(
            first_step=one.first_step,
            steps=one.steps + other.steps,
            part_seconds=_mix(one.part_seconds, other.part_seconds, weight),
            load=_mix(one.load, other.load, weight),
            variance=one.variance * (1 - weight) + other.variance * weight,
        )
        self._spans[index : index + 2] = [joined]


def _load(step: StepRecord) -> dict[str, float]:
    rows, length = (*(step.batch_shape or ()), None, None)[:2]
    load = {"flops": step.flops, "tokens": step.tokens, "rows": rows}
    load |= {"length": step.document_tokens or length}
    load |= {"samples": None if step.tokens else step.samples}
    return {name: value for name, value in load.items() if value}


def mean_load(steps: Collection[StepRecord]) -> dict[str, float]:
    """The size of their work, as far as it is known."""
    return _mean([_load(step) for step in steps])


def _mean(figures: Sequence[Mapping[str, float]]) -> dict[str, float]:
    means: dict[str, float] = defaultdict(float)
    for values in figures:
        for name, value in values.items():
            means[name] += value / len(figures)
    return means


def _span(first: StepRecord, steps: int, block: list[StepRecord]) -> Span:
    """The slowest step is left out, since one pause is no trend."""
    block = sorted(block, key=lambda step: step.step_seconds or 0.0)[:-1]
    parts, load = _mean([step.parts for step in block]), mean_load(block)
    mean = sum(parts.values())
    variance = sum(((step.step_seconds or 0.0) - mean) ** 2 for step in block) / len(block)
    return Span(first.global_step, steps, parts, load, variance)


def _mix(one: Mapping[str, float], other: Mapping[str, float], weight: float) -> dict[str, float]:
    return {
        n: one.get(n, 0.0) * (1 - weight) + other.get(n, 0.0) * weight for n in {**one, **other}
    }
