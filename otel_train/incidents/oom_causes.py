"""Works out from an OOM's evidence what filled the memory, and what to change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from otel_train.core.memory import GRAPH_POOLS, size
from otel_train.incidents import words

# Memory that is wasted or taken is blamed only if it is this share of the device.
_LARGE_SHARE = 0.1
# What a rank's own CUDA context and NCCL's buffers may take outside torch's allocator.
_OWN_OVERHEAD = 2**30
_PLACES = {
    "forward": "in forward",
    "backward": "in backward",
    "optimizer": "in the optimizer's step",
    "eval": "in eval",
    "data": "while loading data",
    "startup": "during start-up",
}
LEAK_ADVICE = (
    "Look for tensors that are kept from step to step, as in a list of losses or outputs. "
    "Keep .item() or .detach().cpu() of them."
)
_ADVICE = {
    "activations": "Try activation checkpointing or a smaller micro-batch.",
    "eval": "Try a smaller batch for eval, and keep its results on the host.",
    "optimizer": "Try sharding it with FSDP or ZeRO, an 8-bit optimizer, or fused=True, which "
    "needs no temporary copies.",
    "weights": "Try sharding them with FSDP, a narrower dtype, or training adapters only.",
    "other": "Look for large tensors that the script keeps on the device, such as a second model.",
    "leak": LEAK_ADVICE,
    "fragmentation": "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or fewer batch shapes.",
    "cache": "Call torch.cuda.empty_cache() before that line, or run that line earlier.",
    GRAPH_POOLS: "Try fewer graphs, one pool for them all, or a smaller micro-batch. Or delete the "
    "graphs before other large work, such as an eval.",
    "another process": "Look for it with nvidia-smi, and check that each rank has a GPU to itself.",
    "limit": "Raise the share that torch.cuda.set_per_process_memory_fraction allows.",
    "one tensor": "Check the shape that is computed at that line.",
    "host": "Try fewer DataLoader workers or smaller batches, or give the job more memory.",
}


class Verdict(NamedTuple):
    cause: str
    figures: str  # the sentence that shows it
    advice: str


def _count(values: Any, name: str) -> float:
    """0 for what a damaged or older log does not have."""
    value = values.get(name) if isinstance(values, Mapping) else None
    return value if isinstance(value, int | float) and 0 < value < 2**63 else 0


def request(evidence: Mapping[str, Any]) -> str | None:
    """What the rank did, as it follows the rank's name."""
    if "phase" not in evidence and "requested_bytes" not in evidence:
        return None
    asked, memory = _count(evidence, "requested_bytes"), evidence.get("memory")
    what = f"asked for {size(asked)}" if asked else "asked for memory"
    if memory == "host":
        what = f"{what} of host memory" if asked else "asked for host memory"
    phase, shape = str(evidence.get("phase")), evidence.get("batch_shape")
    what = " ".join(filter(None, [what, _PLACES.get(phase)]))
    if phase == "optimizer" or not isinstance(shape, list) or {*map(type, shape)} != {int}:
        return what
    sizes = words.shape(shape)
    if evidence.get("is_largest_batch"):
        return f"{what}, on the largest batch so far ({sizes})"
    return f"{what}, on a batch of {sizes}"


def verdict(evidence: Mapping[str, Any]) -> Verdict | None:
    if evidence.get("memory") == "host":
        return _on_host(evidence)
    if not _count(evidence, "capacity_bytes") or "part_bytes" not in evidence:
        return None
    cause, figures = _out_of_reach(evidence) or _wasted(evidence) or _in_use(evidence)
    advice = "eval" if cause == "activations" and evidence.get("phase") == "eval" else cause
    return Verdict(cause, figures, _ADVICE[advice])


def _share(evidence: Mapping[str, Any], count: float) -> str:
    return f"{size(count)} of {size(_count(evidence, 'capacity_bytes'))}"


def _out_of_reach(evidence: Mapping[str, Any]) -> tuple[str, str] | None:
    asked, allowed = _count(evidence, "requested_bytes"), _count(evidence, "allowed_bytes")
    if asked > (capacity := _count(evidence, "capacity_bytes")):
        return "one tensor", f"That one tensor is larger than the device's {size(capacity)}."
    if allowed and asked <= _count(evidence, "free_bytes"):
        return "limit", f"The process may use only {_share(evidence, allowed)}."
    return None


def _wasted(evidence: Mapping[str, Any]) -> tuple[str, str] | None:
    """The largest amount without which the request would have fitted."""
    capacity, free = _count(evidence, "capacity_bytes"), _count(evidence, "free_bytes")
    cache, grown = _count(evidence["part_bytes"], "cache"), _count(evidence, "grown_bytes")
    outside = (
        capacity - free - _count(evidence, "reserved_bytes") if "free_bytes" in evidence else 0
    )
    pools = _count(evidence["part_bytes"], GRAPH_POOLS)
    amounts = {"another process": outside - _OWN_OVERHEAD, "leak": grown, GRAPH_POOLS: pools}
    # torch empties its cache before it gives up. Another library's request cannot make it do so.
    amounts["cache" if evidence.get("outside_allocator") else "fragmentation"] = cache
    cause = max(amounts, key=amounts.__getitem__)
    shortfall = _count(evidence, "requested_bytes") - free
    if amounts[cause] < max(_LARGE_SHARE * capacity, shortfall):
        return None
    return cause, {
        "another process": "Another process, or a library that allocates outside torch, held "
        f"{_share(evidence, outside)}.",
        "fragmentation": f"The memory was fragmented: {_share(evidence, cache)} was free in "
        "torch's cache, but in pieces that were too small.",
        "cache": f"torch's cache held {_share(evidence, cache)} unused, which this request, from "
        "outside torch's allocator, could not draw on.",
        GRAPH_POOLS: f"The private pools of CUDA graphs held {_share(evidence, pools)}, which "
        "nothing outside those graphs can use.",
        "leak": f"Memory leaked: {_share(evidence, grown)} had piled up from step to step.",
    }[cause]


def _in_use(evidence: Mapping[str, Any]) -> tuple[str, str]:
    parts, phase = evidence["part_bytes"], evidence.get("phase")
    names = ("activations", "optimizer", "other", GRAPH_POOLS)
    held = {name: _count(parts, name) for name in names}
    held["weights"] = _count(parts, "parameters") + _count(parts, "gradients")
    # What was asked for would have gone to the part that this phase fills.
    needs, asked = dict(held), _count(evidence, "requested_bytes")
    if phase in ("forward", "backward", "eval"):
        needs["activations"] += asked
    cause = "optimizer" if phase == "optimizer" else max(needs, key=needs.__getitem__)
    subject = {
        "activations": "Activations",
        "optimizer": "The optimizer's state",
        "weights": "Parameters and gradients",
        "other": "Tensors that are not the model's or the optimizer's",
        GRAPH_POOLS: "The private pools of CUDA graphs",
    }[cause]
    beside = ""
    if cause == "optimizer":
        beside = f", beside {size(held['weights'])} of parameters and gradients"
    return cause, f"{subject} held {_share(evidence, held[cause])}{beside}."


def _on_host(evidence: Mapping[str, Any]) -> Verdict:
    parts = evidence.get("part_bytes")
    model = sum(_count(parts, name) for name in ("parameters", "gradients", "optimizer"))
    resident = _count(evidence, "resident_bytes")
    figures = [f"The process held {size(resident)}."] if resident else []
    figures += [f"The model and its optimizer took {size(model)}."] if model else []
    return Verdict("host", " ".join(figures), _ADVICE["host"])
