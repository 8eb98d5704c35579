"""Columns of numbers by step, merged over ranks. A step that was repeated has its latest values."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_train.runlog.offline.parser import number

Floats = NDArray[np.float64]
Steps = NDArray[np.int64]


class RankRows:
    """One rank's rows, in the order of its file."""

    def __init__(self) -> None:
        self.steps = array("q")
        self.parts = array("i")  # which of the rank's processes wrote the row
        # Name -> the rows that have it, and its values.
        self.columns: dict[str, tuple[array[int], array[float]]] = {}

    def add(self, steps: list[Any], part: int, columns: Mapping[str, list[Any]]) -> None:
        """Each column has a value, or None, for each step."""
        first = len(self.steps)
        self.steps.extend(map(int, steps))
        self.parts.extend([part] * len(steps))
        for name, values in columns.items():
            rows: Iterable[int] = range(first, first + len(steps))
            try:
                numbers = array("d", values)
            except (TypeError, OverflowError):
                known = {r: n for r, v in enumerate(values, first) if (n := number(v)) is not None}
                rows, numbers = known, array("d", known.values())
            if numbers:
                kept_rows, kept = self.columns.setdefault(name, (array("i"), array("d")))
                kept_rows.extend(rows)
                kept.extend(numbers)


class Table:
    """Figures by step, which are averaged over the ranks that are added."""

    def __init__(self, highest: Iterable[str] = ()) -> None:
        """The columns in `highest` keep their maximum over ranks too."""
        self.steps: Steps = np.empty(0, np.int64)
        self._highest_of = set(highest)
        self._sums: dict[str, Floats] = {}
        self._counts: dict[str, NDArray[np.int32]] = {}
        self._highs: dict[str, Floats] = {}
        self._attempt: NDArray[np.int32] = np.empty(0, np.int32)  # that a step's values come from
        self._world_size: NDArray[np.int32] = np.empty(0, np.int32)

    @property
    def names(self) -> list[str]:
        return list(self._sums)

    def merge(self, rows: RankRows, parts: list[tuple[int, int]]) -> None:
        """`parts` has each process's attempt and world size. It uses `rows` up."""
        logged = np.frombuffer(rows.steps, np.int64)
        steps, from_end = np.unique(logged[::-1], return_index=True)
        latest = len(logged) - 1 - from_end
        self._extend(np.union1d(self.steps, steps))
        places = np.searchsorted(self.steps, steps)
        part = np.frombuffer(rows.parts, np.int32)[latest]
        attempt, size = (np.array(column)[part] for column in zip(*parts, strict=True))
        # After a restart with fewer ranks, the ranks that are gone still hold the repeated steps.
        self._clear(places[attempt > self._attempt[places]])
        counts = attempt >= self._attempt[places]
        places = places[counts]
        self._attempt[places] = attempt[counts]
        self._world_size[places] = size[counts]
        place_of = np.full(len(logged), -1)
        place_of[latest[counts]] = places
        for name in list(rows.columns):
            indices, values = rows.columns.pop(name)
            where = place_of[np.frombuffer(indices, np.int32)]
            self._add(name, where[where >= 0], np.frombuffer(values)[where >= 0])

    def _extend(self, steps: Steps) -> None:
        if len(steps) == len(self.steps):
            return
        old = np.searchsorted(steps, self.steps)

        def extended(column: Any, blank: float) -> Any:
            result = np.full(len(steps), blank, column.dtype)
            result[old] = column
            return result

        self.steps, self._world_size = steps, extended(self._world_size, 0)
        self._attempt = extended(self._attempt, -1)
        for name in self._sums:
            self._sums[name] = extended(self._sums[name], 0)
            self._counts[name] = extended(self._counts[name], 0)
        self._highs = {name: extended(highs, -np.inf) for name, highs in self._highs.items()}

    def _clear(self, places: Steps) -> None:
        for name in self._sums:
            self._sums[name][places] = self._counts[name][places] = 0
        for highs in self._highs.values():
            highs[places] = -np.inf

    def _add(self, name: str, places: Steps, values: Floats) -> None:
        size = len(self.steps)
        if name not in self._sums:
            self._sums[name], self._counts[name] = np.zeros(size), np.zeros(size, np.int32)
            if name in self._highest_of:
                self._highs[name] = np.full(size, -np.inf)
        with np.errstate(all="ignore"):
            self._sums[name][places] += values
        self._counts[name][places] += 1
        if name in self._highs:
            self._highs[name][places] = np.maximum(self._highs[name][places], values)

    # Each of these is masked at the steps where it is unknown. A NaN is a value that was logged.

    def mean(self, name: str) -> np.ma.MaskedArray[Any, Any]:
        if name not in self._sums:
            return np.ma.masked_array(np.zeros(len(self.steps)), True)
        counts = self._counts[name]
        return np.ma.masked_array(self._sums[name] / np.maximum(counts, 1), counts == 0)

    def highest(self, name: str) -> np.ma.MaskedArray[Any, Any]:
        if name not in self._highs:
            return self.mean(name)
        return np.ma.masked_array(self._highs[name], self._counts[name] == 0)

    def total(self, name: str) -> np.ma.MaskedArray[Any, Any]:
        """Unknown unless every rank has given its part."""
        if name not in self._sums:
            return self.mean(name)
        counts = self._counts[name]
        return np.ma.masked_array(self._sums[name], (counts == 0) | (counts < self._world_size))

    def per_rank(self, name: str) -> Floats:
        """For what is 0 where a rank's row leaves it out."""
        sums = self._sums.get(name, np.zeros(len(self.steps)))
        result: Floats = sums / np.maximum(self._counts["at"], 1)
        return result
