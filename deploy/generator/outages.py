"""The alerts for a run that is down, gets nowhere or cannot be seen."""

from __future__ import annotations

from deploy.generator.alert import (
    DURATION,
    NAMESPACE,
    NETWORK,
    NODE,
    PLACE,
    POD,
    RANK,
    Alert,
    unless_explained_by,
    with_faulty_network,
)
from deploy.generator.blame import FAILURES
from deploy.generator.clocks import STARTED
from deploy.generator.ends import OPEN_END, SILENT_HOSTS, STEPPED, UNHEARD
from deploy.generator.hangs import CULPRIT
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
    RUN,
    WHO,
    if_only_one,
    remembered,
    running,
    series,
    status_is,
    with_labels,
)
from deploy.generator.ranks import COMPLETE
from otel_train.core.rollups import (
    CURRENT,
    IDLE,
    INFO,
    RANKS,
    STATUS,
    Status,
)

_REPORTING = (
    "only {{ $value }}{{ with $labels.world_size }} of {{ . }}{{ end }} ranks report as running"
)
_FIRST_SILENT = f"bottomk by ({RUN}) (1, {SILENT_HOSTS})"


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
    return with_faulty_network("TrainStalled", with_labels(alert, "place", places, f"{RUN}, {WHO}"))


def _reporting() -> str:
    """How many ranks report as running, with the label `world_size`."""
    sizes = remembered(INFO)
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
        + unless_explained_by("TrainRestartLoop")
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


OUTAGES = (
    Alert(
        "TrainStalled",
        "critical",
        _stalled(),
        f"no step for {DURATION}, and {{{{ if $labels.rank }}}}{RANK} is stuck{PLACE}"
        "{{ else }}no rank that reports is seen to hold the others up"
        "{{ with $labels.place }}. Most are in {{ . }}{{ end }}{{ end }}." + NETWORK,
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
        f'{{{{ else }}}}{RANK} {{{{ if eq $labels.kind "oom" }}}}ran out of memory'
        '{{ else if eq $labels.state "lost" }}was killed or crashed'
        '{{ else if eq $labels.state "stuck" }}was stuck'
        '{{ else if eq $labels.state "stopped" }}was stopped'
        '{{ else if eq $labels.state "finished" }}finished early{{ else }}failed{{ end }}'
        f'{PLACE}{{{{ if match "stuck|stopped|finished" $labels.state }}}}, the others then failed'
        "{{ end }}{{ end }}, and the run has not restarted." + NETWORK,
        '{{ if eq $labels.state "lost" }}'
        f"Look for the OOM killer or an Xid in dmesg on {NODE}."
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
        f"{{{{ if $labels.host }}}} The first to go was {NODE}{POD}.{{{{ end }}}}",
        f"{{{{ if $labels.host }}}}Ask the scheduler what became of {NODE}, and restart the job."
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
        f"{{{{ if $labels.host }}}} {NODE}{POD} cannot be scraped.{{{{ end }}}}",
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
            f"{_FIRST_SILENT} {if_only_one(SILENT_HOSTS)}",
            RUN,
        ),
        "no rank reports any more, and none was seen to finish."
        f"{{{{ if $labels.host }}}} It was last seen on {NODE}{POD}.{{{{ end }}}}",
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
        "TrainTargetHasNoRank",
        "warning",
        EMPTY_TARGETS,
        "no rank has reported from it.",
        "It may hang before it calls instrument, or serve on another address.",
        "noRankSeconds",
        "runs",
        f"Target {{{{ or $labels.node $labels.instance }}}}{POD}: ",
        f"{{{{ if $labels.pod }}}}kubectl logs {{{{ $labels.pod }}}}{NAMESPACE} --all-containers"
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
        f"{{{{ else }}}}get pods{{{{ end }}}}{NAMESPACE}",
    ),
)
