"""The rules that tell whether a run hangs, and which rank holds the others up."""

from __future__ import annotations

from deploy.generator.clocks import STARTED, TIMEKEEPERS
from deploy.generator.ends import FAILED_AT, UNHEARD
from deploy.generator.incidents import OWN_STALLS, only_rank
from deploy.generator.promql import (
    LAST_STEP,
    PROCESS,
    RUN,
    RUNNING,
    WHO,
    WINDOW,
    WITNESS_RANKS,
    WITNESSES,
    Rules,
    labelled,
    running,
    series,
)
from deploy.generator.ranks import COMPLETE
from deploy.generator.sweeps import Swept
from otel_train.core import criteria
from otel_train.core.criteria import Sign
from otel_train.core.records import OUTSIDE_STEPS
from otel_train.core.rollups import IDLE, INFO, RANKS, rollup

PAUSED = "run:train_phase_active:paused"
# The ranks that report have gone without a step for too long. The value is for how long.
HUNG = "run:train_idle_seconds:hung"
SUSPICION = "rank:train_stall:suspicion"
# The rank that holds the others up, if one stands out. The value is the present time.
CULPRIT = "run:train_stall:culprit"
# How many collectives each running rank has started, once a step is overdue.
COLLECTIVES = "rank:train_collectives_total:overdue"
_SIGNS = "rank:train_stall:signs"
_LONE_PAUSE = "run:train_phase_active:alone"


def rules() -> Rules:
    phases = "|".join(("startup", *OUTSIDE_STEPS))
    active = f'{series("phase")}{{phase=~"{phases}", {WITNESSES[1:]} == 1'
    alone = f"{_LONE_PAUSE} > on ({RUN}) group_left () {LAST_STEP}"
    yield PAUSED, f"group by ({RUN}, phase) ({running(active, 'phase')} or {alone})"
    # The time between a notebook's cells is no wait for a step.
    woke = rollup("last_idle_time", "max")
    since = f"{LAST_STEP} > {woke} or {woke} or {LAST_STEP} or {STARTED}"
    yield IDLE, f'clamp_min(time() - ({since}), 0) and on ({RUN}) {RANKS}{{state="running"}}'
    yield (
        HUNG,
        f"({IDLE} > ${{pausedStallSeconds}} or ({IDLE} > ${{stallSeconds}}"
        f" unless on ({RUN}) max_over_time({PAUSED}[${{stallSeconds}}s])))\n"
        f"unless {IDLE} < ${{stallSteps}} * {rollup('max_step_seconds', 'max')}\n"
        # A run that has gone past its target is still training, so it may still stall.
        f"unless {rollup('global_step', 'max')} == {rollup('target_steps', 'max')}",
    )
    yield from _suspicion()
    yield CULPRIT, _culprit()


def _culprit() -> str:
    waiting = f'{series("incident")}{{kind="stall", role="effect"}}'
    # With no rank behind the others none is named, unless there is only one.
    stands_out = (
        f"{SUSPICION} > on ({RUN}) group_left () min by ({RUN}) ({SUSPICION})\n"
        f'  or ({SUSPICION} and on ({RUN}) {INFO}{{world_size="1"}})'
    )
    # A rank with only weak signs may wait for one that does not report.
    is_enough = f"{SUSPICION} >= {Sign.WORKING.value} or ({SUSPICION} and on ({RUN}) {COMPLETE})"
    suspects = f"({stands_out})\n  and ({is_enough})\n  unless on ({RUN}, {WHO}) {waiting}"
    # A full launch queue can keep a rank from knowing that it waits, as for a node that has died.
    by_its_own_word = (
        f'{_SIGNS}{{sign="silent"}} == 0 and on ({RUN}, {WHO}) ({only_rank(OWN_STALLS)})'
        f" unless on ({RUN}) {UNHEARD}"
    )
    # Once the run counts as hung, the rank that was named stays.
    named = f"{CULPRIT} and on ({RUN}) {HUNG} offset 1s and on ({RUN}) {HUNG}"
    return (
        f"time() * group by ({RUN}, {WHO}) (({named})\n"
        f"  or on ({RUN}) topk by ({RUN}) (1, {suspects})\n"
        f"  or on ({RUN}) ({by_its_own_word}))\n"
        f"unless on ({RUN}) {FAILED_AT}"
    )


def lone_pauses() -> Rules:
    """A rank that is no witness may evaluate or save by itself. Other pauses are the job's."""
    active = f'{series("phase")}{{phase=~"eval|checkpoint", rank!~"{WITNESS_RANKS}"}} == 1'
    yield _LONE_PAUSE, f"time() * group by ({RUN}, phase) ({running(active, 'phase')})"


def _suspicion() -> Rules:
    """Each running rank's score as the cause of a hang, once a step is overdue.

    It is the sum of the rank's signs, as in otel_train/incidents/counters.py.
    """
    overdue = f"and on ({RUN}) {IDLE} > ${{stallSeconds}} / 2"
    yield Swept(COLLECTIVES, running(f"({series('collectives')} {overdue})"))
    stage = f"{RUN}, pp_rank"
    early = f'{RUNNING[:-1]}, dp_rank=""}}'
    settled = f'{RUNNING[:-1]}, dp_rank!="", {TIMEKEEPERS[1:]}'
    silent = f"({series('age_seconds')} {overdue}) > bool {criteria.SILENT_SECONDS:g}"
    busy = f"irate({series('busy_seconds')}[{WINDOW}])"
    signs = {
        "silent": (Sign.SILENT, silent),
        "silent_on_cpu": (
            Sign.SILENT_ON_CPU,
            f'{silent} and on ({PROCESS}) {series("info")}{{device="cpu"}}',
        ),
        "working": (Sign.WORKING, f"({busy} {overdue}) > bool {criteria.WORKING_SHARE:g}"),
        "behind": (
            Sign.BEHIND,
            f"{COLLECTIVES} == bool on ({stage}) group_left ()"
            f" (min by ({stage}) ({COLLECTIVES}) < max by ({stage}) ({COLLECTIVES}))",
        ),
        "early": (
            Sign.BEHIND,
            f"({early} {overdue}) * 0 + on ({RUN}) group_left ()"
            f" (group by ({RUN}) ({settled}) or 0 * {IDLE})",
        ),
    }
    joined = "\n  or ".join(
        labelled(f"{sign.value} * ({shown})", "sign", name) for name, (sign, shown) in signs.items()
    )
    yield Swept(_SIGNS, f"sum by ({RUN}, {WHO}, sign) ({running(f'({joined})', 'sign, state')})")
    working = f'{_SIGNS}{{sign="working"}}'
    in_unseen_wait = (
        f'{working} and on ({RUN}) {_SIGNS}{{sign="silent"}} > 0\n'
        f"  and on ({RUN}) avg by ({RUN}) ({working} > bool 0) > {criteria.UNSEEN_WAIT_SHARE:g}"
    )
    yield SUSPICION, f"sum by ({RUN}, {WHO}) ({_SIGNS} unless ({in_unseen_wait}))"
