"""Which gradients a gradient scaler has taken its scale off."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from otel_train.core import events
from otel_train.core.weak import WeakIdentitySet


class UnscaledGradients:
    """The optimizers that a scaler has unscaled in its present round, on the training thread."""

    def __init__(self) -> None:
        self._optimizers: WeakIdentitySet[Any] = WeakIdentitySet()
        self._is_whole_model = False

    def add(self, optimizer: Any, *, is_whole_model: bool) -> None:
        self._optimizers.add(optimizer)
        self._is_whole_model |= is_whole_model

    def clear(self) -> None:
        self._optimizers.clear()
        self._is_whole_model = False

    def kind_of_norm(self, gradients: Iterable[Tensor | None]) -> str:
        """The event for a norm of these gradients. They are looked at only if they may differ."""
        if self._is_whole_model:
            return events.NORM
        if not self._optimizers:
            return events.SCALED_NORM
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        unscaled = {id(p.grad) for group in groups for p in group["params"]}
        found = {id(gradient) in unscaled for gradient in gradients if gradient is not None}
        if len(found) == 1:
            return events.NORM if True in found else events.SCALED_NORM
        return events.MIXED_NORM
