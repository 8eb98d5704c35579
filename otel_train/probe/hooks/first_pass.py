"""Follows the first pass over the data, in which a cache may fill that then stays as it is."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from otel_train.core.interruptions import tolerating
from otel_train.core.patches import RAISED, Args, Patch, Wrap
from otel_train.core.resources import FirstPassRecord
from otel_train.core.sources import Source
from otel_train.probe.probe import Probe

_MAX_LOADERS = 8
# The length of a script's own sampler may take long to work out, or draw random numbers.
_PLAIN_SAMPLERS = ("torch.utils.data.", "accelerate.")


def _length(sampler: Any) -> int | None:
    inner = sampler
    while inner is not None:
        count = getattr(type(inner), "__len__", None)
        if not getattr(count, "__module__", "").startswith(_PLAIN_SAMPLERS):
            return None
        inner = vars(inner).get("batch_sampler", vars(inner).get("sampler"))
    return len(sampler)


@dataclass(eq=False)
class _Pass:
    iterator: weakref.ref[Any]
    length: float  # infinite if it is not known
    batches: int = 0
    began: tuple[float, int] | None = None  # when the first update had taken so many


class FirstPass(Source):
    """It looks after each update, so that no other thread ever holds the script's iterator."""

    def __init__(self, probe: Probe) -> None:
        self._clock = probe.clock
        self._passes: list[_Pass] = []
        self._latest: FirstPassRecord | None = None
        self._taken: FirstPassRecord | None = None
        self._look_safely = probe.patcher.guard(self._look)
        self._due_at = 0.0
        probe.sources.append(self)

    def after_init(self, args: Args, result: Any) -> None:
        if self._clock.updates or result is RAISED:
            return
        length = math.inf
        with tolerating(Exception):
            length = _length(args[0]._index_sampler) or length
        self._passes = [*self._passes, _Pass(weakref.ref(args[0]), length)][-_MAX_LOADERS:]
        self._clock.after_update.remove(self._after_update)
        self._clock.after_update.add(self._after_update)

    def _after_update(self) -> None:
        if perf_counter() >= self._due_at:
            self._look_safely()

    def _look(self) -> None:
        now, ends = perf_counter(), []
        self._due_at = now + 1.0
        for one in list(self._passes):
            batches = getattr(one.iterator(), "_num_yielded", -1)
            # With persistent workers, the same iterator begins the next pass.
            if not one.batches <= batches < one.length:
                self._passes.remove(one)
            elif one.began is None:
                one.began = now, batches
            elif batches > one.batches:
                pace = (now - one.began[0]) / (batches - one.began[1])
                ends.append(((one.length - batches) * pace, pace))
            one.batches = batches
        if ends:
            left, pace = max(ends)
            self._latest = FirstPassRecord(now, left if math.isfinite(left) else None, pace)
        if not self._passes:
            self._clock.after_update.remove(self._after_update)

    def take_records(self) -> list[FirstPassRecord]:
        if (latest := self._latest) is None or latest is self._taken:
            return []
        self._taken = latest
        return [latest]


PATCH = Patch(
    "first_pass",
    "allowance for a cache that fills in the first pass over the data",
    (
        Wrap(
            "torch.utils.data.dataloader",
            "_BaseDataLoaderIter.__init__",
            after=FirstPass.after_init,
            optional=True,
        ),
    ),
    FirstPass,
)
