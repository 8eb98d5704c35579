"""The rules that follow whether a job gets anywhere, across its restarts and before its ranks."""

from __future__ import annotations

from deploy.generator.clocks import STARTED
from deploy.generator.ends import SILENT_HOSTS
from deploy.generator.promql import MACHINE, RUN, Rules, remembered, status_is
from deploy.generator.ranks import HOSTS
from otel_train.core.rollups import Status, rollup

_TARGET = "namespace, job, instance, node, pod"
_EXPECTED = 'up{endpoint="otel-train"}'
WORKLOAD = "namespace, job, workload${keepLabels}"
# The targets that are expected to have ranks, and have none.
EMPTY_TARGETS = "instance:train_ranks:none"
# Since when no pod of a Job has had a rank.
EMPTY_SINCE = "workload:train_ranks:none_since"
HIGHEST_STEP = "run:train_global_step:highest"
# When the highest step last rose, and the first start after that.
ROSE_AT = "run:train_global_step:rose_at"
RETRIED_AT = "run:train_run_start_time_seconds:first_retry"


def rules() -> Rules:
    step = f"({rollup('global_step', 'max')} or 0 * {STARTED})"
    highest = remembered(HIGHEST_STEP)
    # What starts under the id of a run that has finished is another run.
    finished = status_is(Status.FINISHED)
    yield (
        ROSE_AT,
        f"({remembered(ROSE_AT)} and {step} <= {highest} unless {finished})\n"
        f"or 0 * {step} + time()",
    )
    yield HIGHEST_STEP, f"({finished}) - 1 or {highest} > {step} or {step}"
    yield RETRIED_AT, f"{remembered(RETRIED_AT)} > {ROSE_AT} or {STARTED} > {ROSE_AT}"
    # A target that went silent while it had ranks is their run's affair.
    yield (
        EMPTY_TARGETS,
        f"group by ({_TARGET}, workload${{keepLabels}}) ({_EXPECTED})\n"
        f"unless on ({_TARGET}) {HOSTS}\n"
        f"unless on ({_TARGET}) (last_over_time({HOSTS}[1h])"
        f" and on ({RUN}, {MACHINE}) {SILENT_HOSTS})",
    )
    empty = f'group by ({WORKLOAD}) ({EMPTY_TARGETS}{{pod!=""}})'
    yield (
        EMPTY_SINCE,
        f"time() * group by ({WORKLOAD}) ({_EXPECTED} and on ({_TARGET}) {HOSTS})\n"
        f"or (last_over_time({EMPTY_SINCE}[${{restartSeconds}}s]) and {empty}) or time() * {empty}",
    )
