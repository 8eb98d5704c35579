"""Finds the mixture-of-experts layer that a product belongs to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from otel_train.probe.analysis.flops.lineage import tensors_among
from otel_train.probe.analysis.flops.tallies import Routed
from otel_train.probe.compat import private, stack

_TOP_K = ("top_k", "topk", "num_experts_per_tok", "moe_router_topk")


class Expert(NamedTuple):
    """Where a module that holds experts' weights lies."""

    layer: nn.Module  # which routes the tokens
    siblings: int  # how many modules like it share them, itself included


def is_routed(name: str) -> bool:
    return "experts" in name and "shared" not in name


def top_k(modules: Sequence[nn.Module]) -> int | None:
    """How many experts a token meets, from the first of the modules that says."""
    for module in modules:
        for holder in (module, *module.children(), vars(module).get("config")):
            for name in _TOP_K:
                # A config's own top_k is the sampling one.
                is_sampling = name == "top_k" and not isinstance(holder, nn.Module)
                if not is_sampling and type(k := getattr(holder, name, None)) is int:
                    return k
    return None


def find_experts(model: nn.Module) -> Iterator[tuple[int, Expert]]:
    """By the id of each module."""
    for name, child in model.named_children():
        yield from _below(child, Expert(model, 1)) if is_routed(name) else find_experts(child)


def _below(module: nn.Module, expert: Expert) -> Iterator[tuple[int, Expert]]:
    yield id(module), expert
    children = list(module.children())
    if isinstance(module, nn.ModuleList | nn.ModuleDict) and expert.siblings == 1:
        expert = expert._replace(siblings=len(children))
    for child in children:
        yield from _below(child, expert)


def routed_cost(expert: Expert, weight: Tensor, shards: int | None) -> Routed | None:
    """For a product with this weight, which is running now."""
    given = tensors_among(stack.call_arguments(expert.layer))
    states = next((t for t in given if t.is_floating_point() and t.dim() > 1), None)
    if states is None or (k := top_k([expert.layer])) is None:
        return None
    stacked = private.base_of(weight)
    # A loop over a stack of matrices runs a product for each.
    products = expert.siblings * (len(stacked) if weight.dim() == 2 < stacked.dim() else 1)
    flops = 2 * k * weight.size(-2) * weight.size(-1) / products
    return Routed(flops, states.numel() // states.size(-1), shards)
