"""The rules that note which ranks have ended and which hosts have gone silent, and when."""

from __future__ import annotations

from deploy.generator.clocks import STARTED
from deploy.generator.promql import (
    ENDING,
    LAST_STEP,
    MACHINE,
    PROCESS,
    RUN,
    WHO,
    Rules,
    labelled,
    remembered,
    series,
)
from deploy.generator.ranks import COMPLETE, HOSTS
from otel_train.core.rollups import CURRENT

# A host whose running ranks no longer report. The value is when that was noticed.
SILENT_HOSTS = "host:train_silence_timestamp_seconds:first"
# The first rank to end in each `state`. One whose end followed from another's is counted apart,
# under role="effect".
END = "run:train_end_timestamp_seconds:first"
# Those of the ends that no restart has made good.
OPEN_END = "run:train_end_timestamp_seconds:open"
FAILED_AT = "run:train_end_timestamp_seconds:failed"
# When the newest processes were last seen to end a step, or else when they started.
STEPPED = "run:train_last_step_timestamp_seconds:latest"
# The silent hosts after whose silence no step has ended. The others have only missed scrapes.
UNHEARD = "host:train_silence_timestamp_seconds:since_last_step"
_ENDED = "rank:train_run_start_time_seconds:ended"
_WHOLE_STEP = "run:train_last_step_timestamp_seconds:complete"


def rules() -> Rules:
    hosts = f"{RUN}, {MACHINE}"
    gone = (
        f'time() * group by ({hosts}) (last_over_time({HOSTS}{{state="running"}}[{ENDING}]))'
        f" unless on ({hosts}) {HOSTS}"
    )
    yield (
        SILENT_HOSTS,
        f"bottomk by ({RUN}) (10, ({SILENT_HOSTS} unless on ({hosts}) {HOSTS} or ({gone}))\n"
        f"  > on ({RUN}) group_left () {STARTED})\n"
        f"unless on ({RUN}) {COMPLETE}",
    )
    yield STEPPED, f"{remembered(LAST_STEP)} > {STARTED} or {STARTED}"
    yield UNHEARD, f"{SILENT_HOSTS} >= on ({RUN}) group_left () {STEPPED}"
    yield _ENDED, _ended()
    yield END, _first_ends()
    yield _WHOLE_STEP, f"{LAST_STEP} and {COMPLETE}"
    # A slow scrape makes an end seem earlier than it was, so the latest reading is the best.
    end = f"max_over_time({END}[6h])"
    # An end counts for as long as the run is remembered, until a process starts after it. A rank
    # may also outlive the start of its successor, and then the whole job is seen to go on.
    yield (
        OPEN_END,
        f"{end} >= on ({RUN}) group_left () {STARTED}\n"
        f"unless on ({RUN}) {COMPLETE}\n"
        f"unless {end} + 120 < on ({RUN}) group_left () last_over_time({_WHOLE_STEP}[6h])",
    )
    yield FAILED_AT, f'min by ({RUN}) ({OPEN_END}{{state=~"failed|lost"}})'


def _ended() -> str:
    info, failed = series("incident"), 'state=~"failed|lost"'
    effect = f'{info}{{kind!="stall", role="effect"}}'
    victims = (
        f"{CURRENT}{{{failed}}} and on ({PROCESS})"
        f" ({effect} or (last_over_time({effect}[{ENDING}]) unless on ({PROCESS}) {info}))"
    )
    # A launcher stops the rest of its host's ranks when one of them fails.
    siblings = f'{CURRENT}{{state="stopped"}} and on ({RUN}, {MACHINE}) {HOSTS}{{{failed}}}'
    effects = labelled(f"({victims})\n  or ({siblings})", "role", "effect")
    return f'{effects}\nor ignoring (role) {CURRENT}{{state!="running"}}'


def _first_ends() -> str:
    age, kind = series("age_seconds"), f"{RUN}, state, role"

    def first(ends: str) -> str:
        return f"max by ({kind}, {WHO}) (bottomk by ({kind}) (1,\n  {ends}))"

    # A scrape that came in since the ranks were listed may already show the next process.
    still_ended = f'{series("state")}{{state="running"}} == 0'
    exact = first(
        f"{_ENDED} * 0 + ignoring (state, role) group_left () (timestamp({age}) - {age})\n"
        f"  and ignoring (state, role) {still_ended}"
    )
    # For a rank that is no longer served, the run's last step stands in for its end.
    rough = first(f"{_ENDED} * 0 + on ({RUN}) group_left () {STEPPED}")
    # kube-state-metrics tells of a pod that was deleted while its ranks still reported.
    deleted = (
        f"{SILENT_HOSTS} > time() - ${{intervalSeconds}} / 2 and on (namespace, pod)"
        f" last_over_time(kube_pod_deletion_timestamp[{ENDING}])"
    )
    return (
        f"{exact}\nor on ({kind}) ({rough}\n  unless on ({kind}) {OPEN_END})\n"
        f"or on ({kind}) {first(labelled(deleted, 'state', 'stopped'))}"
    )
