"""Waits for other ranks: those for a rank that is late, and those that even that rank has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, median

from otel_train.core import formats
from otel_train.core.budget import WAIT_PARTS
from otel_train.incidents import words
from otel_train.incidents.finding import Finding, numbers, subject, verb
from otel_train.incidents.run_state import RunState
from otel_train.incidents.speed.budget import Budget
from otel_train.incidents.speed.imbalance import Cause
from otel_train.incidents.speed.pricing import WORTH_NAMING, priced

# What holds the ranks up on each axis, and what to do about it.
_AXES = {
    "dp": (
        "Data-parallel collectives",
        "Give each rank more work for each reduction, with a larger micro-batch or with gradient "
        "accumulation. Under FSDP, reduce in bf16, or shard within each node and replicate across.",
    ),
    "tp": (
        "Tensor-parallel collectives",
        "Use a smaller tensor-parallel size, or overlap its collectives with the matmuls.",
    ),
    "cp": (
        "Context-parallel collectives",
        "Use a smaller context-parallel size, so that each rank has more of the attention.",
    ),
    "ep": (
        "Expert-parallel collectives",
        "Use a smaller expert-parallel size, overlap the dispatch, and balance the router.",
    ),
    "other": (
        "Collectives whose axis is not known",
        "Run barriers and reductions of metrics less often, and give each rank more work between "
        "the other collectives.",
    ),
}
# Its figure is that of a batch, and the largest of a step is said to be some times the mean.
_UNEVEN = {
    "tokens": (
        "uneven_tokens",
        "Ranks get uneven numbers of tokens. A step's largest batch has {:.1f} times the mean",
        "Make batches by their number of tokens, or pack the sequences.",
    ),
    "document_tokens": (
        "uneven_documents",
        "Ranks get documents of uneven lengths, and attention takes longer over long ones. Those "
        "of a step's worst batch are {:.1f} times as long as the mean",
        "Balance each step's batches by the sum of their documents' squared lengths.",
    ),
}


def shared(budget: Budget, run: RunState) -> Iterator[Finding]:
    """What even the latest rank waits is no one rank's doing."""
    if run.is_one_process:
        yield from _without_peers(budget)
        return
    doubt = None
    if run.missing:
        doubt = f"They may wait for {words.ranks(run.missing)}, of which nothing is known."
    elif budget.imbalance is None:
        doubt = "Their steps cannot be compared one by one, so they may be late by turns."
    for axis, part in WAIT_PARTS.items():
        seconds = budget.parts.get(part, 0.0)
        if budget.imbalance is None:
            seconds = min(seconds, *(pace.parts.get(part, 0.0) for pace in budget.paces))
        if seconds / budget.step_seconds >= WORTH_NAMING:
            finding = _on_axis(axis, seconds, budget, is_sure=doubt is None)
            yield replace(finding, details=(doubt,)) if doubt else finding


def _without_peers(budget: Budget) -> Iterator[Finding]:
    if (share := budget.share(*WAIT_PARTS.values())) >= WORTH_NAMING:
        seconds = formats.duration(share * budget.step_seconds)
        sentence = f"Collectives take {seconds} of a step, although the job has one process."
        yield priced("waiting", share, sentence, "Leave out DDP or FSDP when the world size is 1.")


def _on_axis(axis: str, seconds: float, budget: Budget, *, is_sure: bool) -> Finding:
    share, amount = seconds / budget.step_seconds, f"{formats.duration(seconds)} of a step"
    reductions = fmean(pace.profile.reductions / pace.steps for pace in budget.paces)
    if axis == "dp" and reductions >= 1.5:
        sentence = (
            f"DDP all-reduces the gradients {words.times(round(reductions))} in a step, once for "
            f"each micro-batch. That holds the ranks up for {amount}."
        )
        advice = "Run every micro-batch but the last under model.no_sync()."
        return priced("no_sync", share * (1 - 1 / reductions), sentence, advice)
    if axis == "pp":
        sentence = f"The pipeline's bubble leaves even the busiest stage idle for {amount}."
        advice = "Use more micro-batches in a step, or an interleaved or zero-bubble schedule."
        return priced("pipeline_bubble", share, sentence, advice)
    what, advice = _AXES[axis]
    if is_sure and len({pace.rank.host for pace in budget.paces}) > 1:
        advice += " If they cross nodes, check that they use the fastest network there is."
    return priced("waiting", share, f"{what} hold the ranks up for {amount}.", advice)


def lateness(budget: Budget, run: RunState) -> Iterator[Finding]:
    """Collections and data have findings of their own."""
    for name, cause in (budget.imbalance.causes if budget.imbalance else {}).items():
        if (saving := cause.seconds / budget.step_seconds) < WORTH_NAMING and name != "worker":
            continue
        amount = f"{formats.duration(cause.seconds)} of a step"
        if name in _UNEVEN:
            kind, sentence, advice = _UNEVEN[name]
            sentence = f"{sentence.format(cause.ratio)}, and waiting for it takes {amount}."
            yield priced(kind, saving, sentence, advice, ranks=_numbers(cause))
        elif name == "stage":
            yield _heavy_stage(cause, saving, budget)
        elif name == "worker":
            yield _bad_worker(cause, saving, budget, run)
        elif name == "unexplained":
            sentence = (
                f"Ranks are late by turns, and waiting for the latest takes {amount}. No one rank "
                "is slow, and neither the batches nor Python's collector account for it."
            )
            yield priced("moving_pauses", saving, sentence)


def _numbers(cause: Cause) -> tuple[int, ...]:
    return numbers([pace.rank for pace in cause.paces])


def _heavy_stage(cause: Cause, saving: float, budget: Budget) -> Finding:
    stage = cause.paces[0].stage
    own = median(pace.busy or 0.0 for pace in cause.paces)
    usual = median(pace.busy or 0.0 for pace in budget.paces if pace.stage != stage)
    sentence = (
        f"Pipeline stage {stage} ({words.ranks(_numbers(cause))}) is overloaded. It is busy for "
        f"{formats.duration(own)} of each step, against {formats.duration(usual)} in the other "
        "stages."
    )
    advice = "Move layers from that stage to the others."
    return priced("pipeline_stage", saving, sentence, advice, ranks=_numbers(cause))


def _bad_worker(cause: Cause, saving: float, budget: Budget, run: RunState) -> Finding:
    worst, ranks = cause.paces[0], [pace.rank for pace in cause.paces]
    slow = set(cause.paces)
    peers = [p for p in budget.paces if p.stage == worst.stage and p not in slow] or [worst]
    lags = {
        part: seconds - median(peer.parts.get(part, 0.0) for peer in peers)
        for part, seconds in worst.parts.items()
    }
    part = max(lags.keys() - WAIT_PARTS.values(), key=lags.__getitem__)
    how = verb(ranks, "is slow: it is busy", "are slow: they are busy")
    sentence = (
        f"{subject(ranks, run)} {how} {formats.duration(cause.seconds)} longer than "
        f"{verb(ranks, 'its', 'their')} peers in each step of {formats.duration(worst.seconds)}."
    )
    details = (f"The largest difference is in {words.PARTS[part]}.",)
    return priced(
        "straggler", saving, sentence, ranks=numbers(ranks), origin=worst.rank, details=details
    )
