"""Works out where the extra time of a slow step went."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from otel_train.core import formats
from otel_train.core.evidence import SlowStep
from otel_train.core.incidents import Incident
from otel_train.core.records import OUTSIDE_STEPS, STEP_PHASES, StepRecord
from otel_train.core.stacks import Frame
from otel_train.incidents import words
from otel_train.incidents.detector import EvidenceSources, Moment
from otel_train.incidents.sampler import LineTimes

# Something is the cause if it accounts for this share of the extra time.
_CAUSE_SHARE = 0.4


class _Growth(NamedTuple):
    """A time in the usual steps, and how much longer it is in the slow ones."""

    usual: float
    grown: float


class Slowdown(NamedTuple):
    """Slow steps, and the usual ones to compare them with."""

    usual: Sequence[StepRecord]
    first: StepRecord
    slow: Sequence[StepRecord]  # the one slow step, or the latest of a lasting rise
    is_lasting: bool

    def compare(self, read: Callable[[StepRecord], float | None]) -> tuple[float, float] | None:
        """A figure's median in the usual steps and in the slow ones."""
        before, after = (
            [value for step in steps if (value := read(step)) is not None]
            for steps in (self.usual, self.slow)
        )
        return (median(before), median(after)) if before and after else None

    def phase_growth(self, phase: str) -> _Growth:
        before, after = self.compare(lambda step: step.phase_seconds.get(phase, 0.0)) or (0.0, 0.0)
        return _Growth(before, after - before)


def _is_spread(phases: Mapping[str, _Growth], phase: str) -> bool:
    """Whether the phase that grew most is still not to blame.

    When the whole step slows, its longest phase grows most. So a phase is also cleared if the
    others hold a fifth of the extra time, and slowed at least half as much for their length.
    """
    usual, grown = phases[phase]
    others = [growth for name, growth in phases.items() if name != phase]
    rest_usual, rest_grown = sum(o.usual for o in others), sum(o.grown for o in others)
    is_alike = rest_grown > grown / 4 and rest_grown * usual >= grown * rest_usual / 2
    return is_alike or grown < _CAUSE_SHARE * (grown + rest_grown)


def _wait_growth(slowdown: Slowdown, phase: str) -> float | None:
    """None if the phase that grew may hold waits that are not timed, as a graph's replay does."""

    def waited(step: StepRecord) -> float | None:
        busy = step.busy_seconds
        if busy is None and phase != "backward":
            busy = step.busy_outside_graphs_seconds
        return None if step.step_seconds is None or busy is None else step.step_seconds - busy

    medians = slowdown.compare(waited)
    return None if medians is None else round(medians[1] - medians[0], 6)


def _overlap(one: tuple[float, float], other: tuple[float, float]) -> float:
    return max(min(one[1], other[1]) - max(one[0], other[0]), 0.0)


def explain(
    slowdown: Slowdown,
    moment: Moment,
    sources: EvidenceSources,
    retries: Iterable[tuple[float, float, int]],
) -> Incident:
    first, last = slowdown.first, slowdown.slow[-1]
    span = first.ended_at - sum(first.phase_seconds.values()), last.ended_at
    unix_span = moment.unix_time(span[0]), moment.unix_time(span[1])
    steps = last.number - first.number + 1
    usual, seconds = slowdown.compare(lambda step: step.step_seconds) or (0.0, 0.0)
    phases = {name: slowdown.phase_growth(name) for name in STEP_PHASES}
    phase = max(phases, key=lambda name: phases[name].grown)
    is_spread = _is_spread(phases, phase)

    # What ran in an eval or a checkpoint is no part of the step, and cannot be told from it here.
    paused = sum(s.phase_seconds.get(name, 0.0) for s in slowdown.slow for name in OUTSIDE_STEPS)
    is_clear = paused < _CAUSE_SHARE * (seconds - usual) * steps
    samples = sources.samples(*span) if is_clear else []
    lines = LineTimes([s for s in samples if is_spread or s.phase == phase] or samples).costliest()
    compiles = [c for c in sources.compiles_since(unix_span[0]) if c.began_at < unix_span[1]]
    compiles = sorted(compiles, key=lambda c: -c.seconds) if is_clear else []
    compiling = sum(_overlap((c.began_at, c.began_at + c.seconds), unix_span) for c in compiles)
    collecting = sum(_overlap(pause, span) for pause in sources.gc_pauses()) if is_clear else 0.0
    usual_tokens, tokens = slowdown.compare(lambda step: step.tokens) or (None, None)
    evidence = SlowStep(
        is_lasting=slowdown.is_lasting,
        step_seconds=round(seconds, 6),
        usual_seconds=round(usual, 6),
        phase=phase,
        phase_growth_seconds={name: round(growth.grown, 6) for name, growth in phases.items()},
        wait_growth_seconds=_wait_growth(slowdown, phase),
        lines=lines,
        compile_seconds=round(compiling / steps, 6),
        compiles=[c.note() for c in compiles[:3]],
        gc_seconds=round(collecting / steps, 6),
        alloc_retries=sum(
            count for *between, count in retries if _overlap((between[0], between[1]), span)
        ),
        tokens=tokens,
        usual_tokens=usual_tokens,
    )
    evidence = evidence.revised(cause=(cause := _cause(evidence, is_spread)))
    place = lines[0].frame if lines and cause != "spread" else None
    if cause == "compile":
        place = compiles[0].place or place
    key = [cause, *(["lasting"] if slowdown.is_lasting else [])]
    if cause in ("code", "compile") and place is not None:
        key.append(place.place)
    summary = _summary(first.global_step, evidence, place)
    return Incident(
        "slow_step", first.global_step, summary, unix_span[0], evidence, place, " ".join(key)
    )


def _token_ratio(evidence: SlowStep) -> float:
    """The step's tokens over the usual number, or 0 if they are not counted."""
    return (evidence.tokens or 0.0) / evidence.usual_tokens if evidence.usual_tokens else 0.0


def _cause(evidence: SlowStep, is_spread: bool) -> str:
    enough = _CAUSE_SHARE * (evidence.step_seconds - evidence.usual_seconds)
    # In the order of what explains what: a compile collects garbage, and a new shape compiles.
    signs = {
        "compile": evidence.compile_seconds >= enough,
        "gc": evidence.gc_seconds >= enough,
        "waiting": (evidence.wait_growth_seconds or 0.0) >= enough,
        "allocator": evidence.alloc_retries > 0,
        "batch": evidence.phase in ("forward", "backward")
        and (_token_ratio(evidence) - 1) * evidence.usual_seconds >= enough,
        "spread": is_spread,
    }
    return next((cause for cause, is_seen in signs.items() if is_seen), "code")


def _summary(step: int, evidence: SlowStep, place: Frame | None) -> str:
    cause, phase = evidence.cause, words.PHASES[evidence.phase]
    if cause == "compile":
        why = words.compiled(evidence.compiles[0])
    elif cause == "gc":
        why = f"garbage collection took {formats.duration(evidence.gc_seconds)}"
    elif cause == "waiting":
        why = "the rank waited for other ranks"
    elif cause == "allocator":
        why = f"the allocator had to empty its cache and try again, and {phase} grew"
    elif cause == "batch":
        why = f"it had {_token_ratio(evidence):.1f} times the usual tokens"
    elif cause == "spread":
        why = "the extra time is spread over several phases"
    else:
        why = f"the time went to {phase}"
        why += f", in {words.line(evidence.lines[0])}" if place else ""
    return f"{words.slow_step(step, evidence)}: {why}."
