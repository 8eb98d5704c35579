"""The recording rules, in the order in which they depend on each other."""

from __future__ import annotations

from collections.abc import Iterator

from deploy.generator.promql import (
    NOT_RUNNING,
    PROCESS,
    REPLACED,
    RUN,
    RUNNING,
    WINDOW,
    current,
    rise,
    running,
    series,
    status_is,
)
from otel_train import rollups
from otel_train.records import PAUSE_PHASES, STEP_PHASES
from otel_train.rollups import CURRENT, FULLEST, IDLE, INFO, RANKS, ROLLUPS, STATUS, Status, rollup

Rules = Iterator[tuple[str, str]]

# A rank may be scraped in its last state only once, between two evaluations of the rules.
ENDING = "2m"
# How long a run that is gone keeps its status, and with it its alert.
MEMORY = "1h"

COMPLETE = "run:train_ranks:complete"
END = "run:train_end_timestamp_seconds:first"
OPEN_END = "run:train_end_timestamp_seconds:open"
PAUSED = "run:train_phase_active:paused"
BUSY = "rank:train_busy_time:ratio"
EXCESS = "rank:train_busy_time:excess"
SLOWEST = "rank:train_busy_time:top_excess"
STARVED = "rank:train_phase_time:high_data_ratio"
WORST_EXCESS = "run:train_busy_time:max_excess"
SUSPICION = "rank:train_stall:suspicion"
THROTTLED = "rank:train_gpu_throttled:active"
# Field -> the ranks whose counter rose in the window.
RISES = {
    field: f"rank:{series(field).removesuffix('_total')}:increase"
    for field in ("ooms", "alloc_retries", "gpu_ecc_errors")
}

START = rollup("start_time", "max")
LAST_STEP = rollup("last_step_time", "max")


def rules() -> Rules:
    for part in (_ranks, _rollups, _status, _shares, _stragglers, _devices, _suspicion):
        yield from part()


def _ranks() -> Rules:
    start, state, info = series("start_time"), series("state"), series("info")
    newest = (
        f'last_over_time({start}{{dp_rank!=""}}[{ENDING}]) + 0.001\n'
        f'  or last_over_time({start}{{dp_rank=""}}[{ENDING}])'
    )
    yield (
        INFO,
        f"group by ({RUN}, {', '.join(rollups.INFO_LABELS)}) (topk by ({RUN}) (1,\n"
        f"  {info} * on ({PROCESS}) group_left () max by ({PROCESS}) ({start})))",
    )
    # The last clause drops the ranks that an elastic restart has left out of the job.
    yield (
        CURRENT,
        f'({state}{{state="running"}} == 1'
        f' or last_over_time({state}{{state!="running"}}[{ENDING}]) == 1)\n'
        f"* on ({PROCESS}) group_left () topk by ({RUN}, rank) (1,\n  {newest})\n"
        f"unless on ({PROCESS})"
        f" (last_over_time({info}[{ENDING}]) and on ({RUN}) {INFO}"
        f" unless on ({RUN}, world_size) {INFO})",
    )
    yield NOT_RUNNING, f"{start} unless on ({PROCESS}) {RUNNING}"
    yield REPLACED, f'{NOT_RUNNING} unless on ({PROCESS}) {CURRENT}{{state!="running"}}'
    yield RANKS, f"count by ({RUN}, state) ({CURRENT})"
    # The world size is a label, so the count is made into one.
    yield (
        COMPLETE,
        f"group by ({RUN}) ({INFO} and on ({RUN}, world_size)\n"
        f'  count_values by ({RUN}) ("world_size", {RANKS}{{state="running"}}))',
    )


def _rollups() -> Rules:
    for entry in ROLLUPS:
        name = entry.metric.prometheus_name
        labels = RUN + (f", {entry.metric.by}" if entry.metric.by else "")
        ranks = running(name) if entry.running_only else current(name)
        ranks = CURRENT if entry.field == "start_time" else ranks
        whole = f" and on ({RUN}) {COMPLETE}" * entry.needs_every_rank
        yield entry.name, f"{entry.operation} by ({labels}) ({ranks}){whole}"


def _status() -> Rules:
    age, start = series("age_seconds"), series("start_time")
    ended = CURRENT + '{state!="running"}'
    last_step, time = series("last_step_time"), series("phase_seconds")

    def first(ended_at: str) -> str:
        return (
            f"max by ({RUN}, state, rank, host) (bottomk by ({RUN}, state) (1,\n"
            f"  {ended} * 0 + on ({PROCESS}) group_left () max by ({PROCESS}) (\n  {ended_at})))"
        )

    early = f'{start}{{dp_rank=""}} + ignoring (phase) {time}{{dp_rank="", phase="startup"}}'
    exact = first(f"timestamp({age}) - {age} or {early}")
    rough = first(f"last_over_time({last_step}[{ENDING}]) or {ended}")
    yield END, f"{exact}\nor on ({RUN}, state) ({rough}\n  unless on ({RUN}, state) {OPEN_END})"
    # An end counts until a process starts after it, and for as long as the run is remembered.
    yield (
        OPEN_END,
        f"last_over_time({END}[6h]) >= on ({RUN}) group_left () last_over_time({START}[{MEMORY}])",
    )
    pauses = "|".join(("startup", *PAUSE_PHASES))
    active = f'{series("phase")}{{phase=~"{pauses}"}} == 1'
    yield PAUSED, f"count by ({RUN}, phase) ({running(active)})"
    live = f'{RANKS}{{state="running"}}'
    yield IDLE, f"clamp_min(time() - ({LAST_STEP} or {START}), 0) and on ({RUN}) {live}"

    stall = "${stallSeconds}"
    finished = f'{OPEN_END}{{state="finished"}}'
    conditions = {
        Status.FAILED: f'{OPEN_END}{{state=~"failed|lost"}}',
        Status.RANKS_MISSING: f"{INFO} and on ({RUN}) {LAST_STEP} unless on ({RUN}) {COMPLETE}"
        f" unless on ({RUN}) {finished}",
        Status.STALLED: f"({IDLE} > ${{pausedStallSeconds}} or ({IDLE} > {stall}"
        f" unless on ({RUN}) max_over_time({PAUSED}[{stall}s])))\n"
        f"    unless {IDLE} < ${{stallSteps}} * {rollup('max_step_seconds', 'max')}",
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


def _shares() -> Rules:
    step, target = rollup("global_step", "max"), rollup("target_steps", "max")
    yield (
        rollups.ETA,
        f"clamp_min({target} - {step}, 0) * {rollup('step_seconds', 'avg')}\n"
        f"and {status_is(Status.STEPPING, Status.PAUSED)}",
    )
    totals, spent = "run:train_phase_time_seconds_total:avg", "run:train_phase_time:increase"
    yield totals, f"avg by ({RUN}, phase) ({current(series('phase_seconds'))})"
    # A process that is younger than the window has spent all its time in it.
    restarted = f"{START} > time() - ${{windowSeconds}}"
    same = f"{COMPLETE} offset {WINDOW} and {START} - {START} offset {WINDOW} < 1"
    yield (
        spent,
        f"((clamp_min({totals} - {totals} offset {WINDOW}, 0) and on ({RUN}) ({same}))\n"
        f"  or ({totals} and on ({RUN}) {restarted}))\nand on ({RUN}) {COMPLETE}",
    )
    yield (
        rollups.PHASE_SHARE,
        f"{spent} / on ({RUN}) group_left () (sum by ({RUN}) ({spent}) > 0)",
    )
    # A hang adds to the phase that it happens in, and is no time well spent.
    hung = f"({IDLE} and {status_is(Status.STALLED)} unless on ({RUN}) {PAUSED})"
    whole = f"sum by ({RUN}) ({totals})"
    yield (
        rollups.GOODPUT,
        f'clamp_min(sum by ({RUN}) ({totals}{{phase=~"{"|".join(STEP_PHASES)}"}})\n'
        f"  - ({hung} or 0 * {whole}), 0)\n/ ({whole} > 0)",
    )
    padding, tokens = (
        running(f"rate({series(f)}[{WINDOW}])") for f in ("padding_tokens", "tokens")
    )
    yield rollups.PADDING_SHARE, f"avg by ({RUN}) ({padding}) / (avg by ({RUN}) ({tokens}) > 0)"
    skipped, steps = (f"rate({rollup(f, 'max')}[{WINDOW}])" for f in ("skipped_steps", "steps"))
    yield rollups.SKIPPED_SHARE, f"{skipped} / ({steps} > 0)"


def _stragglers() -> Rules:
    # A slope, since `rate` reads low on a young series, and lower on a node scraped later.
    slope = running(f"deriv({series('busy_seconds')}[{WINDOW}])")
    yield BUSY, f"{slope}\nunless on ({RUN}) changes({START}[{WINDOW}]) > 0"
    # In a stage of two the median would be half the slower rank's, so the faster one stands in.
    stage, few = f"{RUN}, pp_rank", BUSY + '{dp_rank=~"[0-2]", tp_rank=~"[0-2]"}'
    of_two = f"min by ({stage}) ({few}) and count by ({stage}) ({few}) == 2"
    yield (
        EXCESS,
        f"{BUSY} - on ({stage}) group_left ()\n"
        f"  (({of_two})\n  or quantile by ({stage}) (0.5, {BUSY}))",
    )
    yield SLOWEST, f"topk by ({RUN}) (10, {EXCESS})"
    yield WORST_EXCESS, f"max by ({RUN}) ({SLOWEST})"
    waiting = f'rate({series("phase_seconds")}{{phase="data"}}[{WINDOW}]) > ${{dataShare}}'
    yield STARVED, running(waiting)


def _devices() -> Rules:
    yield THROTTLED, running(f'{series("gpu_throttled")}{{reason!="power_cap"}} == 1')
    share = f"{series('peak_allocated_bytes')} / {series('capacity_bytes')}"
    yield FULLEST, f"topk by ({RUN}) (10, {running(share)})"
    for field, name in RISES.items():
        counts = f"rank:{series(field)}:nonzero"
        latest = current(f"last_over_time({series(field)}[{ENDING}]) > 0")
        yield counts, f"max by ({RUN}, rank, host) ({latest})"
        yield name, rise(counts)


def _suspicion() -> Rules:
    """Each running rank's score as the cause of a hang, once a step is overdue.

    Silence counts 4, working while others wait 2, and fewer collectives than its stage 1.
    """
    overdue = f"and on ({RUN}) {IDLE} > ${{stallSeconds}} / 2"
    count, ranks, stage = series("collectives"), f"{RUN}, rank, host", f"{RUN}, pp_rank"
    early = f'{RUNNING[:-1]}, dp_rank=""}}'
    signs = {
        "silent": f"4 * (({series('age_seconds')} {overdue}) > bool 10)",
        "working": f"2 * ((irate({series('busy_seconds')}[{WINDOW}]) {overdue}) > bool 0.5)",
        "behind": f"({count} {overdue}) < bool on ({stage}) group_left ()"
        f" max by ({stage}) ({running(f'{count} {overdue}')})",
        "early": f"({early} {overdue}) * 0 + on ({RUN}) group_left ()"
        f' ({INFO}{{dp_size!=""}} or on ({RUN}) 0 * {IDLE})',
    }
    terms = (f'label_replace({sign}, "sign", "{name}", "", "")' for name, sign in signs.items())
    joined = "\n  or ".join(terms)
    yield SUSPICION, f"sum by ({ranks}) ({running(f'({joined})')})"
