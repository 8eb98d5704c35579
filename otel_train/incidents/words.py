"""Phrases that the incidents' summaries and the account share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from otel_train.core import formats
from otel_train.core.compiles import CompileNote
from otel_train.core.evidence import SlowStep
from otel_train.core.stacks import SampledLine

_RANGES_NAMED = 6
_NEARLY_ALL = 0.95

PHASES = {
    "startup": "start-up",
    "data": "data loading",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "other": "the rest of the loop",
    "eval": "eval",
    "generate": "generation",
    "checkpoint": "a checkpoint",
}
# The parts of a budget, in a sentence.
PARTS = {
    "ideal": "the forward and backward",
    "compute": "the forward and backward",
    "recomputation": "recomputation",
    "optimizer": "the optimizer",
    "data": "data loading",
    "other": "the rest of the loop",
    "starved": "the GPU's wait for the host",
    "imbalance": "the wait for ranks that are late",
    "wait_dp": "the wait for data-parallel collectives",
    "wait_tp": "the wait for tensor-parallel collectives",
    "wait_pp": "the pipeline's bubble",
    "wait_cp": "the wait for context-parallel collectives",
    "wait_ep": "the wait for expert-parallel collectives",
    "wait_other": "the wait for other ranks",
}
# For the causes of a slow step. Most also show in a run's speed. A cause has none unless there is
# a setting or a call to name.
REMEDIES = {
    "data": "Load the batches in more DataLoader workers (num_workers=), or do the slow work "
    "before training.",
    "compile": "Pad batches to a few fixed shapes, or pass dynamic=True to torch.compile. "
    "TORCH_LOGS=recompiles gives every reason.",
    "gc": "Call gc.freeze() after start-up, or call gc.disable() and then gc.collect() at "
    "fixed step numbers.",
    "allocator": "Leave more memory free, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
}


def line(sampled: SampledLine) -> str:
    where = " of a DataLoader worker" if sampled.in_worker else ""
    return f"{sampled.frame}{where}"


def compiled(event: CompileNote) -> str:
    verb = "recompiled" if event.is_recompile else "compiled"
    because = f" because {event.trigger}" if event.trigger else ""
    return f"torch {verb} {event.place or 'a function'}{because}"


def slow_step(step: int | None, slow: SlowStep) -> str:
    seconds, usual = formats.duration(slow.step_seconds), formats.duration(slow.usual_seconds)
    number, took = formats.whole(step), f"took {seconds} instead of {usual}"
    return f"From step {number} on, a step {took}" if slow.is_lasting else f"Step {number} {took}"


def ranks(numbers: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-36 and 38-1023"."""
    ordered = sorted(numbers)
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    runs: list[list[int]] = []
    for number in ordered:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts: list[str] = []
    for run in runs[:_RANGES_NAMED]:
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"ranks {formats.listed(parts, sum(map(len, runs[_RANGES_NAMED:])))}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def uncapitalised(text: str) -> str:
    return text[:1].lower() + text[1:]


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def shape(batch: Sequence[int]) -> str:
    return " x ".join(f"{size:,}" for size in batch) if len(batch) > 1 else f"{batch[0]:,} rows"


def lines(sampled: Sequence[SampledLine]) -> str:
    if sampled[0].share >= _NEARLY_ALL:
        return f"Nearly all of that time is in {line(sampled[0])}."
    parts = [f"{one.share:.0%} is in {line(one)}" for one in sampled]
    return f"Of that time, {formats.listed(parts)}."
