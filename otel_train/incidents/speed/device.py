"""Work that the device could be spared: recomputation, fp32, padding and a slow optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean

from otel_train.core import formats, peaks
from otel_train.incidents.finding import Finding
from otel_train.incidents.run_state import RunState
from otel_train.incidents.speed.budget import Budget
from otel_train.incidents.speed.pricing import WORTH_NAMING, priced

_MODEL = ("ideal", "compute", "recomputation")
# Below this share of the device's memory, there is room for more activations.
_ROOMY = 0.7


def find(budget: Budget, run: RunState) -> Iterator[Finding]:
    for check in (_recomputation, _fp32, _padding, _optimizer):
        yield from check(budget)


def _recomputation(budget: Budget) -> Iterator[Finding]:
    if (share := budget.share("recomputation")) < WORTH_NAMING:
        return
    seconds = formats.duration(budget.parts["recomputation"])
    sentence = f"Activation checkpointing runs forwards again for {seconds} of a step."
    snapshots = [pace.rank.snapshot for pace in budget.paces]
    used = [(s.peak_allocated_bytes or 0) / s.capacity_bytes for s in snapshots if s.capacity_bytes]
    advice = "If the memory allows it, checkpoint fewer layers, or use selective checkpointing."
    if len(used) == len(snapshots) and 0 < max(used) < _ROOMY:
        advice = (
            f"Only {max(used):.0%} of the GPU's memory is ever in use, so checkpoint fewer layers."
        )
    yield priced("recomputation", share, sentence, advice)


def _fp32(budget: Budget) -> Iterator[Finding]:
    """The products take at least their FLOPs at the peak, and at most all of the model's time."""
    info = budget.paces[0].rank.snapshot.info
    device = info.get("device", "")
    if info.get("dtype") != "float32" or not (peak := peaks.peak_flops(device, "float32")):
        return
    fast = {name: peaks.peak_flops(device, name) or 0.0 for name in ("bfloat16", "float16", "tf32")}
    dtype = "bfloat16" if fast["bfloat16"] else "float16"
    flops = fmean(pace.profile.flops / pace.steps for pace in budget.paces)
    model, gain = budget.share(*_MODEL), 1 - peak / max(fast[dtype], peak)
    if min(flops / peak / budget.step_seconds, model) * gain < WORTH_NAMING:
        return
    sentence = (
        f"The matmuls run in fp32, which leaves the tensor cores of the {device} idle. Its peak "
        f"in {dtype} is {fast[dtype] / peak:.0f} times as high."
    )
    advice = f'Run the forward under torch.autocast("cuda", torch.{dtype})'
    if fast["tf32"] > peak:
        advice += ', or allow TF32 with torch.set_float32_matmul_precision("high")'
    yield priced("fp32", model * gain, sentence, f"{advice}. That changes the results slightly.")


def _padding(budget: Budget) -> Iterator[Finding]:
    # Only a pipeline's first stage may see the mask.
    masked = [pace.profile for pace in budget.paces if pace.profile.padding_tokens]
    share = sum(p.padding_tokens for p in masked) / (sum(p.tokens for p in masked) or 1)
    if (saving := share * budget.share(*_MODEL)) >= WORTH_NAMING:
        advice = "Pack the sequences, or batch those of similar length together."
        yield priced("padding", saving, f"Padding makes up {share:.0%} of the tokens.", advice)


def _optimizer(budget: Budget) -> Iterator[Finding]:
    """Every job needs one, so the bar is twice as high. A small model's is large on any CPU."""
    if "starved" in budget.parts and (share := budget.share("optimizer")) >= 2 * WORTH_NAMING:
        seconds = formats.duration(budget.parts["optimizer"])
        advice = "Pass fused=True to the optimizer, shard it, or put more tokens in each step."
        yield priced("optimizer", share, f"The optimizer takes {seconds} of a step.", advice)
