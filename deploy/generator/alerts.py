"""The alerts. Each gives one series for a run, however many of its ranks have the fault."""

from __future__ import annotations

from dataclasses import dataclass

from deploy.generator import recording
from deploy.generator.promql import (
    RUN,
    WINDOW,
    running,
    series,
    status_is,
)
from deploy.generator.recording import OPEN_END, RISES, START
from otel_train.rollups import CURRENT, FULLEST, IDLE, INFO, RANKS, SKIPPED_SHARE, Status, rollup

_RANK = "rank {{ $labels.rank }} on {{ $labels.host }}"
_PERCENT = "{{ $value | humanizePercentage }}"
_DURATION = "{{ $value | humanizeDuration }}"
_ACTIVE = f"and on ({RUN}) {status_is(Status.STEPPING, Status.PAUSED)}"
_UNFINISHED = f"unless on ({RUN}) {status_is(Status.FINISHED)}"


@dataclass(frozen=True)
class Alert:
    name: str
    severity: str
    expression: str
    summary: str  # follows "Run <id>: "
    wait: str | None = None  # the threshold that holds the alert's `for`


def _named(expression: str) -> str:
    return f"max by ({RUN}, rank, host) ({expression})"


def _worst(alert: str, candidates: str) -> str:
    """The run's worst rank. One that is named already stays, so that the alert is not renewed."""
    named = f'ALERTS{{alertname="{alert}"}}'
    return _named(
        f"topk by ({RUN}) (1, ({candidates}) and on ({RUN}, rank, host) {named})\n"
        f"or on ({RUN}) topk by ({RUN}) (1, {candidates})"
    )


def _unless_explained_by(*alerts: str, labels: str = RUN) -> str:
    return f'unless on ({labels}) ALERTS{{alertname=~"{"|".join(alerts)}"}}'


def _rank_alert(name: str, candidates: str, gate: str, summary: str, wait: str | None) -> Alert:
    return Alert(name, "warning", f"{_worst(name, candidates)}\n{gate}", summary, wait)


def _stalled() -> str:
    score, stalled = recording.SUSPICION, f"({IDLE} and {status_is(Status.STALLED)})"
    # With no rank behind the others none is named, unless there is only one.
    culprit = (
        f"topk by ({RUN}) (1, {score} > on ({RUN}) group_left () min by ({RUN}) ({score})\n"
        f'  or ({score} and on ({RUN}) {INFO}{{world_size="1"}}))'
    )
    return (
        f"group by ({RUN}, rank, host) ({culprit})\n* on ({RUN}) group_left () {stalled}\n"
        f"or on ({RUN}) {stalled}"
    )


def _not_finite() -> str:
    steps, bad = series("steps"), series("nonfinite_steps")
    often = f"increase({rollup('nonfinite_steps', 'max')}[{WINDOW}]) >= ${{nonfiniteSteps}}"
    now = running(f"{bad} > 0 unless {series('loss')}")
    # Once a NaN has spread, the rank with the fewest finite steps is the one that had it first.
    first = _named(f"bottomk by ({RUN}) (1, {running(f'{steps} - ({bad} > 0)')})")
    return f"{first}\nand on ({RUN}) (({now})\n  or {often})"


def _usual(name: str, hours: int) -> str:
    return f"quantile_over_time(0.5, {name}[{hours}h] offset {WINDOW})"


_LOSS = rollup("loss_max", "max")
_GLOBAL_STEP = rollup("global_step", "max")
_TOKENS = rollup("tokens_per_second", "sum")
_STEP = rollup("step_seconds", "avg")
_SAVED = f"last_over_time({rollup('last_checkpoint_time', 'max')}[1d])"
_SINCE_SAVED = f"(time() - ({_SAVED} > {START} or ({START} and {_SAVED})))"

# An alert comes after those that can explain it away.
ALERTS = (
    Alert(
        "TrainStalled",
        "critical",
        _stalled(),
        f"no step for {_DURATION}, and {{{{ if $labels.rank }}}}{_RANK} is stuck"
        "{{ else }}no rank is behind the others{{ end }}.",
        "confirmSeconds",
    ),
    Alert(
        "TrainRankFailed",
        "critical",
        f"max by ({RUN}, rank, host, state)"
        f' (bottomk by ({RUN}) (1, {OPEN_END}{{state=~"failed|lost"}}))',
        f'{_RANK} {{{{ if eq $labels.state "lost" }}}}died without a word{{{{ else }}}}failed'
        "{{ end }}, and the run has not restarted.",
        "restartSeconds",
    ),
    Alert(
        "TrainRanksMissing",
        "critical",
        f'sum by ({RUN}) ({RANKS}{{state="running"}}) * on ({RUN}) group_left (world_size) {INFO}'
        f"\nand on ({RUN}) {status_is(Status.RANKS_MISSING)}",
        "only {{ $value }} of {{ $labels.world_size }} ranks report as running.",
        "restartSeconds",
    ),
    Alert(
        "TrainRunVanished",
        "critical",
        status_is(Status.VANISHED),
        "no rank reports any more, and none was seen to finish.",
        "restartSeconds",
    ),
    Alert(
        "TrainRestartLoop",
        "critical",
        f'changes((max by ({RUN}) (floor({CURRENT}{{rank="0"}})))[30m:30s]) >= ${{restartLoop}}\n'
        f"and {status_is(Status.STARTING, Status.VANISHED)}",
        "restarted {{ $value }} times in 30 minutes.",
    ),
    Alert(
        "TrainLossNotFinite",
        "critical",
        _not_finite(),
        f"the loss is not finite, first on {_RANK}.",
        "confirmSeconds",
    ),
    Alert(
        "TrainLossSpike",
        "warning",
        f"{_LOSS} / ({_usual(_LOSS, 1)} > 0) > ${{lossSpikeFactor}}\n"
        # A run that has gone back to a checkpoint is expected to have a higher loss.
        f"unless {_GLOBAL_STEP} < max_over_time({_GLOBAL_STEP}[1h])\n"
        + _unless_explained_by("TrainLossNotFinite"),
        'the highest loss is {{ $value | printf "%.1f" }} times its usual value.',
    ),
    Alert(
        "TrainStepsSkipped",
        "warning",
        f"{SKIPPED_SHARE} > ${{skippedShare}}\n" + _unless_explained_by("TrainLossNotFinite"),
        f"the gradient scaler skips {_PERCENT} of the steps.",
        "persistSeconds",
    ),
    _rank_alert(
        "TrainOutOfMemory", RISES["ooms"], _UNFINISHED, f"{_RANK} ran out of memory.", None
    ),
    _rank_alert(
        "TrainAllocatorRetries",
        f"{RISES['alloc_retries']} >= ${{allocatorRetries}}",
        f"{_ACTIVE}\n{_unless_explained_by('TrainOutOfMemory')}",
        f"{_RANK} keeps emptying its memory cache in order to allocate.",
        "persistSeconds",
    ),
    _rank_alert(
        "TrainMemoryNearlyFull",
        f"{FULLEST} > ${{memoryShare}}",
        _unless_explained_by("TrainOutOfMemory", "TrainAllocatorRetries"),
        f"{_RANK} has peaked at {_PERCENT} of its device's memory.",
        "persistSeconds",
    ),
    _rank_alert(
        "TrainGpuThrottled",
        f"count_over_time({recording.THROTTLED}[{WINDOW}])",
        _ACTIVE,
        f"the GPU of {_RANK} is held back by heat or by its power supply.",
        "persistSeconds",
    ),
    _rank_alert(
        "TrainGpuEccError",
        RISES["gpu_ecc_errors"],
        "",
        f"the GPU of {_RANK} had a memory error that ECC could not correct.",
        None,
    ),
    _rank_alert(
        "TrainInputBound",
        recording.STARVED,
        _ACTIVE,
        f"{_RANK} waits for data {_PERCENT} of the time.",
        "persistSeconds",
    ),
    _rank_alert(
        "TrainStraggler",
        f"{recording.SLOWEST} > ${{stragglerShare}}",
        f"{_ACTIVE}\n"
        + _unless_explained_by(
            "TrainInputBound", "TrainGpuThrottled", "TrainAllocatorRetries", labels=f"{RUN}, rank"
        ),
        f"the others wait for {_RANK} {_PERCENT} of the time.",
        "persistSeconds",
    ),
    Alert(
        "TrainThroughputDrop",
        "warning",
        f"1 - ({_TOKENS} / {_usual(_TOKENS, 3)} or {_usual(_STEP, 3)} / {_STEP})"
        f" > ${{throughputDrop}}\n{_ACTIVE}\n"
        + _unless_explained_by(
            "TrainInputBound", "TrainStraggler", "TrainGpuThrottled", "TrainAllocatorRetries"
        ),
        f"throughput is {_PERCENT} below its usual value.",
        "persistSeconds",
    ),
    Alert(
        "TrainCheckpointStale",
        "warning",
        f"{_SINCE_SAVED} > ${{checkpointSeconds}}\n{_ACTIVE}",
        f"no checkpoint for {_DURATION}.",
    ),
)
