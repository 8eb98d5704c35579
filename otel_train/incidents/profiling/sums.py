"""Adds up a rank's steps, and keeps a few of them whole."""

from __future__ import annotations

import heapq
from collections import defaultdict
from operator import itemgetter

from otel_train.core.budget import ALL_OR_NONE, WAIT_PARTS
from otel_train.core.profile import KeptSteps, Profile
from otel_train.core.records import StepRecord

KEPT_STEPS = 32
# A part that more steps than this share lack is not known for the whole run.
_MAX_LACKING = 0.05


def _lot(global_step: int) -> int:
    """Every rank keeps the steps with the highest lots, which follow no rhythm of the job's."""
    return global_step * 2654435769 % 2**32


class StepSums:
    """Adds up the steps that have a step time, into a profile with no lines in it."""

    def __init__(self) -> None:
        self.steps = 0
        self._phases: dict[str, float] = defaultdict(float)
        self._parts: dict[str, float] = defaultdict(float)
        self._lacking = dict.fromkeys(ALL_OR_NONE, 0)
        self._busy: float | None = 0.0
        self._outside_graphs: float | None = None
        self._tokens = self._padding = self._samples = self._flops = self._gc_seconds = 0.0
        self._reductions, self._document_tokens = 0, 0.0
        self._kept: list[tuple[int, int, int, dict[str, float]]] = []  # a heap, by lot

    def add(self, step: StepRecord, gc_seconds: float = 0.0) -> None:
        if step.step_seconds is None:
            return
        self.steps += 1
        phases, parts = self._phases, self._parts
        for phase, seconds in step.phase_seconds.items():
            phases[phase] += seconds
        for part, seconds in step.parts.items():
            parts[part] += seconds
        for part in self._lacking:
            self._lacking[part] += part not in step.parts
        if self._busy is not None:
            self._busy = None if step.busy_seconds is None else self._busy + step.busy_seconds
        if step.busy_outside_graphs_seconds is not None:
            self._outside_graphs = (self._outside_graphs or 0.0) + step.busy_outside_graphs_seconds
        if step.tokens:
            self._tokens += step.tokens
            self._padding += step.padding_tokens or 0.0
        self._document_tokens += step.document_tokens or 0.0
        self._samples += step.samples or 0.0
        self._flops += step.flops or 0.0
        self._reductions += step.reductions
        self._gc_seconds += gc_seconds
        kept, lot = self._kept, _lot(step.global_step)
        if len(kept) < KEPT_STEPS or lot > kept[0][0]:
            figures = _figures(step, gc_seconds)
            heapq.heappush(kept, (lot, self.steps, step.global_step, figures))
            if len(kept) > KEPT_STEPS:
                heapq.heappop(kept)

    def _known_parts(self) -> dict[str, float]:
        parts = dict(self._parts)
        for part, lacking in self._lacking.items():
            if part in parts and lacking > max(_MAX_LACKING * self.steps, 1):
                parts["compute"] += parts.pop(part)
        if self._busy is None:  # the waits were seen in the first steps only
            for part in parts.keys() & WAIT_PARTS.values():
                parts["compute"] += parts.pop(part)
        return parts

    def _columns(self) -> KeptSteps:
        kept = {step: figures for _, _, step, figures in sorted(self._kept, key=itemgetter(2))}
        names = {name for figures in kept.values() for name, value in figures.items() if value}
        columns = {n: [round(one.get(n, 0.0), 5) for one in kept.values()] for n in sorted(names)}
        return KeptSteps(global_steps=list(kept), figures=columns)

    def profile(self, *, has_peers: bool) -> Profile:
        return Profile(
            steps=self.steps,
            phase_seconds={phase: round(s, 6) for phase, s in self._phases.items()},
            part_seconds={part: round(s, 6) for part, s in self._known_parts().items()},
            busy_seconds=self._busy and round(self._busy, 6),
            busy_outside_graphs_seconds=self._outside_graphs,
            tokens=self._tokens,
            padding_tokens=self._padding,
            document_tokens=self._document_tokens,
            samples=self._samples,
            flops=self._flops,
            reductions=self._reductions,
            gc_seconds=round(self._gc_seconds, 6),
            kept_steps=self._columns() if has_peers and self._busy is not None else None,
        )


def _figures(step: StepRecord, gc_seconds: float) -> dict[str, float]:
    figures = {part: step.parts[part] for part in WAIT_PARTS.values() if part in step.parts}
    if not step.parts and step.step_seconds and step.busy_seconds:  # a row of a run log
        figures["wait_other"] = step.step_seconds - step.busy_seconds
    return figures | {
        "busy": step.busy_seconds or 0.0,
        "data": step.parts.get("data", step.phase_seconds.get("data", 0.0)),
        "gc": gc_seconds,
        "tokens": step.tokens or 0.0,
        "document_tokens": step.document_tokens or 0.0,
    }
