"""Works out from an OOM's evidence what filled the memory, and what to change."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from otel_train.core import formats
from otel_train.core.evidence import Oom
from otel_train.core.memory import GRAPH_POOLS, size
from otel_train.core.stacks import Frame
from otel_train.incidents import words

# Memory that is wasted or taken is blamed only if it is this share of the device.
_LARGE_SHARE = 0.1
# On the host, growth is blamed if it is this share of the process's memory.
_GROWN_SHARE = 0.25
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
HOST_LEAK_ADVICE = (
    "Look for what the loop keeps from each step. A loss that is added to a total or a list keeps "
    "its autograd graph, so use .item() or .detach()."
)
EVAL_GRADIENTS_ADVICE = "Run the eval under torch.no_grad() or torch.inference_mode()."
_IF_NEEDED = "If the steps need all of it, try a smaller micro-batch."
_ADVICE = {
    "activations": "Try activation checkpointing or a smaller micro-batch.",
    "eval": "Try a smaller batch for eval, and keep its results on the host.",
    "optimizer": "Try sharding it with FSDP or ZeRO, an 8-bit optimizer, or fused=True, which "
    "needs no temporary copies.",
    "weights": "Try sharding them with FSDP, a narrower dtype, or training adapters only.",
    "other": "Look for large tensors that the script keeps on the device, such as a second model.",
    "leak": LEAK_ADVICE,
    "eval with gradients": EVAL_GRADIENTS_ADVICE,
    "kept graphs": "If they are an eval, run it under torch.no_grad(). If they are micro-batches, "
    "call backward after each one, and do not add up their losses first.",
    "held from the start": "Load a checkpoint with map_location='cpu', and delete it once it has "
    "been used.",
    "fragmentation": "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or fewer batch shapes.",
    "cache": "Call torch.cuda.empty_cache() before that line, or run that line earlier.",
    GRAPH_POOLS: "Try fewer graphs, one pool for them all, or a smaller micro-batch. Or delete the "
    "graphs before other large work, such as an eval.",
    "another process": "Look for it with nvidia-smi, and give each process a GPU to itself.",
    "limit": "Raise the share that torch.cuda.set_per_process_memory_fraction allows.",
    "one tensor": "Check the shape that is computed at that line.",
    "host leak": HOST_LEAK_ADVICE,
    "after the forward": "Compute that in chunks, on fewer rows, or with a fused loss.",
    "host": "Try fewer DataLoader workers or smaller batches, or give the job more memory.",
}


class OomCause(NamedTuple):
    """What filled the memory."""

    name: str  # as docs/memory.md has it
    figures: str  # the sentence that shows it
    advice: str


def request(oom: Oom) -> str | None:
    """What the rank did, as it follows the rank's name."""
    if oom.phase is None and oom.requested_bytes is None:
        return None
    asked = oom.requested_bytes
    what = f"asked for {size(asked)}" if asked else "asked for memory"
    if oom.memory == "host":
        what = f"{what} of host memory" if asked else "asked for host memory"
    if oom.phase in _PLACES:
        what += f" {_PLACES[oom.phase]}"
    if oom.phase == "optimizer" or not oom.batch_shape:
        return what
    sizes = words.shape(oom.batch_shape)
    if oom.is_largest_batch:
        return f"{what}, on the largest batch so far ({sizes})"
    return f"{what}, on a batch of {sizes}"


def cause_of(oom: Oom, place: Frame | None = None) -> OomCause | None:
    parts = Counter(oom.part_bytes)
    if oom.memory == "host":
        return _on_host(oom, parts)
    if not oom.capacity_bytes or oom.part_bytes is None:
        return None
    name, figures = _out_of_reach(oom) or _wasted(oom, parts) or _in_use(oom, parts)
    forward = parts["activations"] - oom.after_forward_bytes
    later = oom.after_forward_bytes + (oom.requested_bytes or 0)
    if name == "activations" and oom.after_forward_bytes and later > forward:
        name, where = "after the forward", f", up to {place}," if place else ""
        figures = (
            f"The code after the model's forward{where} held "
            f"{_share(oom, oom.after_forward_bytes)}, beside the forward's {size(forward)}."
        )
    advice = "eval" if name == "activations" and oom.phase == "eval" else name
    if name == "held from the start" and parts["activations"] > oom.early_bytes:
        return OomCause(name, figures, f"{_ADVICE[name]} {_IF_NEEDED}")
    return OomCause(name, figures, _ADVICE[advice])


def _share(oom: Oom, count: float) -> str:
    return f"{size(count)} of {size(oom.capacity_bytes or 0)}"


def _out_of_reach(oom: Oom) -> tuple[str, str] | None:
    asked, allowed = oom.requested_bytes or 0, oom.allowed_bytes or 0
    if asked > (capacity := oom.capacity_bytes or 0):
        return "one tensor", f"That one tensor is larger than the device's {size(capacity)}."
    if allowed and asked <= (oom.free_bytes or 0):
        return "limit", f"The process may use only {_share(oom, allowed)}."
    return None


def _wasted(oom: Oom, parts: Counter[str]) -> tuple[str, str] | None:
    """The largest amount without which the request would have fitted."""
    capacity, free = oom.capacity_bytes or 0, oom.free_bytes or 0
    cache, grown = parts["cache"], oom.grown_bytes
    outside = 0 if oom.free_bytes is None else capacity - free - (oom.reserved_bytes or 0)
    pools = parts[GRAPH_POOLS]
    amounts = {"another process": outside - _OWN_OVERHEAD, "leak": grown, GRAPH_POOLS: pools}
    amounts["held from the start"] = oom.early_bytes
    if forwards := oom.open_forwards:
        needless = "eval with gradients" if oom.is_eval_with_gradients else "kept graphs"
        amounts[needless] = parts["activations"]
    # torch empties its cache before it gives up. Another library's request cannot make it do so.
    amounts["cache" if oom.outside_allocator else "fragmentation"] = cache
    cause = max(amounts, key=amounts.__getitem__)
    shortfall = (oom.requested_bytes or 0) - free
    if amounts[cause] < max(_LARGE_SHARE * capacity, shortfall):
        return None
    held = _share(oom, amounts[cause])
    return cause, {
        "eval with gradients": "The model was in eval mode with gradients still on, so the "
        f"activations of {formats.count(forwards or 0, 'forward')} held {held}.",
        "kept graphs": f"{forwards or 0:,} forwards had run with gradients on and no backward, "
        f"and their activations held {held}.",
        "held from the start": f"{held} was already taken before the first forward, by tensors "
        "that are not the model's or the optimizer's, such as a checkpoint that was loaded onto "
        "the device, a second model or a data set.",
        "another process": "Another process, or a library that allocates outside torch, held "
        f"{_share(oom, outside)}.",
        "fragmentation": f"The memory was fragmented: {_share(oom, cache)} was free in "
        "torch's cache, but in pieces that were too small.",
        "cache": f"torch's cache held {_share(oom, cache)} unused, which this request, from "
        "outside torch's allocator, could not draw on.",
        GRAPH_POOLS: f"The private pools of CUDA graphs held {_share(oom, pools)}, which "
        "nothing outside those graphs can use.",
        "leak": f"Memory leaked: {_share(oom, grown)} had piled up from step to step.",
    }[cause]


def _in_use(oom: Oom, parts: Counter[str]) -> tuple[str, str]:
    phase = oom.phase
    names = ("activations", "optimizer", "other", GRAPH_POOLS)
    held = {name: parts[name] for name in names}
    held["weights"] = parts["parameters"] + parts["gradients"]
    # What was asked for would have gone to the part that this phase fills.
    needs, asked = dict(held), oom.requested_bytes or 0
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
    return cause, f"{subject} held {_share(oom, held[cause])}{beside}."


def _on_host(oom: Oom, parts: Counter[str]) -> OomCause:
    model = sum(parts[name] for name in ("parameters", "gradients", "optimizer"))
    resident = oom.resident_bytes or 0
    figures = [f"The process held {size(resident)}."] if resident else []
    figures += [f"The model and its optimizer took {size(model)}."] if model else []
    if resident and oom.grown_bytes > _GROWN_SHARE * resident:
        grown = f"Its memory had grown by {size(oom.grown_bytes)} from step to step."
        return OomCause("host", " ".join([*figures, grown]), _ADVICE["host leak"])
    return OomCause("host", " ".join(figures), _ADVICE["host"])
