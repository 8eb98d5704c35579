"""What autograd does not say of a tensor in a forward that is being counted."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from otel_train.probe.compat import private

_LOOKUPS = ("embedding", "embedding_bag")


class _Origin(NamedTuple):
    """What is known of where one tensor came from."""

    tensor: weakref.ref[Tensor]
    sources: frozenset[int]  # the ids of the parameters, if it is made from those alone
    # Inside a custom Function, such as a reentrant checkpoint, requires_grad does not spread.
    needs_grad: bool
    # It was made empty inside a custom Function, so a kernel has filled it, from who knows what.
    is_from_kernel: bool


class Lineage:
    """Follows which tensors are made from weights, on the thread whose call is counted."""

    def __init__(self) -> None:
        self._origins: dict[int, _Origin] = {}
        # The ids of the parameters that have been seen to meet data, or to be looked up in.
        self.used: set[int] = set()

    def note(self, name: str, inputs: list[Tensor], result: Any, in_function: bool) -> None:
        """Pass what is known of an operator's inputs on to its results."""
        values = [t for t in inputs if _holds_values(t) or isinstance(t, nn.Parameter)]
        is_lookup = name in _LOOKUPS or (
            name == "__getitem__" and 0 < len(values) < len(inputs) and values[0].dim() < 3
        )
        is_weight = bool(values) and not is_lookup and all(map(self.is_weight, values))
        sources = frozenset[int]().union(*map(self.sources, values))
        if not is_weight:
            self.used |= sources
        needs_grad = in_function and name != "detach" and any(map(self.needs_grad, values))
        is_from_kernel = in_function and ("empty" in name or any(map(self.is_from_kernel, values)))
        if is_weight or needs_grad or is_from_kernel:
            # Not a parameter itself: one that is weakly referred to cannot be swapped.
            for output in (t for t in tensors_among([result]) if not isinstance(t, nn.Parameter)):
                self._origins[id(output)] = _Origin(
                    weakref.ref(output),
                    sources if is_weight else frozenset(),
                    needs_grad and _holds_values(output),
                    is_from_kernel,
                )

    def _origins_of(self, tensor: Tensor) -> list[_Origin]:
        """A subclass is wrapped around its data where no mode sees it, so that data is asked."""
        slots = (getattr(tensor, name, None) for name in getattr(type(tensor), "__slots__", ()))
        parts = [tensor, *tensors_among((*vars(tensor).values(), *slots))]
        found = ((part, self._origins.get(id(part))) for part in parts)
        return [origin for part, origin in found if origin is not None and origin.tensor() is part]

    def sources(self, tensor: Tensor) -> frozenset[int]:
        if isinstance(base := private.base_of(tensor), nn.Parameter):
            return frozenset([id(base)])
        return next((origin.sources for origin in self._origins_of(tensor)), frozenset())

    def is_weight(self, tensor: Tensor) -> bool:
        return bool(self.sources(tensor))

    def use(self, values: Iterable[Any]) -> None:
        """Note that what is done with any weights among these has been counted."""
        self.used.update(*map(self.sources, tensors_among(values)))

    def needs_grad(self, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor):
            return False
        if tensor.requires_grad:
            return True
        return not torch.is_grad_enabled() and any(o.needs_grad for o in self._origins_of(tensor))

    def is_from_kernel(self, tensor: Tensor) -> bool:
        return any(origin.is_from_kernel for origin in self._origins_of(tensor))


def _holds_values(tensor: Tensor) -> bool:
    """As against ids, sizes and masks. Values may have been quantised."""
    return tensor.is_floating_point() or tensor.dtype is torch.int8


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += [item for item in value if isinstance(item, Tensor)]
    return found
