"""Finds the modules that hold an optimizer's parameters."""

from __future__ import annotations

import gc
import re
from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from otel_train.probe.analysis import structure
from otel_train.probe.compat import private, stack

_LOSS = re.compile(r"Loss(?![a-z])|Criterion|Objective")


def size_of(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def models_of(optimizer: Optimizer, class_name: str | None) -> list[nn.Module]:
    """Those of the named class if it holds any, or else the outermost. The largest comes first."""
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    modules = _live_modules()
    if class_name is not None:
        named = [module for module in modules if structure.is_a(module, class_name)]
        if found := _holders(named, held):
            return found
    children = {id(child) for module in modules for child in module.children()}
    roots = _holders((module for module in modules if id(module) not in children), held)
    return [_network_in(root, held) for root in roots]


def _live_modules() -> list[nn.Module]:
    """One scan of the heap, and of the callers' variables for what `gc.freeze` hides from it."""
    objects = gc.get_objects()
    if gc.get_freeze_count():
        for frame in stack.frames():
            objects += (*frame.f_locals.values(), *frame.f_globals.values())
    modules = {id(m): m for m in objects if issubclass(type(m), nn.Module) and private.is_built(m)}
    return list(modules.values())


def _holders(modules: Iterable[nn.Module], held: set[int]) -> list[nn.Module]:
    found, unplaced = [], set(held)
    for module in sorted(modules, key=size_of, reverse=True):
        if own := unplaced.intersection(map(id, module.parameters())):
            found.append(module)
            unplaced -= own
    return found


def _network_in(module: nn.Module, held: set[int]) -> nn.Module:
    """A loss module is given a whole batch of texts or views, and calls the network on each."""
    outer = structure.unwrap(module)
    if not _LOSS.search(structure.name_of(outer)):
        return module
    inner = _holders(outer.children(), held)
    # One that is a network itself, with a loss at its end, has its weights in several children.
    is_one_network = inner and all(size_of(other) * 10 < size_of(inner[0]) for other in inner[1:])
    return _network_in(inner[0], held) if is_one_network else module
