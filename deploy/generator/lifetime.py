"""The rules that keep the account of a run's whole life, across its restarts.

They follow rank 0, whose counters all come from one scrape. Each evaluation adds what has
happened since the last one to the totals that the last one left. The `of` label names each figure
that is handed on.
"""

from __future__ import annotations

from collections.abc import Mapping

from deploy.generator.clocks import NOISE_SECONDS, OFFSET
from deploy.generator.promql import ENDING, RUN, Rules, labelled, series
from deploy.generator.ranks import COMPLETE
from otel_train.core.records import IDLE_PHASE, STEP_PHASES
from otel_train.core.rollups import (
    CURRENT,
    LIFETIME_GOODPUT,
    LIFETIME_GPU_SECONDS,
    LIFETIME_SECONDS,
    RANKS,
)

_PREVIOUS, _READING, _CHANGE, _OPEN, _MOVES, _STATE, _ARCHIVE = (
    f"run:train_lifetime:{name}"
    for name in ("previous", "reading", "change", "open", "moves", "state", "archive")
)
_LEAD = CURRENT + '{rank="0"}'
_SHORTEST_STALL_SECONDS = 10

# Time in steps counts as kept until it turns out to be a stall, or to need repeating.
_PHASES_OF: dict[str, tuple[str, ...]] = {
    "kept": STEP_PHASES,
    "startup": ("startup",),
    "checkpoint": ("checkpoint",),
    "eval": ("eval", "generate"),
    "downtime": (IDLE_PHASE,),
}


def _get(name: str, figure: str) -> str:
    return f'sum by ({RUN}) ({name}{{of=~"{figure}"}})'


def open_stall() -> str:
    """The time in the step that has not ended, if that is long enough to be a stall, or 0."""
    return _get(_MOVES, "stall")


def _or_zero(expression: str) -> str:
    return f"({expression} or 0 * {_get(_READING, 'start')})"


def _figures(figures: Mapping[str, str]) -> str:
    return "\nor ".join(labelled(value, "of", name) for name, value in figures.items())


def _of_lead(field: str, *matchers: str) -> str:
    selector = ", ".join(['rank="0"', *matchers])
    # No look back: a new process lacks some series at first, and its predecessor's would stand in.
    latest = f"{series(field)}{{{selector}}}"
    return f"sum by ({RUN}) ({latest} and ignoring (state, phase) {_LEAD})"


_SAME_PROCESS = f"({_get(_READING, 'start')} == {_get(_PREVIOUS, 'start')})"
_STEPPED = f"({_get(_CHANGE, 'steps')} > 0)"
# What the step in progress has added to the kept time.
_UNFINISHED = f"({_get(_PREVIOUS, 'open')} - {_get(_PREVIOUS, 'stall')})"


def rules() -> Rules:
    yield (
        _PREVIOUS,
        f"(last_over_time({_STATE}[10m])"
        f" or on ({RUN}) last_over_time({_ARCHIVE}[${{downtimeSeconds}}s]))\n"
        f"and on ({RUN}) {_LEAD}",
    )
    yield _READING, _reading()
    counters = f'{_READING}{{of=~"{"|".join(["steps", "timed_steps", *_PHASES_OF])}"}}'
    yield _CHANGE, f"{counters} - ({_PREVIOUS} and on ({RUN}) {_SAME_PROCESS})\nor {counters}"
    yield _OPEN, _open_step()
    yield _MOVES, _moves()
    yield LIFETIME_SECONDS, _totals("seconds", "", "")
    now, then = (f" * on ({RUN}) group_left () {_get(n, 'gpus')}" for n in (_READING, _PREVIOUS))
    yield LIFETIME_GPU_SECONDS, _totals("gpu_seconds", now, then)
    yield (
        LIFETIME_GOODPUT,
        f'sum by ({RUN}) ({LIFETIME_SECONDS}{{part="kept"}})'
        f" / (sum by ({RUN}) ({LIFETIME_SECONDS}) > 0)",
    )
    yield _STATE, _state()
    # Written hourly and as a run goes, so that looking back over days reads few samples.
    yield (
        _ARCHIVE,
        f"last_over_time({_STATE}[{ENDING}])\n"
        f"unless on ({RUN}) ({_STATE} and on ({RUN}) last_over_time({_ARCHIVE}[1h]))",
    )


def _reading() -> str:
    start = _of_lead("start_time")
    published = f"{start} + {_of_lead('phase_seconds')}"

    offset = f'max by ({RUN}) ({OFFSET}{{rank="0"}} and ignoring (state) {_LEAD})'
    clock = f"({offset} and abs({offset}) > {NOISE_SECONDS} or 0 * {start})"

    def counter(field: str, *matchers: str) -> str:
        """Never absent, or an earlier process's count would stand in for it."""
        return f"({_of_lead(field, *matchers)} or 0 * {start})"

    steps = counter("steps")
    seen = labelled(f"sum by ({RUN}) ({RANKS})", "of", "seen")
    figures = {
        "start": start,
        "published": published,
        # Rank 0 may come back on a host whose clock is set otherwise.
        "clock": clock,
        "since_step": f"{published} - {_of_lead('last_step_time')}",
        "longest_step": _of_lead("max_step_seconds"),
        "steps": steps,
        "timed_steps": f"clamp_min({steps} - 1, 0)",  # the first is part of start-up
        # Until it has stepped, a process may not have loaded its checkpoint.
        "global_step": f"{_of_lead('global_step')} and {steps} > 0",
        # Ranks that miss a scrape still hold their GPUs.
        "gpus": f'sum by ({RUN}) ({RANKS}{{state="running"}}) and {COMPLETE}'
        f' or max by ({RUN}) ({seen} or {_PREVIOUS}{{of="gpus"}})',
        **{
            part: counter("phase_seconds", f'phase=~"{"|".join(phases)}"')
            for part, phases in _PHASES_OF.items()
        },
    }
    # A process that has been replaced may still be served once its successor has gone.
    earlier = _get(_PREVIOUS, "start")
    is_older = f"{start} - {clock} < {earlier} - {_get(_PREVIOUS, 'clock')}"
    is_newest = f"{start} unless ({is_older} and {start} != {earlier})"
    return f"({_figures(figures)})\nand on ({RUN}) ({is_newest})"


def _open_step() -> str:
    """The time spent in the step that has not ended yet."""
    worked = _get(_CHANGE, "kept")
    paused = _get(_CHANGE, "startup|checkpoint|eval|downtime")
    since = f"clamp_min({_get(_READING, 'since_step')} - {paused}, 0)"
    carried = _or_zero(f"{_get(_PREVIOUS, 'open')} and {_SAME_PROCESS}")
    return f"({since} < {worked} or {worked}) and {_STEPPED}\nor {carried} + {_or_zero(worked)}"


def _moves() -> str:
    longest = _get(_READING, "longest_step")
    stall = _or_zero(f"{_OPEN} > {_SHORTEST_STALL_SECONDS} > ${{stallSteps}} * {longest}")
    counted = _or_zero(f"{_get(_PREVIOUS, 'stall')} and {_SAME_PROCESS} unless {_STEPPED}")
    back = (
        f"{_get(_PREVIOUS, 'global_step')} + {_get(_CHANGE, 'steps')}"
        f" - {_get(_READING, 'global_step')}"
    )
    ahead = _or_zero(f"{_get(_READING, 'clock')} - {_get(_PREVIOUS, 'clock')}")
    gap = f"clamp_min({_get(_READING, 'start')} - {_get(_PREVIOUS, 'published')} - {ahead}, 0)"
    # The first step is timed as start-up, and also does the work of a usual step.
    timed, startup = _get(_READING, "timed_steps"), _get(_READING, "startup")
    usual = (
        f"({_get(_READING, 'kept')} - {_OPEN}) / ({timed} > 0 == {_get(_CHANGE, 'timed_steps')})"
    )
    return _figures(
        {
            "first_step": f"{usual} < {startup} or {startup} and {usual}",
            "stall": stall,
            "new_stall": f"{stall} - {counted}",
            "cut_short": f"{_UNFINISHED} unless {_SAME_PROCESS}",
            "gap": f"{gap} unless {_SAME_PROCESS}",
            # The share of the kept steps that the run has gone back over.
            "undone": f"clamp(({back}) / ({_get(_PREVIOUS, 'kept_steps')} > 0), 0, 1)"
            f" and {_STEPPED}",
        }
    )


def _totals(unit: str, now: str, then: str) -> str:
    """`now` and `then` turn seconds into the unit, for this reading and for the previous one."""
    earlier = f'{_PREVIOUS}{{of="{unit}"}}'
    finished = f'sum by ({RUN}) ({earlier[:-1]}, part="kept"}}) - {_UNFINISHED}{then}'
    undone = f"{_get(_MOVES, 'undone')} * ({finished})"
    repeated = f"{_or_zero(_get(_MOVES, 'cut_short') + then)} + {_or_zero(undone)}"
    stalled = _get(_MOVES, "new_stall") + now
    spent = f'{_CHANGE}{{of=~"{"|".join(_PHASES_OF)}"}}{now}'
    first = _or_zero(_get(_MOVES, "first_step") + now)
    moved = {
        "startup": f"-{first}",
        "repeated": repeated,
        "stall": stalled,
        "kept": f"{first} - ({repeated} + {stalled})",
        "downtime": _or_zero(_get(_MOVES, "gap") + then),
    }
    terms = [earlier, f'label_replace({spent}, "part", "$1", "of", "(.*)")']
    terms += [labelled(amount, "part", part) for part, amount in moved.items()]
    each = "\n  or ".join(terms)
    return f"clamp_min(sum by ({RUN}, part) (\n  {each}), 0)\nand on ({RUN}) {_READING}"


def _state() -> str:
    share = f"(1 - {_or_zero(_get(_MOVES, 'undone'))})"
    steps = f"{_or_zero(_get(_PREVIOUS, 'kept_steps'))} * {share}"
    first = _or_zero(f'count by ({RUN}) ({_MOVES}{{of="first_step"}})')
    figures = {
        "open": _OPEN,
        "stall": _get(_MOVES, "stall"),
        "kept_steps": f"{steps} + {_get(_CHANGE, 'timed_steps')} + {first}",
        "seconds": LIFETIME_SECONDS,
        "gpu_seconds": LIFETIME_GPU_SECONDS,
    }
    reached = f'{_PREVIOUS}{{of="global_step"}} and on ({RUN}) {_READING}'
    return f"{_READING}\nor {_figures(figures)}\nor ({reached})"
