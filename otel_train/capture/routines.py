"""Remembers what a training forward came to, so that the next like it is not worked out."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from otel_train.capture.batches import Inputs
from otel_train.capture.drafts import Forward
from otel_train.capture.flops.ledger import Call, Precedent
from otel_train.capture.patches import Args, Kwargs

MAX_ROUTINES = 256
# What no signature shows, such as autocast inside the model, is looked at anew after this many.
MAX_USES = 100


def signature(args: Args, kwargs: Kwargs) -> Hashable | None:
    """Equal for calls whose `Inputs` would be. None if an argument would have to be looked into."""
    parts: list[Any] = [*kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is Tensor and not value.is_nested:
            parts += value.shape, value.dtype, value.requires_grad
        elif value is None or kind is bool or kind is int:
            parts += kind, value
        else:
            return None
    return tuple(parts)


class Routine:
    def __init__(self, call: Call, inputs: Inputs, precedent: Precedent) -> None:
        forward = call.forward
        self.precedent = precedent
        self.uses_left = MAX_USES
        self.dtype_outside = call.dtype_outside
        # The lookups that the call made: the shapes of their ids, and of their results.
        self.embedded = call.embedded
        self.looked_up = call.looked_up
        self.shapes = call.shapes
        self.has_one_tensor = len(inputs.tensors) == 1
        self.dtype = forward.dtype
        self._counted = forward.tokens, forward.samples, forward.length, forward.counts

    def fill(self, forward: Forward) -> None:
        forward.tokens, forward.samples, forward.length, forward.counts = self._counted
        forward.routine = self
