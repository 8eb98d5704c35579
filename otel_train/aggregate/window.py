"""Sums and maxima over the recent past, in constant memory."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping

WINDOW_SECONDS = 120.0


class _Bucket:
    """The values of one second."""

    def __init__(self, opened_at: float) -> None:
        self.opened_at = opened_at
        self.latest_at = opened_at
        # Name -> [sum, count, maximum]
        self.stats: dict[str, list[float]] = {}

    def add(self, at: float, values: Mapping[str, float | None]) -> None:
        self.latest_at = at
        for name, value in values.items():
            if value is None or not math.isfinite(value):
                continue
            if (stat := self.stats.get(name)) is None:
                self.stats[name] = [value, 1, value]
            else:
                stat[0] += value
                stat[1] += 1
                stat[2] = max(stat[2], value)


class Window:
    """Finite values added in the last `WINDOW_SECONDS`, to the second, and at least the last."""

    def __init__(self) -> None:
        self._buckets: deque[_Bucket] = deque()
        self._last: tuple[float, Mapping[str, float | None]] | None = None

    def add(self, at: float, values: Mapping[str, float | None]) -> None:
        if not self._buckets or at - self._buckets[-1].opened_at >= 1:
            self._drop_before(at - WINDOW_SECONDS)
            self._buckets.append(_Bucket(at))
        self._buckets[-1].add(at, values)
        self._last = at, values

    def advance(self, now: float) -> None:
        self._drop_before(now - WINDOW_SECONDS)
        if not self._buckets and self._last is not None:
            self.add(*self._last)

    def total(self, name: str) -> float | None:
        stats = self._stats(name)
        return sum(stat[0] for stat in stats) if stats else None

    def mean(self, name: str) -> float | None:
        stats = self._stats(name)
        return sum(stat[0] for stat in stats) / sum(stat[1] for stat in stats) if stats else None

    def maximum(self, name: str) -> float | None:
        return max((stat[2] for stat in self._stats(name)), default=None)

    def _stats(self, name: str) -> list[list[float]]:
        return [bucket.stats[name] for bucket in self._buckets if name in bucket.stats]

    def _drop_before(self, cutoff: float) -> None:
        while self._buckets and self._buckets[0].latest_at < cutoff:
            self._buckets.popleft()
