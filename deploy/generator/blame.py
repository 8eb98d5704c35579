"""The rule that says with whom a failure began. It never names a rank that only lost a peer.

In order of trust, that is a rank that raised an error of its own, a host that went silent, a rank
that the others had been waiting for, a rank that was killed, and a rank that left first.
"""

from __future__ import annotations

from deploy.generator import network
from deploy.generator.clocks import STARTED
from deploy.generator.ends import END, FAILED_AT, OPEN_END, STEPPED, UNHEARD
from deploy.generator.hangs import CULPRIT, HUNG
from deploy.generator.incidents import OWN_STALLS, only_rank
from deploy.generator.promql import (
    ENDING,
    MACHINE,
    RUN,
    WHO,
    Rules,
    if_only_one,
    labelled,
    series,
    status_is,
    with_labels,
)
from otel_train.core.criteria import SAME_MOMENT_SECONDS
from otel_train.core.rollups import Status

# Who went first, and when, in the `attempt` that began at that Unix time. Its `state` is that of
# the rank, or `silent`, `stuck` or `unknown`. The last names a host only for its network errors.
FAILURES = "run:train_failure_timestamp_seconds:first"
_OWN = "run:train_failure_timestamp_seconds:own"
_CAUSES = "rank:train_incident_timestamp_seconds:fatal"
_EACH = f"on ({RUN}) group_left ()"
# A host's silence is noticed within this long.
_NOTICE_SECONDS = 120
_SURELY_SILENT = "time() - 1.5 * ${intervalSeconds}"


def rules() -> Rules:
    fatal = f'{series("incident")}{{kind!="stall"}}'
    seen = f"timestamp({fatal}) or last_over_time({fatal}[{ENDING}]) * (time() - 120)"
    yield _CAUSES, f"max by ({RUN}, {WHO}, kind, place) (({seen}) and on ({RUN}, {WHO}) {END})"
    yield _OWN, _own_failure()
    # A host that has only just gone silent may have missed one scrape, or be the cause.
    unsure = f"unless on ({RUN}) {UNHEARD} >= {_SURELY_SILENT}"
    suspects = (
        *(f'{_OWN}{{state="failed"}}', _silent(), _stuck()),
        *(f"{suspect} {unsure}" for suspect in (_OWN, _left(), _unknown())),
    )
    first = f"\n  or on ({RUN}) ".join(f"({suspect})" for suspect in suspects)
    yield (
        FAILURES,
        f"max without (attempt) ({first})\n"
        f'* on ({RUN}) group_left (attempt) count_values by ({RUN}) ("attempt", floor({STARTED}))',
    )


def _earliest(ends: str, named: str) -> str:
    """Of ranks that ended at the same moment, the one that was named stays."""
    favoured = f"(({ends}) and on ({RUN}, {WHO}) {named}) - {SAME_MOMENT_SECONDS:g} or ({ends})"
    return f"({ends}) and bottomk by ({RUN}) (1, {favoured})"


def _own_failure() -> str:
    first = _earliest(f'{OPEN_END}{{state=~"failed|lost", role=""}}', _OWN)
    causes = f"last_over_time({_CAUSES}[6h]) >= {_EACH} {STARTED}"
    return with_labels(first, "kind, place", causes, f"{RUN}, {WHO}")


def _as_of_last_step(suspect: str, state: str, labels: str = "") -> str:
    who = f"group by ({RUN}, {WHO}{labels}) ({suspect})"
    return labelled(f"{who} * {_EACH} {STEPPED}", "state", state)


def _silent() -> str:
    unheard = f"({UNHEARD} unless on ({RUN}, {MACHINE}) {OPEN_END})"  # as a deleted pod has
    named = f'{FAILURES}{{state="silent"}} and on ({RUN}, {MACHINE}) {unheard}'
    # A host that falls silent in a hang that is under way has not caused it.
    awaited = (
        f"bottomk by ({RUN}) (1, {unheard}) < time() - ${{stallSeconds}} / 2 and on ({RUN}) {HUNG}"
        f" unless on ({RUN}) ({CULPRIT} or {status_is(Status.STALLED)})"
        f" unless on ({RUN}) {OPEN_END}"
    )
    # Where several go silent as the job ends, the launcher may have killed all but one.
    stopped_at = f'min by ({RUN}) ({OPEN_END}{{state="stopped"}})'
    before_end = f"{unheard} < {_EACH} ({FAILED_AT} + {_NOTICE_SECONDS} or {stopped_at})"
    alone = f"{before_end} < {_SURELY_SILENT} {if_only_one(before_end)}"
    hosts = f"({named})\n    or on ({RUN}) ({awaited})\n    or on ({RUN}) ({alone})"
    return _as_of_last_step(hosts, "silent")


def _stuck() -> str:
    """The others have timed out, or were ended, while they waited for it."""
    named = f'{FAILURES}{{state="stuck"}} >= {_EACH} {STARTED}'
    stalls = (
        f"(last_over_time({OWN_STALLS}[{ENDING}])"
        f" > {_EACH} {STEPPED} < {_EACH} {FAILED_AT} + ${{intervalSeconds}})"
    )
    only = only_rank(stalls)
    culprit = f"topk by ({RUN}) (1, last_over_time({CULPRIT}[{ENDING}]) > {_EACH} {STEPPED})"
    found = with_labels(f"({culprit}) or on ({RUN}) ({only})", "place", stalls, f"{RUN}, {WHO}")
    stuck = f"(({named}) or on ({RUN}) {found}) and on ({RUN}) {FAILED_AT}"
    return _as_of_last_step(stuck, "stuck", ", place")


def _left() -> str:
    """It was stopped, as by an eviction, or finished early, and the others then failed or hung."""
    left = (
        f'{OPEN_END}{{state=~"stopped|finished", role=""}}'
        f" < {_EACH} {FAILED_AT} + {SAME_MOMENT_SECONDS:g}\n"
        f'    or ({OPEN_END}{{state="stopped"}} and on ({RUN}) {HUNG} unless on ({RUN}) {CULPRIT})'
    )
    return _earliest(left, FAILURES)


def _unknown() -> str:
    """It waits until the hosts that might show a cause have been scraped."""
    failed = labelled(f"{FAILED_AT} < time() - 3 * ${{intervalSeconds}}", "state", "unknown")
    return with_labels(failed, MACHINE, network.SUSPECT, RUN)
