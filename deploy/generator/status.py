"""The rule that gives a run its status."""

from __future__ import annotations

from deploy.generator.blame import FAILURES
from deploy.generator.clocks import STARTED
from deploy.generator.ends import FAILED_AT, OPEN_END
from deploy.generator.hangs import CULPRIT, HUNG, PAUSED
from deploy.generator.promql import LAST_STEP, RUN, Rules, status_is
from deploy.generator.ranks import COMPLETE
from otel_train.core import rollups
from otel_train.core.rollups import INFO, RANKS, STATUS, Status, rollup


def rules() -> Rules:
    stopped, finished = (f'{OPEN_END}{{state="{state}"}}' for state in ("stopped", "finished"))
    was_stopped = f"{stopped} unless on ({RUN}) ({FAILED_AT} or {HUNG})"
    never_came = f"{HUNG} and on ({RUN}) {INFO} unless {LAST_STEP} unless {COMPLETE}"
    # The first that holds. Ranks that miss their scrapes while the run steps change nothing.
    conditions = (
        (Status.RANKS_MISSING, f'{FAILURES}{{state="silent"}} unless on ({RUN}) ({was_stopped})'),
        (Status.FAILED, FAILED_AT),
        (Status.RANKS_MISSING, f'{FAILURES}{{state="stopped"}}'),
        (Status.RANKS_MISSING, f"{never_came} unless on ({RUN}) ({CULPRIT} or {finished})"),
        (Status.STALLED, HUNG),
        (Status.STARTING, f'{PAUSED}{{phase="startup"}}'),
        (Status.PAUSED, PAUSED),
        (Status.STEPPING, f'{RANKS}{{state="running"}}'),
        (Status.STOPPED, stopped),
        (Status.FINISHED, finished),
        (Status.VANISHED, STARTED),
    )
    yield (
        STATUS,
        "\nor ".join(f"{code.value} * group by ({RUN}) ({holds})" for code, holds in conditions),
    )
    step, target = rollup("global_step", "max"), rollup("target_steps", "max")
    yield (
        rollups.ETA,
        f"clamp_min({target} - {step}, 0) * {rollup('step_seconds', 'avg')}\n"
        f"and {status_is(Status.STEPPING, Status.PAUSED)}",
    )
