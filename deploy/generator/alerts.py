"""The alerts. Each gives one series for a run, however many of its ranks have the fault."""

from __future__ import annotations

from dataclasses import dataclass

from deploy.generator import network, recording
from deploy.generator.blame import FAILURES
from deploy.generator.clocks import STARTED
from deploy.generator.ends import OPEN_END, SILENT_HOSTS, STEPPED, UNHEARD
from deploy.generator.hangs import CULPRIT
from deploy.generator.layers import DRIFTED
from deploy.generator.memory import TIME_LEFT
from deploy.generator.progress import (
    EMPTY_SINCE,
    EMPTY_TARGETS,
    HIGHEST_STEP,
    RETRIED_AT,
    ROSE_AT,
    WORKLOAD,
)
from deploy.generator.promql import (
    LAST_STEP,
    MACHINE,
    MEMORY,
    RUN,
    WHO,
    WINDOW,
    running,
    series,
    status_is,
    with_labels,
)
from deploy.generator.ranks import COMPLETE
from deploy.generator.recording import RISES
from otel_train.core.rollups import (
    CURRENT,
    ETA,
    FULLEST,
    IDLE,
    INFO,
    RANKS,
    SKIPPED_SHARE,
    STATUS,
    Status,
    rollup,
)

_POD = "{{ with $labels.pod }} (pod {{ . }}){{ end }}"
_NODE = "{{ or $labels.node $labels.host }}"
_RANK = f"rank {{{{ $labels.rank }}}} on {_NODE}{_POD}"
_PLACE = "{{ with $labels.place }} in {{ . }}{{ end }}"
_REPORTING = (
    "only {{ $value }}{{ with $labels.world_size }} of {{ . }}{{ end }} ranks report as running"
)
_NETWORK = (
    "{{ if and $labels.host (not $labels.rank) }}"
    f" The network errors point to {_NODE}{_POD}.{{{{ end }}}}"
)
_PERCENT = "{{ $value | humanizePercentage }}"
_DURATION = "{{ $value | humanizeDuration }}"
_ACTIVE = f"and on ({RUN}) {status_is(Status.STEPPING, Status.PAUSED)}"
_FIRST_SILENT = f"bottomk by ({RUN}) (1, {SILENT_HOSTS})"
_UNFINISHED = f"unless on ({RUN}) {status_is(Status.FINISHED)}"


def _option(name: str, label: str) -> str:
    """A label as a command's option. It is quoted for the shell unless it is a plain word."""
    return (
        f"{{{{ with $labels.{label} }}}} --{name}{{{{ if match `^\\w[\\w.-]*$` . }}}} {{{{ . }}}}"
        "{{ else }}='{{ reReplaceAll `'` `'\\''` . }}'{{ end }}{{ end }}"
    )


# The chart may put another address in its place.
_PROMETHEUS = "{{ $externalURL }}"
_NAMESPACE = _option("namespace", "namespace")
_WHY = f"otel-train why --prometheus {_PROMETHEUS}{_option('run', 'run_id')}{_NAMESPACE}"


@dataclass(frozen=True)
class Alert:
    name: str
    severity: str
    expression: str
    summary: str  # follows the subject
    advice: str  # the first thing to do
    wait: str | None = None  # the threshold that holds the alert's `for`
    board: str = "run"
    subject: str = "Run {{ $labels.run_id }}: "
    command: str = _WHY  # that answers it


def _named(expression: str) -> str:
    return f"max by ({RUN}, {WHO}) ({expression})"


def _worst(alert: str, candidates: str) -> str:
    """The run's worst rank. One that is named already stays, so that the alert is not renewed."""
    named = f'ALERTS{{alertname="{alert}"}}'
    return _named(
        f"topk by ({RUN}) (1, ({candidates}) and on ({RUN}, {WHO}) {named})\n"
        f"or on ({RUN}) topk by ({RUN}) (1, {candidates})"
    )


def _unless_explained_by(*alerts: str, labels: str = RUN) -> str:
    return f'unless on ({labels}) ALERTS{{alertname=~"{"|".join(alerts)}"}}'


def _rank_alert(
    name: str, candidates: str, gate: str, summary: str, advice: str, wait: str | None, board: str
) -> Alert:
    expression = f"{_worst(name, candidates)}\n{gate}"
    return Alert(name, "warning", expression, summary, advice, wait, board)


def _with_faulty_network(alert: str, expression: str) -> str:
    """An alert that names no rank gets the node whose network is at fault, and keeps it."""
    named = f'ALERTS{{alertname="{alert}", host!="", rank=""}} or on ({RUN}) {network.SUSPECT}'
    nodes = f"topk by ({RUN}) (1, group by ({RUN}, {MACHINE}) ({named}))"
    return (
        f"(({expression}) * on ({RUN}, rank) group_left ({MACHINE}) {nodes}\n"
        f"or on ({RUN}) ({expression}))"
    )


def _stalled() -> str:
    stalled = f"({IDLE} and {status_is(Status.STALLED)})"
    alert = (
        f"group by ({RUN}, {WHO}) ({CULPRIT})\n* on ({RUN}) group_left () {stalled}\n"
        f"or on ({RUN}) {stalled}"
    )
    # The alert keeps its first place, so that a rank that wanders does not renew it for ever.
    # Where no rank is named, the place is the one that most ranks are in.
    own = running(f'{series("incident")}{{kind="stall", place!=""}}', "kind, place, role")
    kept = 'ALERTS{alertname="TrainStalled", place!=""'
    places = (
        f'{kept}, rank!=""}} or group by ({RUN}, place) ({kept}, rank=""}})\n'
        f"  or on ({RUN}, {WHO}) (({own}) or count by ({RUN}, place) ({own}))"
    )
    return _with_faulty_network(
        "TrainStalled", with_labels(alert, "place", places, f"{RUN}, {WHO}")
    )


def _reporting() -> str:
    """How many ranks report as running, with the label `world_size`."""
    sizes = f"last_over_time({INFO}[{MEMORY}])"
    newest = f"group by ({RUN}, world_size) ({INFO} or on ({RUN}) topk by ({RUN}) (1, {sizes}))"
    count = f'sum by ({RUN}) ({RANKS}{{state="running"}}) or 0 * {STARTED}'
    return with_labels(count, "world_size", newest, RUN)


def _ranks_missing() -> str:
    missing = (
        f"{_reporting()}\nand on ({RUN}) {status_is(Status.RANKS_MISSING)}"
        f" and on ({RUN}) {STEPPED} < time() - ${{restartSeconds}}"
    )
    return with_labels(missing, MACHINE, FAILURES, RUN)


def _scrape_gap() -> str:
    gap = (
        f"{_reporting()}\nand on ({RUN}) {status_is(Status.STARTING, Status.STALLED)}"
        f" and on ({RUN}) {INFO} and on ({RUN}) {LAST_STEP}\n"
        f"unless on ({RUN}) ({COMPLETE} or {OPEN_END}"
        f" or ({UNHEARD} unless on ({RUN}) {status_is(Status.STALLED)}"
        f' unless on ({RUN}) ALERTS{{alertname="TrainScrapeGap", alertstate="firing"}}))'
    )
    named = f'ALERTS{{alertname="TrainScrapeGap"}} and on ({RUN}, {MACHINE}) {SILENT_HOSTS}'
    return with_labels(gap, MACHINE, f"({named}) or on ({RUN}) {_FIRST_SILENT}", RUN)


def _no_progress() -> str:
    limit = "${noProgressSeconds}"
    return (
        f"{HIGHEST_STEP} and {ROSE_AT} < time() - {limit}\n"
        # One restart may have hours of steps to repeat, and may take a few tries to get going.
        f"and {STARTED} > {RETRIED_AT} + {limit} / 6 > time() - {limit}\n"
        f"unless max_over_time({STATUS}[${{restartSeconds}}s]) <= {Status.STOPPED.value}\n"
        + _unless_explained_by("TrainRestartLoop")
    )


def _never_starts() -> str:
    """For pods that are each replaced too soon for an alert of their own."""
    long_ago = "< time() - ${noRankSeconds} - ${intervalSeconds}"
    between_pods = (
        f"last_over_time({EMPTY_SINCE}[${{restartSeconds}}s]) {long_ago}"
        f' and on ({WORKLOAD}) ALERTS{{alertname="TrainNeverStarts"}}'
    )
    return (
        f"({EMPTY_SINCE} {long_ago} or ({between_pods}))\n"
        f'unless on ({WORKLOAD}) ALERTS{{alertname="TrainTargetHasNoRank", alertstate="firing"}}'
    )


def _not_finite() -> str:
    often = f"increase({rollup('nonfinite_steps', 'max')}[{WINDOW}]) >= ${{nonfiniteSteps}}"
    # Once a NaN has spread, the rank with the fewest finite steps is the one that had it first.
    first = _named(f"bottomk by ({RUN}) (1, {recording.FINITE_STEPS})")
    return f"{first}\nand on ({RUN}) ({recording.NOT_FINITE} == 1 or {often})"


def _growing() -> str:
    # A run that reaches its target step first is in no danger.
    soon = (
        f"({TIME_LEFT} < ${{memoryLeftSeconds}}"
        f" unless {TIME_LEFT} > on ({RUN}) group_left () {ETA})"
    )
    first = f"-{_worst('TrainMemoryGrowing', f'-{soon}')}"
    named = with_labels(first, "part", TIME_LEFT, f"{RUN}, {WHO}")
    return f"{named}\n{_unless_explained_by('TrainOutOfMemory')}"


def _drifted() -> str:
    # Two scrapes do not always find the replicas at the same step.
    outvoted = f'last_over_time({DRIFTED}{{rank!=""}}[10m])'
    return (
        f"({_worst('TrainReplicasDrifted', outvoted)}\n"
        f"or on ({RUN}) {_named(f'last_over_time({DRIFTED}[10m])')})\n{_UNFINISHED}"
    )


def _usual(name: str, hours: int) -> str:
    return f"quantile_over_time(0.5, {name}[{hours}h] offset {WINDOW})"


_LOSS = rollup("loss_max", "max")
_GLOBAL_STEP = rollup("global_step", "max")
_TOKENS = rollup("tokens_per_second", "sum")
_STEP = rollup("step_seconds", "avg")
_DROP = f"1 - ({_TOKENS} / {_usual(_TOKENS, 3)} or {_usual(_STEP, 3)} / {_STEP})"
_SAVED = f"last_over_time({rollup('last_checkpoint_time', 'max')}[1d])"
_SINCE_SAVED = f"(time() - ({_SAVED} > {STARTED} or ({STARTED} and {_SAVED})))"

# An alert comes after those that can explain it away.
ALERTS = (
    Alert(
        "TrainStalled",
        "critical",
        _stalled(),
        f"no step for {_DURATION}, and {{{{ if $labels.rank }}}}{_RANK} is stuck{_PLACE}"
        "{{ else }}no rank that reports is seen to hold the others up"
        "{{ with $labels.place }}. Most are in {{ . }}{{ end }}{{ end }}." + _NETWORK,
        "{{ if $labels.rank }}Read that rank's stack."
        "{{ else }}Check the network, and that all ranks call the same collectives.{{ end }}",
        "confirmSeconds",
        "ranks",
    ),
    Alert(
        "TrainRankFailed",
        "critical",
        f"max without (attempt) ({FAILURES}) and on ({RUN}) {status_is(Status.FAILED)}",
        '{{ if eq $labels.state "unknown" }}ranks failed on losing touch with a peer'
        f'{{{{ else }}}}{_RANK} {{{{ if eq $labels.kind "oom" }}}}ran out of memory'
        '{{ else if eq $labels.state "lost" }}died without a word'
        '{{ else if eq $labels.state "stuck" }}was stuck'
        '{{ else if eq $labels.state "stopped" }}was stopped'
        '{{ else if eq $labels.state "finished" }}finished early{{ else }}failed{{ end }}'
        f'{_PLACE}{{{{ if match "stuck|stopped|finished" $labels.state }}}}, the others then failed'
        "{{ end }}{{ end }}, and the run has not restarted." + _NETWORK,
        '{{ if eq $labels.state "lost" }}'
        f"Look for the OOM killer or an Xid in dmesg on {_NODE}."
        '{{ else if eq $labels.state "stopped" }}Ask the scheduler why it was stopped.'
        '{{ else if eq $labels.state "unknown" }}No rank shows a cause. Check the network.'
        "{{ else }}Read that rank's own output.{{ end }}",
        "restartSeconds",
        "ranks",
    ),
    Alert(
        "TrainRanksMissing",
        "critical",
        _ranks_missing(),
        f"no step ends, and {_REPORTING}."
        f"{{{{ if $labels.host }}}} The first to go was {_NODE}{_POD}.{{{{ end }}}}",
        f"{{{{ if $labels.host }}}}Ask the scheduler what became of {_NODE}, and restart the job."
        "{{ else }}Read the log of a pod or node that has no rank. It may hang before it calls "
        "instrument.{{ end }}",
        "confirmSeconds",
        "ranks",
    ),
    Alert(
        "TrainScrapeGap",
        "warning",
        _scrape_gap(),
        f"{_REPORTING}. This is a gap in the monitoring, and no fault of the run."
        f"{{{{ if $labels.host }}}} {_NODE}{_POD} cannot be scraped.{{{{ end }}}}",
        "Look at Prometheus's targets, the bind address and the network policies.",
        "restartSeconds",
        "ranks",
    ),
    Alert(
        "TrainRunVanished",
        "critical",
        with_labels(
            status_is(Status.VANISHED),
            MACHINE,
            f"{_FIRST_SILENT} and on ({RUN}) count by ({RUN}) ({SILENT_HOSTS}) == 1",
            RUN,
        ),
        "no rank reports any more, and none was seen to finish."
        f"{{{{ if $labels.host }}}} It was last seen on {_NODE}{_POD}.{{{{ end }}}}",
        "Ask the scheduler whether the job was preempted, evicted or deleted.",
        "restartSeconds",
    ),
    Alert(
        "TrainRestartLoop",
        "critical",
        f'changes((max by ({RUN}) (floor({CURRENT}{{rank="0"}})))[30m:30s]) >= ${{restartLoop}}\n'
        f"and {status_is(Status.STARTING, Status.VANISHED)}",
        "restarted {{ $value }} times in 30 minutes.",
        "See on the Ranks board whether the same node fails each time, and read the log of the "
        "attempt before this one.",
        board="ranks",
    ),
    Alert(
        "TrainNoProgress",
        "critical",
        _no_progress(),
        'it keeps restarting, and has not got past step {{ $value | printf "%.0f" }}.',
        "See on the Ranks board how each attempt ended. It may need to save more often.",
        board="ranks",
    ),
    Alert(
        "TrainLossNotFinite",
        "critical",
        _not_finite(),
        f"the loss is not finite, first on {_RANK}.",
        "Stop the run and go back to a checkpoint from before the first such step.",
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
        "Watch the loss. If it does not fall back within some tens of steps, go back to a "
        "checkpoint.",
    ),
    Alert(
        "TrainStepsSkipped",
        "warning",
        f"{SKIPPED_SHARE} > ${{skippedShare}}\n" + _unless_explained_by("TrainLossNotFinite"),
        f"the gradient scaler skips {_PERCENT} of the steps.",
        "Look at the loss scale. If it keeps falling, train in bf16.",
        "persistSeconds",
    ),
    _rank_alert(
        "TrainOutOfMemory",
        RISES["ooms"],
        _UNFINISHED,
        f"{_RANK} ran out of memory.",
        "See on the Memory board whether memory grew steadily, as in a leak, or peaked at once.",
        None,
        "memory",
    ),
    _rank_alert(
        "TrainGpuEccError",
        RISES["gpu_ecc_errors"],
        "",
        f"the GPU of {_RANK} had a memory error that ECC could not correct.",
        f"Drain {_NODE}, and resume from a checkpoint written before the error.",
        None,
        "memory",
    ),
    Alert(
        "TrainTargetHasNoRank",
        "warning",
        EMPTY_TARGETS,
        "no rank has reported from it.",
        "It may hang before it calls instrument, or serve on another address.",
        "noRankSeconds",
        "runs",
        f"Target {{{{ or $labels.node $labels.instance }}}}{_POD}: ",
        f"{{{{ if $labels.pod }}}}kubectl logs {{{{ $labels.pod }}}}{_NAMESPACE} --all-containers"
        "{{ else }}otel-train why {{ $labels.instance }}{{ end }}",
    ),
    Alert(
        "TrainNeverStarts",
        "warning",
        _never_starts(),
        "its pods keep being replaced, and no rank has reported from any.",
        "It may never leave its rendezvous, or fail before it calls instrument.",
        board="runs",
        subject="Job {{ or $labels.workload $labels.job }}: ",
        command="kubectl {{ with $labels.workload }}logs job/{{ . }} --all-containers"
        f"{{{{ else }}}}get pods{{{{ end }}}}{_NAMESPACE}",
    ),
    _rank_alert(
        "TrainAllocatorRetries",
        f"{RISES['alloc_retries']} >= ${{allocatorRetries}}",
        f"{_ACTIVE}\n{_unless_explained_by('TrainOutOfMemory')}",
        f"{_RANK} keeps emptying its memory cache in order to allocate.",
        "Lower the micro-batch, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        "persistSeconds",
        "memory",
    ),
    Alert(
        "TrainMemoryGrowing",
        "warning",
        _growing(),
        f"the part {{{{ $labels.part }}}} of the memory keeps growing on {_RANK}, and the device"
        f" will be full in {_DURATION}.",
        "Make sure that there is a recent checkpoint, then look for tensors that are kept.",
        "confirmSeconds",
        "memory",
    ),
    Alert(
        "TrainReplicasDrifted",
        "critical",
        _drifted(),
        f"{{{{ if $labels.rank }}}}the weights of {_RANK} differ from those of its replicas"
        "{{ else }}the replicas' weights differ, and no majority shows which are right{{ end }}.",
        "Resume from an earlier checkpoint. The run's logs have the step at which they parted.",
        "confirmSeconds",
    ),
    _rank_alert(
        "TrainMemoryNearlyFull",
        f"{FULLEST} > ${{memoryShare}}",
        _unless_explained_by("TrainOutOfMemory", "TrainAllocatorRetries", "TrainMemoryGrowing"),
        f"{_RANK} has peaked at {_PERCENT} of its device's memory.",
        "Make sure that there is a recent checkpoint, since one longer batch may end the run.",
        "persistSeconds",
        "memory",
    ),
    _rank_alert(
        "TrainGpuThrottled",
        f"count_over_time({recording.THROTTLED}[{WINDOW}])",
        _ACTIVE,
        f"the GPU of {_RANK} is held back by heat or by its power supply.",
        f"Move the job off {_NODE}, and have its cooling and power looked at.",
        "persistSeconds",
        "memory",
    ),
    _rank_alert(
        "TrainInputBound",
        recording.STARVED,
        _ACTIVE,
        f"{_RANK} waits for data {_PERCENT} of the time.",
        f"If all ranks wait, add loader workers. If not, look at the storage and CPUs of {_NODE}.",
        "persistSeconds",
        "run",
    ),
    _rank_alert(
        "TrainStraggler",
        f"{recording.SLOWEST} > ${{stragglerShare}}",
        f"{_ACTIVE}\n"
        + _unless_explained_by(
            "TrainInputBound", "TrainGpuThrottled", "TrainAllocatorRetries", labels=f"{RUN}, rank"
        ),
        f"the others wait for {_RANK} {_PERCENT} of the time.",
        f"Check the token imbalance on the Ranks board, and then what else runs on {_NODE}.",
        "persistSeconds",
        "ranks",
    ),
    Alert(
        "TrainThroughputDrop",
        "warning",
        _with_faulty_network("TrainThroughputDrop", f"{_DROP} > ${{throughputDrop}}")
        + f"\n{_ACTIVE}\n"
        + _unless_explained_by(
            "TrainInputBound", "TrainStraggler", "TrainGpuThrottled", "TrainAllocatorRetries"
        ),
        f"throughput is {_PERCENT} below its usual value.{_NETWORK}",
        "See on the Run board which phase has grown.",
        "persistSeconds",
    ),
    Alert(
        "TrainCheckpointStale",
        "warning",
        f"{_SINCE_SAVED} > ${{checkpointSeconds}}\n{_ACTIVE}",
        f"no checkpoint for {_DURATION}.",
        "Look for errors from the checkpoint's writer, and for a full disk.",
    ),
)
