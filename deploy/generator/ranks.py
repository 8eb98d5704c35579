"""The rules that find each rank's newest process, and count those."""

from __future__ import annotations

from deploy.generator.promql import (
    ENDING,
    MACHINE,
    NOT_RUNNING,
    PROCESS,
    REPLACED,
    RUN,
    RUNNING,
    WITNESSES,
    Rules,
    series,
)
from deploy.generator.sweeps import large_runs
from otel_train.core import rollups
from otel_train.core.rollups import CURRENT, INFO, RANKS

HOSTS = "host:train_ranks:count"
COMPLETE = "run:train_ranks:complete"


def rules() -> Rules:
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
