"""The rules for layer statistics. They join only figures that were measured at the same step."""

from __future__ import annotations

from deploy.generator.promql import RUN, RUNNING, WHO, Rules, running, series
from deploy.generator.ranks import COMPLETE
from deploy.generator.sweeps import Swept

NORMS = {
    "layer_grad_squares": "run:train_layer_grad_norm:merged",
    "layer_weight_squares": "run:train_layer_weight_norm:merged",
}
# The ranks that a majority of their replicas outvotes. With no majority, it has no `rank`.
DRIFTED = "rank:train_weight_checksum:drifted"
# The running ranks of each stage whose figures are all of one step.
_IN_STEP = "run:train_layer_ranks:count"


def rules() -> Rules:
    stage, step = f"{RUN}, pp_rank", running(series("layers_step"))
    in_step = f"min by ({stage}) ({step}) == max by ({stage}) ({step})"
    yield Swept(_IN_STEP, f"count by ({stage}) ({RUNNING}) and {in_step}")
    for field, name in NORMS.items():
        shares = f"by ({stage}, layer) ({running(series(field), 'layer')})"
        is_whole = f"count {shares} == on ({stage}) group_left () {_IN_STEP}"
        yield Swept(name, f"sqrt(sum {shares} and {is_whole})\nand on ({RUN}) {COMPLETE}")
    yield Swept(DRIFTED, _drifted(step))


def _drifted(step: str) -> str:
    # `count_values` turns a value into a label, on which series can then be matched.
    stepped = (
        f"{series('weight_checksum')} * ignoring (replica_group, at_step) group_left (at_step)"
        f' count_values without () ("at_step", {step})'
    )
    votes = f'count_values without () ("weights_sum", {stepped})'
    group = f"{RUN}, replica_group, at_step"
    alike = f"count by ({group}, weights_sum) ({votes})"
    majority = f"(2 * {alike} > on ({group}) group_left () count by ({group}) ({votes}))"
    outvoted = f"{votes} and on ({group}) {majority} unless on ({group}, weights_sum) {majority}"
    return (
        f"group by ({RUN}, {WHO}) ({outvoted})\n"
        f"or on ({RUN}) group by ({RUN}) (count by ({group}) ({alike}) > 1)"
    )
