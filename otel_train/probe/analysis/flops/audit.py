"""Checks a count against evidence that does not come from counting."""

from __future__ import annotations

import dis
import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from otel_train.probe.analysis.flops.products import RULES
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.compat import stack

_QUERIES = re.compile(r"w?q(kv)?(_proj|_linear)?|linear_qkv|query(_key_value)?|to_q(kv)?")


def uncharged_matrix(model: nn.Module, nodes: Iterable[Any], used: Collection[int]) -> str | None:
    """A matrix that autograd's graph will give a gradient, and that was not seen to be used."""
    for node in nodes:
        leaf = getattr(node, "variable", None) if node.name().endswith("AccumulateGrad") else None
        if isinstance(leaf, nn.Parameter) and leaf.dim() > 1 and id(leaf) not in used:
            names = (name for name, parameter in model.named_parameters() if parameter is leaf)
            name = next(names, f"a matrix of shape {tuple(leaf.shape)}")
            return f"{name} gets a gradient from an operator that cannot be seen"
    return None


def is_attention(module: nn.Module) -> bool:
    """Whether it must run some product between queries and keys, if it runs at all."""
    is_named = type(module).__name__.endswith("Attention")
    return is_named and any(_QUERIES.fullmatch(name) for name, _ in module.named_children())


def uncharged_head(modules: list[HookedModule], sizes: set[int], tp: int) -> str | None:
    """A linear part of the model that has a gradient, where no product had a matrix of its size.

    So it is with a head whose weight the script hands to a fused loss.
    """
    models = (
        model for hooked in modules if hooked.whole and (model := hooked.module()) is not None
    )
    for name, part in (child for model in models for child in model.named_children()):
        weight: Any = getattr(part, "weight", None) if hasattr(part, "in_features") else None
        is_trained = isinstance(weight, nn.Parameter) and weight.grad is not None
        # One with a single output may well be applied as a product of elements and a sum.
        is_matrix = is_trained and weight.numel() > max(weight.shape, default=1)
        if is_matrix and not {weight.numel(), weight.numel() // tp} & sizes:
            return name
    return None


def caller_multiplies(part: HookedModule) -> bool:
    """Whether the model's forward, called directly, runs products of its own between parts."""
    model = part.model()
    code = getattr(getattr(type(model), "forward", None), "__code__", None)
    if code is None or not any(frame.f_code is code for frame in stack.frames()):
        return False
    if any("@" in op.argrepr or "MATRIX" in op.opname for op in dis.get_instructions(code)):
        return True
    return not RULES.keys().isdisjoint(set(code.co_names) - set(dir(model)))


def trained_unseen(modules: list[HookedModule]) -> bool:
    """Whether a layer has a gradient although no part that holds it was ever called."""
    if any(hooked.whole and hooked.called for hooked in modules):
        return False
    called = {part for s in modules if s.called and (m := s.module()) for part in m.modules()}
    models = {model for hooked in modules if (model := hooked.model()) is not None}
    return any(
        parameter.grad is not None and module not in called
        for model in models
        for module in model.modules()
        if hasattr(module, "in_features") or hasattr(module, "in_channels")
        for parameter in module.parameters(recurse=False)
    )
