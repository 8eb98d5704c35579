"""The rules that find each rank's newest process, and from those the run's status."""

from __future__ import annotations

from deploy.generator.promql import (
    ENDING,
    LAST_STEP,
    MACHINE,
    MEMORY,
    NOT_RUNNING,
    PROCESS,
    REPLACED,
    RUN,
    RUNNING,
    START,
    WHO,
    WINDOW,
    WITNESS_RANKS,
    WITNESSES,
    Rules,
    labelled,
    running,
    series,
    status_is,
)
from deploy.generator.sweeps import Swept, large_runs
from otel_train.core import criteria, rollups
from otel_train.core.criteria import Sign
from otel_train.core.records import OUTSIDE_STEPS
from otel_train.core.rollups import CURRENT, IDLE, INFO, RANKS, STATUS, Status, rollup

HOSTS = "host:train_ranks:count"
# A host whose running ranks no longer report. The value is when that was noticed.
SILENT_HOSTS = "host:train_silence_timestamp_seconds:first"
COMPLETE = "run:train_ranks:complete"
END = "run:train_end_timestamp_seconds:first"
OPEN_END = "run:train_end_timestamp_seconds:open"
PAUSED = "run:train_phase_active:paused"
SUSPICION = "rank:train_stall:suspicion"
# How many collectives each running rank has started, once a step is overdue.
COLLECTIVES = "rank:train_collectives_total:overdue"
_SIGNS = "rank:train_stall:signs"
_LONE_PAUSE = "run:train_phase_active:alone"
_WHOLE_STEP = "run:train_last_step_timestamp_seconds:complete"


def ranks() -> Rules:
    start, state, info = series("start_time"), series("state"), series("info")
    newest = (
        f'last_over_time({start}{{dp_rank!=""}}[{ENDING}]) + 0.001\n'
        f'  or last_over_time({start}{{dp_rank=""}}[{ENDING}])'
    )
    yield (
        INFO,
        f"group by ({RUN}, {', '.join(rollups.INFO_LABELS)}) (topk by ({RUN}) (1,\n"
        f"  {info}{WITNESSES} * on ({PROCESS}) group_left ()"
        f" max by ({PROCESS}) ({start}{WITNESSES})))",
    )
    # The last clause drops the ranks that an elastic restart has left out of the job.
    yield (
        CURRENT,
        f'({state}{{state="running"}} == 1'
        f' or last_over_time({state}{{state!="running"}}[{ENDING}]) == 1)\n'
        f"* ignoring (state) group_left () topk by ({RUN}, rank) (1,\n  {newest})\n"
        f"unless on ({PROCESS})"
        f" ({info} unless on ({RUN}, world_size) {INFO} and on ({RUN}) {INFO})",
    )
    yield NOT_RUNNING, f"{start} unless ignoring (state) {RUNNING}"
    yield REPLACED, f'{NOT_RUNNING} unless ignoring (state) {CURRENT}{{state!="running"}}'
    yield HOSTS, f"count by ({RUN}, state, {MACHINE}, job, instance) ({CURRENT})"
    yield RANKS, f"sum by ({RUN}, state) ({HOSTS})"
    yield from large_runs()
    # The world size is a label, so the count is made into one.
    yield (
        COMPLETE,
        f"group by ({RUN}) ({INFO} and on ({RUN}, world_size)\n"
        f'  count_values by ({RUN}) ("world_size", {RANKS}{{state="running"}}))',
    )


def _ends() -> Rules:
    age, start = series("age_seconds"), series("start_time")
    ended = CURRENT + '{state!="running"}'
    time = series("phase_seconds")
    hosts = f"{RUN}, {MACHINE}"
    gone = (
        f'time() * group by ({hosts}) (last_over_time({HOSTS}{{state="running"}}[{ENDING}]))'
        f" unless on ({hosts}) {HOSTS}"
    )
    yield (
        SILENT_HOSTS,
        f"bottomk by ({RUN}) (10, ({SILENT_HOSTS} unless on ({hosts}) {HOSTS} or ({gone}))\n"
        f"  > on ({RUN}) group_left () last_over_time({START}[{MEMORY}]))\n"
        f"unless on ({RUN}) {COMPLETE}",
    )

    def first(ends: str) -> str:
        return f"max by ({RUN}, state, {WHO}) (bottomk by ({RUN}, state) (1,\n  {ends}))"

    early = f'{start}{{dp_rank=""}} + ignoring (phase) {time}{{dp_rank="", phase="startup"}}'
    # A scrape that came in since the ranks were listed may already show the next process.
    still_ended = f'{series("state")}{{state="running"}} == 0'
    times = f"timestamp({age}) - {age} or {early}"
    exact = first(
        f"{ended} * 0 + ignoring (state) group_left () ({times})\n"
        f"  and ignoring (state) {still_ended}"
    )
    # For a rank that is no longer served, the run's last step stands in for its end.
    last_step = f"{ended} * 0 + on ({RUN}) group_left () last_over_time({LAST_STEP}[{ENDING}])"
    rough = first(f"{last_step} or {ended}")
    # kube-state-metrics tells of a pod that was deleted while its ranks still reported.
    deleted = (
        f"{SILENT_HOSTS} > time() - ${{intervalSeconds}} / 2 and on (namespace, pod)"
        f" last_over_time(kube_pod_deletion_timestamp[{ENDING}])"
    )
    yield (
        END,
        f"{exact}\nor on ({RUN}, state) ({rough}\n  unless on ({RUN}, state) {OPEN_END})\n"
        f"or on ({RUN}, state) {first(labelled(deleted, 'state', 'stopped'))}",
    )
    yield _WHOLE_STEP, f"{LAST_STEP} and {COMPLETE}"
    # An end counts for as long as the run is remembered, until a process starts after it. A rank
    # may also outlive the start of its successor, and then the whole job is seen to go on.
    yield (
        OPEN_END,
        f"last_over_time({END}[6h]) >= on ({RUN}) group_left () last_over_time({START}[{MEMORY}])\n"
        f"unless on ({RUN}) {COMPLETE}\n"
        f"unless last_over_time({END}[6h]) + 120"
        f" < on ({RUN}) group_left () last_over_time({_WHOLE_STEP}[6h])",
    )


def status() -> Rules:
    yield from _ends()
    phases = "|".join(("startup", *OUTSIDE_STEPS))
    active = f'{series("phase")}{{phase=~"{phases}", {WITNESSES[1:]} == 1'
    alone = f"{_LONE_PAUSE} > on ({RUN}) group_left () {LAST_STEP}"
    yield PAUSED, f"group by ({RUN}, phase) ({running(active, 'phase')} or {alone})"
    live = f'{RANKS}{{state="running"}}'
    # The time between a notebook's cells is no wait for a step.
    woke = rollup("last_idle_time", "max")
    since = f"{LAST_STEP} > {woke} or {woke} or {LAST_STEP} or {START}"
    yield IDLE, f"clamp_min(time() - ({since}), 0) and on ({RUN}) {live}"
    step, target = rollup("global_step", "max"), rollup("target_steps", "max")

    stall = "${stallSeconds}"
    finished = f'{OPEN_END}{{state="finished"}}'
    conditions = {
        Status.FAILED: f'{OPEN_END}{{state=~"failed|lost"}}',
        Status.RANKS_MISSING: f"{INFO} and on ({RUN}) {LAST_STEP} unless on ({RUN}) {COMPLETE}"
        f" unless on ({RUN}) {finished}",
        Status.STALLED: f"({IDLE} > ${{pausedStallSeconds}} or ({IDLE} > {stall}"
        f" unless on ({RUN}) max_over_time({PAUSED}[{stall}s])))\n"
        f"    unless {IDLE} < ${{stallSteps}} * {rollup('max_step_seconds', 'max')}\n"
        # A run that has gone past its target is still training, so it may still stall.
        f"    unless {step} == {target}",
        Status.STARTING: f'{PAUSED}{{phase="startup"}}',
        Status.PAUSED: PAUSED,
        Status.STEPPING: live,
        Status.STOPPED: f'{OPEN_END}{{state="stopped"}}',
        Status.FINISHED: finished,
        Status.VANISHED: f"last_over_time({START}[{MEMORY}])",
    }
    yield (
        STATUS,
        "\nor ".join(
            f"{status.value} * group by ({RUN}) ({condition})"
            for status, condition in conditions.items()
        ),
    )
    yield (
        rollups.ETA,
        f"clamp_min({target} - {step}, 0) * {rollup('step_seconds', 'avg')}\n"
        f"and {status_is(Status.STEPPING, Status.PAUSED)}",
    )


def lone_pauses() -> Rules:
    """A rank that is no witness may evaluate or save by itself. Other pauses are the job's."""
    active = f'{series("phase")}{{phase=~"eval|checkpoint", rank!~"{WITNESS_RANKS}"}} == 1'
    yield _LONE_PAUSE, f"time() * group by ({RUN}, phase) ({running(active, 'phase')})"


def suspicion() -> Rules:
    """Each running rank's score as the cause of a hang, once a step is overdue.

    It is the sum of the rank's signs, as in otel_train/incidents/counters.py.
    """
    overdue = f"and on ({RUN}) {IDLE} > ${{stallSeconds}} / 2"
    yield Swept(COLLECTIVES, running(f"({series('collectives')} {overdue})"))
    stage = f"{RUN}, pp_rank"
    early = f'{RUNNING[:-1]}, dp_rank=""}}'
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
            f' ({INFO}{{dp_size!=""}} or on ({RUN}) 0 * {IDLE})',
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
