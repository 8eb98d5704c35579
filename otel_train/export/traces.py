"""Which steps are traced, and under which ids. Every rank works both out by itself."""

from __future__ import annotations

import hashlib
import math
import time
from collections import deque
from collections.abc import Collection, Iterable
from fractions import Fraction
from itertools import groupby
from typing import Any, NamedTuple

from otel_train.core.records import PHASES, Snapshot, StepRecord

# A step with more changes of phase than this gets one child for each phase.
MAX_CHILDREN = 256
# An incident may be found this many steps after the one that it happened in.
_RECENT_STEPS = 256
_FIGURES = ("loss", "grad_norm", "tokens", "samples", "step_seconds", "busy_seconds")


def _digest(size: int, *parts: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:size], "big")


class Attempt(NamedTuple):
    """What tells a step's tries apart, besides the restart count, which may be unknown."""

    mark: str = ""  # from the launch, and the same in all ranks
    first_step: int | None = None  # likewise, once it has ended
    process: str = ""  # this rank's alone


def trace_id(run_id: str, restarts: int | None, attempt: Attempt, global_step: int) -> int:
    first_step = global_step if attempt.first_step is None else attempt.first_step
    return _digest(16, run_id, restarts or 0, attempt.mark, first_step, global_step)


def span_id(trace: int, rank: str, attempt: Attempt, child: int = 0) -> int:
    """Child 0 is the rank's span of the whole step. Tries that share a trace share no span."""
    return _digest(8, trace, rank, attempt.process, child)


def is_sampled(run_id: str, global_step: int, share: Fraction) -> bool:
    """One step of each 1 / share. Its place varies, so as to keep no time with checkpoints."""
    over, under = share.numerator, share.denominator
    if not over:
        return False
    block = (global_step - 1) * over // under
    first, end = (-(-edge * under // over) for edge in (block, block + 1))
    return global_step - 1 == first + _digest(8, run_id, block) % (end - first)


class StepSampler:
    """Chooses among a rank's steps, on its background thread."""

    def __init__(self, share: float) -> None:
        self._share = Fraction(str(share))
        self._new: deque[StepRecord] = deque()
        self._awaited: set[int] = set()  # steps that have had an incident, and have not ended
        self._passed_over: deque[StepRecord] = deque(maxlen=_RECENT_STEPS)

    def add(self, step: StepRecord) -> None:
        self._new.append(step)

    def take(self, snapshot: Snapshot, with_incident: Collection[int]) -> list[dict[str, Any]]:
        """The steps that are due, as JSON. Each is given once."""
        due = [step for step in self._passed_over if step.global_step in with_incident]
        for step in due:
            self._passed_over.remove(step)
        self._awaited.update(with_incident)
        run_id = snapshot.labels["run_id"]
        for _ in range(len(self._new)):
            step = self._new.popleft()
            number = step.global_step
            is_due = number in self._awaited or is_sampled(run_id, number, self._share)
            (due if is_due else self._passed_over).append(step)
        self._awaited = {step for step in self._awaited if step > (snapshot.global_step or 0)}
        clock_offset = time.time() - time.perf_counter()
        return [_as_json(step, clock_offset) for step in due]


def _as_json(step: StepRecord, clock_offset: float) -> dict[str, Any]:
    phases = _merged(step.timeline or ())
    is_summed = not 0 < len(phases) <= MAX_CHILDREN
    if is_summed:
        phases = [(name, step.phase_seconds[name]) for name in PHASES if name in step.phase_seconds]
    figures = {name: getattr(step, name) for name in _FIGURES}
    return {
        "global_step": step.global_step,
        "ended_at": step.ended_at + clock_offset,
        "phases": phases,
        "is_summed": is_summed,
        "skipped": step.skipped,
        # JSON has no NaN, but float() reads its name.
        "figures": {
            name: value if math.isfinite(value) else str(value)
            for name, value in figures.items()
            if value is not None
        },
    }


def _merged(timeline: Iterable[tuple[str, float]]) -> list[tuple[str, float]]:
    stretches = groupby((stretch for stretch in timeline if stretch[1] > 0), lambda s: s[0])
    return [(phase, sum(seconds for _, seconds in same)) for phase, same in stretches]
