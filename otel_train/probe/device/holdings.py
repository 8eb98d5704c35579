"""Adds up the storages behind a model's parameters, gradients and optimizer state."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from otel_train.probe.compat import private, sharding

_MAX_DEPTH = 4
# Where DeepSpeed and bitsandbytes keep the rest of a parameter, and Megatron its gradient.
_PARAMETER_EXTRAS = ("ds_tensor", "quant_state", "SCB")
_GRADIENT_EXTRAS = ("main_grad",)


class Holdings(NamedTuple):
    """Bytes on one device. A storage counts for the first of these that uses it."""

    parameters: int
    # None if there is no gradient on any device, as after an optimizer that frees them.
    gradients: int | None
    optimizer: int
    # It lives for as long as the gradients' memory does, which DDP keeps after `zero_grad`.
    gradient_storage: weakref.ref[Any] | None

    @property
    def total(self) -> int:
        return self.parameters + (self.gradients or 0) + self.optimizer


def holdings(
    models: list[nn.Module], optimizers: list[Optimizer], device: torch.device
) -> Holdings:
    held = list(sharding.held_parameters(models))
    weights = [parameter.weight for parameter in held]
    # An optimizer's parameters that are not the model's are master weights.
    stepped = [p for o in optimizers for group in o.param_groups for p in group["params"]]
    gradients = [parameter.gradient for parameter in held if parameter.gradient is not None]
    gradients += [p.grad for p in stepped if p.is_leaf and p.grad is not None]
    gradients += _extras(weights, _GRADIENT_EXTRAS)
    states = [vars(optimizer).get("state") for optimizer in optimizers]
    seen: dict[int, Any] = {}
    parameter_bytes = bytes_on(device, [*weights, *_extras(weights, _PARAMETER_EXTRAS)], seen)
    before = len(seen)
    gradient_bytes = bytes_on(device, gradients, seen)
    storage = weakref.ref(next(reversed(seen.values()))) if len(seen) > before else None
    optimizer_bytes = bytes_on(device, [*states, *stepped], seen)
    return Holdings(
        parameter_bytes, gradient_bytes if gradients else None, optimizer_bytes, storage
    )


def _extras(weights: list[Tensor], names: tuple[str, ...]) -> list[Any]:
    found = (vars(weight).get(name) for weight in weights for name in names)
    return [extra for extra in found if extra is not None]


def bytes_on(device: torch.device, values: Iterable[Any], seen: dict[int, Any]) -> int:
    """Of the storages that are not in `seen`, to which they are added."""
    total = 0
    for tensor in _plain_tensors(values, _MAX_DEPTH):
        if tensor.device == device and id(storage := tensor.untyped_storage()) not in seen:
            seen[id(storage)] = storage
            total += storage.nbytes()
    return total


def _plain_tensors(values: Iterable[Any], depth: int) -> Iterator[Tensor]:
    for value in values:
        inner: Iterable[Any] = ()
        if not isinstance(value, Tensor):
            if isinstance(value, dict):
                inner = value.values()
            elif isinstance(value, list | tuple):
                inner = value
            elif type(value).__name__ == "QuantState":
                inner = vars(value).values()
        elif hasattr(value, "__tensor_flatten__"):  # a DTensor, or a quantized tensor
            inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
        elif value.is_sparse:
            inner = private.sparse_parts(value)
        elif value.layout is torch.strided and not nn.parameter.is_lazy(value):
            yield value
        if inner and depth:
            yield from _plain_tensors(inner, depth - 1)
