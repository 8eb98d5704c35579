"""Tells the optimizers and gradients of our model from those of another."""

from __future__ import annotations

import enum
import gc
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from otel_train.capture import private
from otel_train.capture.model import unwrap
from otel_train.capture.optimizers import PerOptimizer


class Role(enum.Enum):
    FOREIGN = enum.auto()
    PART = enum.auto()  # holds some of our trainable parameters
    WHOLE = enum.auto()  # holds them all
    MASTER = enum.auto()  # holds copies of them, as mixed-precision optimizers do


_MAX_STRANGERS = 4096
# An enum's members are slow to look up.
FOREIGN, _MASTER = Role.FOREIGN, Role.MASTER


class Ownership:
    def __init__(self, modules: list[nn.Module]) -> None:
        self._models = [weakref.ref(unwrap(module)) for module in modules]
        self._outer = weakref.WeakSet(modules)
        self._roles = PerOptimizer(self._classify)
        # By id, with no reference to a parameter. A strong one would keep it alive, and a weak
        # one would make `model.to()` fail wherever that swaps tensors, as it does DTensors.
        self._holders: dict[int, weakref.ref[nn.Module]] = {}
        self._strangers: set[int] = set()
        self._trainable = 0
        self._seen_owner = False
        self.has_master = False

    def models(self) -> list[nn.Module]:
        return [model for ref in self._models if (model := ref()) is not None]

    def note_callers(self) -> None:
        """From inside a forward: the script may have wrapped the model after `instrument`."""
        self._outer.update(private.running_modules())

    def surroundings(self) -> list[nn.Module]:
        """The models, and every module that has been seen to call one."""
        return [*self._outer, *self.models()]

    def wrapped_models(self) -> list[nn.Module]:
        models = self.models()
        return [module for module in self.surroundings() if unwrap(module) in models]

    def adopt(self, models: list[nn.Module]) -> None:
        """Follow these from now on: the stages that a pipeline has cut out of the model."""
        self._models = [weakref.ref(unwrap(model)) for model in models]
        self._outer.update(models)

    def holds_model(self, outer: nn.Module) -> bool:
        """Whether a trainer's wrapper is around our model. Usually the first few modules tell."""
        models = self.models()
        return any(module is model for module in outer.modules() for model in models)

    def _refresh(self) -> None:
        # Wrapping with FSDP, or adding adapters, replaces and adds parameters.
        models = self.models()
        self._trainable = len({id(p) for m in models for p in m.parameters() if p.requires_grad})
        self._holders = {
            id(parameter): weakref.ref(module)
            for model in self.wrapped_models()
            for module in model.modules()
            for parameter in _held_by(module)
        }

    def _is_known(self, parameter: Any) -> bool:
        holder = self._holders.get(id(parameter))
        module = None if holder is None else holder()
        return module is not None and any(held is parameter for held in _held_by(module))

    def owns(self, parameter: Any) -> bool:
        if self._is_known(parameter):
            return True
        if id(parameter) in self._strangers:
            return False
        self._refresh()
        if self._is_known(parameter):
            return True
        if len(self._strangers) > _MAX_STRANGERS:
            self._strangers.clear()
        self._strangers.add(id(parameter))
        return False

    def owns_any(self, parameters: Sequence[Any]) -> bool:
        return self.owns(parameters[0]) or any(map(self._is_known, parameters))

    def role(self, optimizer: Optimizer) -> Role:
        role = self._roles.of(optimizer)
        return FOREIGN if self._seen_owner and role is _MASTER else role

    def covers_model(self, holder: Optimizer | nn.Module) -> bool:
        """Whether its `zero_grad` throws all our gradients away."""
        if isinstance(holder, Optimizer):
            return self.role(holder) is Role.WHOLE
        # Beside master weights, the model's gradients are only on their way to those.
        return not self.has_master and len(self._models) == 1 and self.holds_model(holder)

    def _classify(self, optimizer: Optimizer) -> Role:
        held = [p for group in optimizer.param_groups for p in group["params"]]
        if not held or not self.models():
            return Role.FOREIGN
        if not self._is_known(held[0]):
            self._refresh()
        known = [parameter for parameter in held if self._is_known(parameter)]
        if own := sum(parameter.requires_grad for parameter in known):
            self._seen_owner, self.has_master = True, False
            return Role.WHOLE if own >= self._trainable else Role.PART
        if known:
            return Role.PART
        largest = max(held, key=lambda p: p.numel())
        # A few loose numbers, such as a learned temperature, are no copy of a model.
        if self._seen_owner or largest.numel() < 2 or _belongs_to_a_module(largest):
            return Role.FOREIGN
        self.has_master = True
        return Role.MASTER


def _held_by(module: nn.Module) -> list[Any]:
    held = (*private.parameter_table(module).values(), private.flat_parameter(module))
    return [parameter for parameter in held if parameter is not None]


def _belongs_to_a_module(parameter: Any) -> bool:
    """Two scans of the heap, so only for an optimizer that steps before any of ours has."""
    if not isinstance(parameter, nn.Parameter):
        return False
    if private.is_flat(parameter) or hasattr(parameter, "placements"):
        return True
    tables = {id(holder) for holder in gc.get_referrers(parameter) if isinstance(holder, dict)}
    return any(
        issubclass(type(candidate), nn.Module) and id(vars(candidate).get("_parameters")) in tables
        for candidate in gc.get_objects()
    )
