"""Sums and maxima over the recent past, in constant memory."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping

WINDOW_SECONDS = 120.0

Stat = list[float]  # sum, count and maximum


class _Bucket:
    """The values of one second."""

    def __init__(self, opened_at: float) -> None:
        self.opened_at = opened_at
        self.latest_at = opened_at
        self.stats: dict[str, Stat] = {}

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
                if value > stat[2]:
                    stat[2] = value


class Window:
    """Finite values added in the last `WINDOW_SECONDS`, to the second, and at least the last."""

    def __init__(self) -> None:
        self._buckets: deque[_Bucket] = deque()
        self._last: tuple[float, Mapping[str, float | None]] | None = None
        self._merged: dict[str, Stat | None] = {}

    def add(self, at: float, values: Mapping[str, float | None]) -> None:
        if not self._buckets or at - self._buckets[-1].opened_at >= 1:
            self._drop_before(at - WINDOW_SECONDS)
            self._buckets.append(_Bucket(at))
        self._buckets[-1].add(at, values)
        self._last, self._merged = (at, values), {}

    def advance(self, now: float) -> None:
        self._drop_before(now - WINDOW_SECONDS)
        if not self._buckets and self._last is not None:
            self.add(*self._last)

    def total(self, name: str) -> float | None:
        return stat[0] if (stat := self._stat(name)) else None

    def mean(self, name: str) -> float | None:
        return stat[0] / stat[1] if (stat := self._stat(name)) else None

    def maximum(self, name: str) -> float | None:
        return stat[2] if (stat := self._stat(name)) else None

    def _stat(self, name: str) -> Stat | None:
        if name not in self._merged:
            stats = [stat for bucket in self._buckets if (stat := bucket.stats.get(name))]
            sums, counts, highs = zip(*stats, strict=True) if stats else ((), (), ())
            self._merged[name] = [sum(sums), sum(counts), max(highs)] if stats else None
        return self._merged[name]

    def _drop_before(self, cutoff: float) -> None:
        while self._buckets and self._buckets[0].latest_at < cutoff:
            self._buckets.popleft()
            self._merged = {}
