"""Adds up where a rank's steps spend their time, so that `why` can say what limits its speed."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping

from otel_train.core.compiles import Compile
from otel_train.core.network import RECENT_SECONDS
from otel_train.core.profile import Profile
from otel_train.core.records import OUTSIDE_STEPS, StepRecord
from otel_train.incidents.detector import EvidenceSources, Moment
from otel_train.incidents.sampler import LineTimes

_TOKEN_STEPS = 32


class StepSums:
    """Adds up the steps that have a step time, into a profile with no lines in it."""

    def __init__(self) -> None:
        self.steps = 0
        self._phases: dict[str, float] = defaultdict(float)
        self._busy: float | None = 0.0
        self._outside_graphs: float | None = None
        self._tokens = self._padding = 0.0
        # The tokens of each step that the stride divides. All ranks keep the same steps.
        self._step_tokens: dict[int, float] = {}
        self._stride = 1

    def add(self, step: StepRecord) -> None:
        if step.step_seconds is None:
            return
        self.steps += 1
        phases = self._phases
        for phase, seconds in step.phase_seconds.items():
            phases[phase] += seconds
        if self._busy is not None:
            self._busy = None if step.busy_seconds is None else self._busy + step.busy_seconds
        if step.busy_outside_graphs_seconds is not None:
            self._outside_graphs = (self._outside_graphs or 0.0) + step.busy_outside_graphs_seconds
        if step.tokens:
            self._tokens += step.tokens
            self._padding += step.padding_tokens or 0.0
            if step.global_step % self._stride == 0:
                self._keep_tokens(step.global_step, step.tokens)

    def _keep_tokens(self, step: int, tokens: float) -> None:
        self._step_tokens[step] = tokens
        if len(self._step_tokens) > _TOKEN_STEPS:
            stride = self._stride = 2 * self._stride
            self._step_tokens = {s: n for s, n in self._step_tokens.items() if s % stride == 0}

    def profile(self) -> Profile:
        return Profile(
            steps=self.steps,
            phase_seconds={phase: round(s, 6) for phase, s in self._phases.items()},
            busy_seconds=self._busy and round(self._busy, 6),
            busy_outside_graphs_seconds=self._outside_graphs,
            tokens=self._tokens,
            padding_tokens=self._padding,
            step_tokens={str(step): tokens for step, tokens in self._step_tokens.items()},
        )


class RecentErrors:
    """The host's network errors since shortly before the last step, however long ago that was."""

    def __init__(self) -> None:
        self._at_steps: deque[tuple[float, Mapping[str, int]]] = deque([(0.0, {})])
        self._latest: Mapping[str, int] = {}

    def add(self, moment: Moment) -> None:
        self._latest = {**self._latest, **moment.snapshot.network_errors}
        if moment.steps and self._latest:
            self._at_steps.append((moment.now, self._latest))
            while self._at_steps[1][0] <= moment.now - RECENT_SECONDS:
                self._at_steps.popleft()

    def counts(self) -> dict[str, int]:
        _, before = self._at_steps[0]
        return {kind: count - before.get(kind, 0) for kind, count in self._latest.items()}


class Profiler:
    """Makes a rank's profile, on its background thread."""

    def __init__(self, sources: EvidenceSources) -> None:
        self._sources = sources
        self._sums = StepSums()
        self._lines = {"data": LineTimes(), "other": LineTimes()}
        self._sampled_until = 0.0
        self._gc_before: float | None = None
        self._gc_seconds = 0.0
        self._compiles_until: float | None = None  # in Unix time
        self._recompiles, self._recompile_seconds = 0, 0.0
        self._recompile: Compile | None = None  # the latest
        self._network = RecentErrors()

    def add(self, moment: Moment) -> None:
        self._network.add(moment)
        if not (steps := moment.steps):
            return
        for step in steps:
            self._sums.add(step)
        if self._compiles_until is None:
            self._compiles_until = moment.unix_time(steps[0].ended_at)
            self._sampled_until = steps[0].ended_at
            self._gc_before = moment.snapshot.gc_seconds
        self._gc_seconds = (moment.snapshot.gc_seconds or 0.0) - (self._gc_before or 0.0)
        later = iter(steps)
        step = next(later)
        for sample in self._sources.samples(self._sampled_until, steps[-1].ended_at):
            if (lines := self._lines.get(sample.phase)) is not None:
                while step.ended_at < sample.at:
                    step = next(later)
                # A stack does not show whether it is in an eval.
                if step.phase_seconds.keys().isdisjoint(OUTSIDE_STEPS):
                    lines.add(sample)
        self._sampled_until = steps[-1].ended_at

    def profile(self) -> Profile | None:
        if not self._sums.steps or self._compiles_until is None:
            return None
        for event in self._sources.compiles_since(self._compiles_until):
            self._compiles_until = max(self._compiles_until, event.began_at + event.seconds + 1e-3)
            if event.reason is not None or event.hit_limit:
                self._recompiles += 1
                self._recompile_seconds += event.seconds
                self._recompile = event
        return self._sums.profile().revised(
            lines={phase: lines.costliest() for phase, lines in self._lines.items()},
            gc_seconds=round(self._gc_seconds, 6),
            recompiles=self._recompiles,
            recompile_seconds=round(self._recompile_seconds, 6),
            last_recompile=self._recompile and self._recompile.note(),
            network_errors=self._network.counts(),
        )
