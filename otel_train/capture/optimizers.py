"""What is worked out once for each optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from torch.optim import Optimizer

T = TypeVar("T")

MAX_GROUPS = 8


class PerOptimizer(Generic[T]):
    """Keeps `work_out`'s answer until the optimizer gains a group or is dropped."""

    def __init__(self, work_out: Callable[[Optimizer], T]) -> None:
        self._work_out = work_out
        self._known: dict[int, tuple[Any, int, T]] = {}

    def of(self, optimizer: Optimizer) -> T:
        known, size = self._known.get(id(optimizer)), len(optimizer.param_groups)
        if known is None or known[1] != size or known[0]() is not optimizer:
            alive = weakref.ref(optimizer, partial(self._known.pop, id(optimizer)))
            known = self._known[id(optimizer)] = alive, size, self._work_out(optimizer)
        return known[2]


def is_per_parameter(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    return len(groups) == 1 and len(groups[0]["params"]) == 1


class GroupLabels:
    """Numbers parameter groups across optimizers, in the order of their first steps."""

    def __init__(self) -> None:
        self.of = PerOptimizer(self._number).of
        # By the id of each group's first parameter, so that a rebuilt optimizer keeps its labels.
        self._numbers: dict[int | None, str] = {}

    @property
    def has_per_parameter(self) -> bool:
        return None in self._numbers

    def _number(self, optimizer: Optimizer) -> list[str]:
        labels = []
        for index, group in enumerate(optimizer.param_groups):
            key = id(group["params"][0]) if group["params"] else index
            shared = None if is_per_parameter(optimizer) else key
            if shared not in self._numbers and len(self._numbers) >= MAX_GROUPS:
                break
            labels.append(self._numbers.setdefault(shared, str(len(self._numbers))))
        return labels
