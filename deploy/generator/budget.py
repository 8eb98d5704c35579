"""The rules for the budget of a mean step: of each witness, of each stage, and of the run."""

from __future__ import annotations

from deploy.generator.clocks import STARTED
from deploy.generator.promql import RUN, WITNESSES, Rules, labelled, running, series
from deploy.generator.ranks import COMPLETE
from otel_train.aggregate.window import WINDOW_SECONDS
from otel_train.core.rollups import CURRENT

# Seconds of a mean step, by `part`. A part that took no time is absent.
OF_RANK = "rank:train_step_part_seconds:mean"
OF_STAGE = "stage:train_step_part_seconds:mean"
OF_RUN = "run:train_step_part_seconds:mean"
_SPENT = "rank:train_step_part_seconds:increase"
_COUNTED = "stage:train_ranks:with_budget"
_STAGE = f"{RUN}, pp_rank"
# The span of a rank's own mean step time, so that both describe the same steps.
_SPAN = round(WINDOW_SECONDS)


def rules() -> Rules:
    yield from _of_ranks()
    # A rank that lacks a part has that time in another, so every part is divided by all ranks.
    yield _COUNTED, f"count by ({_STAGE}) (group without (part) ({OF_RANK}))"
    yield (
        OF_STAGE,
        f"sum by ({_STAGE}, part) ({OF_RANK}) / on ({_STAGE}) group_left () {_COUNTED}",
    )
    yield OF_RUN, _of_run()


def _totals(offset: str = "") -> str:
    """The three counters as one, by `part`."""
    work, waits, starved = (
        series(field) + WITNESSES + offset
        for field in ("part_seconds", "wait_seconds", "starved_seconds")
    )
    named = f'sum without (axis) (label_replace({waits}, "part", "wait_$1", "axis", "(.*)"))'
    return f"({work}\n  or {named}\n  or {labelled(starved, 'part', 'starved')})"


def _of_ranks() -> Rules:
    start, earlier = series("start_time") + WITNESSES, f" offset {_SPAN}s"
    same = f"{start} == {start}{earlier}"
    young = f"{start} and on ({RUN}) {STARTED} > time() - {2 * _SPAN}"
    # `increase` misses a part's first sample, and extrapolates each part by another factor.
    before = f"-({_totals(earlier)} and ignoring (part) {same})"
    rise = f"sum without (sample) ({_totals()}\nor {labelled(before, 'sample', 'earlier')})"
    yield _SPENT, f"{rise} > 0\nand ignoring (part) ({same} or {young})"
    # The count of steps is no divisor, since it includes those that were not timed.
    scale = f"{series('step_seconds')}{WITNESSES} / sum without (part) ({_SPENT})"
    # Like the step time, the budget stays until another step ends.
    kept = f"{OF_RANK} and ignoring (part) {same}"
    fresh = f"{_SPENT} * ignoring (part) group_left () ({scale})"
    yield OF_RANK, running(f"({fresh}\nor ignoring (part) ({kept}))", "part")


def _of_run() -> str:
    # Every rank has FLOPs, so those of some ranks would pass for a lower MFU.
    partly = f'sum by ({RUN}) ({_COUNTED}) > count by ({RUN}) ({OF_RANK}{{part="ideal"}})'
    unsure = f'({OF_STAGE}{{part="ideal"}} and on ({RUN}) {partly})'
    moved = labelled(labelled(unsure, "part", "compute"), "was", "ideal")
    left_out = f"{CURRENT}{WITNESSES} unless on ({_STAGE}) {_COUNTED}"
    return (
        f"sum by ({RUN}, part) ({OF_STAGE} unless {unsure}\n  or {moved})\n"
        f"/ on ({RUN}) group_left () count by ({RUN}) ({_COUNTED})\n"
        f"and on ({RUN}) {COMPLETE} unless on ({RUN}) ({left_out})"
    )
