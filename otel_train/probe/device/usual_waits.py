"""Estimates the waits of a light step from those of the last step that was read in full."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat
from operator import mul
from typing import NamedTuple

# Fewer waits than this cost little to read. So do waits that are this far apart.
_MIN_WAITS = 8
_MAX_SECONDS_APART = 0.01
# A stretch that is longer or shorter than usual by over this share is read in full.
_TOLERANCE = 0.05
# Ranks that are late by turns change the waits and not the length. So the total wait must also
# have kept within that share of the length, in this many readings in a row.
_STEADY_READINGS = 7
_MAX_STRETCHES = 256


class _Stretch(NamedTuple):
    """The time from one mark to the next that is no wait's, as in a forward, and its waits."""

    seconds: float
    lengths: list[float]
    waited: float
    readings: int  # in a row, in which it has waited for about as long
    was_light: bool


class UsualWaits:
    """Follows the stretches of each step as the device passes them. Its clock's reader uses it."""

    def __init__(self) -> None:
        self.lengths: list[float] = []  # of the waits that have been read in the present stretch
        # A step's stretches that have many waits, by their order in it: the last reading of each,
        # the last steady one, and those of the steady ones that are recent enough to be copied.
        self._last: dict[int, _Stretch] = {}
        self._steady: dict[int, _Stretch] = {}
        self._usual: dict[int, _Stretch] = {}
        self._place = 0
        self._is_light = False

    def begin_step(self, is_light: bool) -> None:
        self._place, self._is_light = 0, is_light
        if not is_light:
            self._usual.clear()  # what this step does not read, the next one must

    def is_on_time(self, seconds: float) -> bool:
        """Whether the present stretch, which has taken this long so far, may yet be estimated."""
        usual = self._usual.get(self._place) if self._is_light and not self.lengths else None
        return usual is not None and seconds <= usual.seconds * (1 + _TOLERANCE)

    def estimate(self, waits: int, seconds: float | None) -> Iterator[float] | None:
        """The lengths of a whole stretch's waits, or None if they must be read."""
        usual = self._usual.get(self._place) if self._is_light and not self.lengths else None
        if usual is None or seconds is None or waits != len(usual.lengths):
            return None
        if abs(seconds - usual.seconds) >= usual.seconds * _TOLERANCE:
            return None
        self._place += 1
        return map(mul, usual.lengths, repeat(seconds / usual.seconds))

    def learn(self, seconds: float) -> None:
        """A stretch of this length has ended, and its waits have been read."""
        lengths, self.lengths = self.lengths, []
        if len(lengths) < _MIN_WAITS or (place := self._place) >= _MAX_STRETCHES:
            return
        self._place += 1
        last, steady = self._last.get(place), self._steady.get(place)
        count, waited, margin = len(lengths), sum(lengths), seconds * _TOLERANCE
        if last and last.was_light and not self._is_light and count != len(last.lengths):
            return  # a detailed step's marks around recomputation have cut it up
        readings = 1
        for earlier in (last, steady):
            if earlier and count == len(earlier.lengths) and abs(waited - earlier.waited) < margin:
                readings = earlier.readings + 1
        self._last[place] = stretch = _Stretch(seconds, lengths, waited, readings, self._is_light)
        if readings >= _STEADY_READINGS and seconds < count * _MAX_SECONDS_APART:
            self._steady[place] = self._usual[place] = stretch
        elif steady and abs(seconds - steady.seconds) < margin:
            # Only one of another length, such as a slow step, says nothing against the estimate.
            del self._steady[place]
            self._usual.pop(place, None)
