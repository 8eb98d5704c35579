"""The use of the host's limits, what grows towards one, and the time that is left."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from typing import Any, NamedTuple

from otel_train.aggregate.checkpoint_disk import Checkpoints
from otel_train.aggregate.growth import POINTS, Rise
from otel_train.core.resources import (
    CHECKPOINT_DISK,
    CHECKPOINTS,
    IMMINENT_SECONDS,
    MEMORY,
    OPEN_FILES,
    OTHER,
    PROCESS,
    RESOURCES,
    SHARED_MEMORY,
    WORKERS,
    DiskRecord,
    FirstPassRecord,
    HolderRecord,
    ResourceRecord,
    Use,
)

_WARM_UP_STEPS = 2
_STALE_SECONDS = 30.0
# Growth counts once it has lasted this long and come to this much, or sooner near the limit.
_LEAST_SECONDS = 20.0
_LEAST_BYTES = 32 * 2**20
_LEAST_FILES = 16
_LEAST_SHARE = 0.05
_URGENT_SECONDS = 60.0
# On a shared machine much comes and goes. So growth that is not the rank's own needs more.
_OTHERS_SECONDS = 60.0
_OTHERS_RATIO = 0.5
_LONGEST_SECONDS = 7 * 86400.0
# A use cannot grow beyond its limit, and it falls as the run fails.
_FULL_RATIO = 0.98
_RATIOS_KEPT = 5
# What grows in the first pass over the data gets this long afterwards to level off.
_SETTLING_SECONDS = 20.0
_PASS_MARGIN = 1.25
# Nothing shows how large a cache will get in a pass of unknown length. It may take this share.
_UNSIZED_PASS_RATIO = 0.75
_WHOLE = "whole"
_GROWTH_FIELDS = {
    MEMORY: "host_memory_growth",
    OPEN_FILES: "open_files_growth",
    CHECKPOINT_DISK: "disk_growth",
}


class _Outlook(NamedTuple):
    """How one resource grows."""

    seconds_left: float | None
    rates: dict[str, float]  # by holder


class ResourceTotals:
    """Turns the readings into a snapshot's fields, on the background thread."""

    def __init__(self) -> None:
        self._uses: dict[tuple[str, str], tuple[float, Use]] = {}  # by resource and holder
        self._rises: dict[tuple[str, str], Rise] = defaultdict(Rise)
        self._steps_at: dict[tuple[str, str], int] = {}
        self._workers_read_at: deque[float] = deque([-math.inf] * POINTS, POINTS)
        self._ratios: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RATIOS_KEPT))
        self._checkpoints, self._device = Checkpoints(), 0
        self._imminent: dict[str, tuple[float, _Outlook]] = {}
        self._first_pass = FirstPassRecord(-math.inf, 0.0, 0.0)
        self._values: dict[str, Any] = {}
        self._valid_until = -math.inf

    def add(self, record: ResourceRecord, steps: int) -> None:
        """`steps` have ended so far."""
        if isinstance(record, FirstPassRecord):
            self._first_pass = record
            return
        at, self._valid_until = record.read_at, -math.inf
        if isinstance(record, HolderRecord):
            if record.private_bytes is not None:
                self._follow((MEMORY, record.holder), at, record.private_bytes, steps)
                if record.holder == WORKERS:
                    self._workers_read_at.append(at)
            if record.files is not None:
                self._use((OPEN_FILES, record.holder), at, record.files, steps)
            else:
                self._uses.pop((OPEN_FILES, record.holder), None)
        elif isinstance(record, DiskRecord):
            if record.device != self._device:
                self._checkpoints, self._device = Checkpoints(), record.device
                self._rises.pop((CHECKPOINT_DISK, _WHOLE), None)
            self._checkpoints.add(record)
            if self._checkpoints.growth(at):  # so that this is not later put down to other files
                self._rises.pop((CHECKPOINT_DISK, _WHOLE), None)
            self._use((CHECKPOINT_DISK, _WHOLE), at, record.use, steps)
        else:
            for name, use in record.uses.items():
                self._use((name, _WHOLE), at, use, steps)

    def _use(self, key: tuple[str, str], at: float, use: Use, steps: int) -> None:
        self._uses[key] = at, use
        self._ratios[key[0]].append(use.ratio)
        # The room is steady where the tightest limit passes from one cgroup to another.
        self._follow(key, at, use.used - use.limit, steps)

    def _follow(self, key: tuple[str, str], at: float, level: int, steps: int) -> None:
        """Only growth from step to step counts. That of a compilation or an eval has an end."""
        if steps > self._steps_at.get(key, _WARM_UP_STEPS):
            self._steps_at[key] = steps
            self._rises[key].add(at, level)

    def values(self, now: float, state: str) -> dict[str, Any]:
        has_broken = state not in ("running", "finished")
        if has_broken or now >= self._valid_until:
            self._values, self._valid_until = self._work_out(now, has_broken), now + 5.0
        return self._values

    def _work_out(self, now: float, has_broken: bool) -> dict[str, Any]:
        # The workers are read too rarely to go stale, and their use is dropped as they end.
        uses = {
            key: use
            for key, (at, use) in self._uses.items()
            if now - at < _STALE_SECONDS or key[1] == WORKERS
        }
        ratios: dict[str, float] = {}
        for (name, _), use in uses.items():
            ratio = max(self._ratios[name]) if has_broken else use.ratio
            ratios[name] = max(round(ratio, 4), ratios.get(name, 0.0))
        left: dict[str, float] = {}
        values: dict[str, Any] = {"resource_used_ratios": ratios, "resource_seconds_left": left}
        for name in RESOURCES:
            outlook = self._outlook(name, uses, now)
            ratio = ratios.get(name, 0.0)
            if name != CHECKPOINT_DISK and outlook and self._may_be_cache(outlook, ratio, now):
                if name == MEMORY and self._first_pass.seconds_left is not None:
                    values["first_pass_seconds_left"] = round(self._first_pass.seconds_left, 1)
                outlook = outlook._replace(seconds_left=None)
            outlook = self._or_last(name, outlook, now, ratio, has_broken)
            if outlook and outlook.seconds_left is not None:
                left[name] = round(outlook.seconds_left, 1)
            if outlook and name in _GROWTH_FIELDS:
                values[_GROWTH_FIELDS[name]] = outlook.rates
        if memory := uses.get((MEMORY, _WHOLE)):
            values["host_available_bytes"] = memory.free
        if CHECKPOINT_DISK in ratios and (room := self._checkpoints.room()) is not None:
            values["checkpoint_room"] = math.floor(room)
        return values

    def _may_be_cache(self, outlook: _Outlook, ratio: float, now: float) -> bool:
        """Whether it grows in the first pass over the data, and may stop short of the limit."""
        first = self._first_pass
        settling = max(_SETTLING_SECONDS, 3 * first.batch_seconds)
        if now - first.read_at > settling:
            return False
        if first.seconds_left is None:
            return ratio < _UNSIZED_PASS_RATIO
        needed = _PASS_MARGIN * first.seconds_left + settling
        return outlook.seconds_left is None or outlook.seconds_left > needed

    def _or_last(
        self, name: str, outlook: _Outlook | None, now: float, ratio: float, has_broken: bool
    ) -> _Outlook | None:
        """The growth that led to the limit is kept there, and after the failure that follows."""
        if outlook and outlook.seconds_left is not None:
            if outlook.seconds_left < IMMINENT_SECONDS or ratio >= _FULL_RATIO:
                self._imminent[name] = now, outlook
            return outlook
        at, last = self._imminent.get(name, (-math.inf, None))
        if last and now - at < IMMINENT_SECONDS and (has_broken or ratio >= _FULL_RATIO):
            return last
        return outlook

    def _outlook(self, name: str, uses: dict[tuple[str, str], Use], now: float) -> _Outlook | None:
        whole = uses.get((name, _WHOLE))
        if name == OPEN_FILES:
            found = [
                _until_full(use, rate, {holder: rate})
                for holder in (PROCESS, WORKERS)
                if (use := uses.get((name, holder)))
                and (rate := self._rate(name, holder, use, now))
            ]
            return min(filter(None, found), key=lambda one: one.seconds_left or 0.0, default=None)
        if name == MEMORY:
            return self._memory_outlook(whole, now)
        if whole is None:
            return None
        if name == CHECKPOINT_DISK and (growth := self._checkpoints.growth(now)):
            rate, seconds = growth
            is_far_off = seconds is not None and seconds >= _LONGEST_SECONDS
            return _Outlook(None if is_far_off else seconds, {CHECKPOINTS: rate})
        # Nothing but a job's own batches is likely to keep growing in /dev/shm.
        is_own = name == SHARED_MEMORY
        rate = self._rate(name, _WHOLE, whole, now) if is_own else self._others(name, whole, now)
        return _until_full(whole, rate, {OTHER: rate}) if rate else None

    def _memory_outlook(self, whole: Use | None, now: float) -> _Outlook | None:
        own = {holder: self._rate(MEMORY, holder, whole, now) for holder in (PROCESS, WORKERS)}
        total, leader = sum(own.values()), max(own, key=own.__getitem__)
        rates = {leader: own[leader]} if total else {}
        if whole is None:
            return _Outlook(None, rates) if rates else None
        rate = self._rate(MEMORY, _WHOLE, whole, now) if total else self._others(MEMORY, whole, now)
        # The workers are cleared only once they have been read often enough since it began.
        if rate > 1.5 * total and self._workers_read_at[0] >= self._rises[MEMORY, _WHOLE].since:
            rates[OTHER] = rate - total
        return _until_full(whole, max(rate, total), rates) if rate or total else None

    def _rate(self, name: str, holder: str, use: Use | None, now: float) -> float:
        """0 unless it has grown for long enough, and by enough."""
        rise = self._rises[name, holder]
        if not (rate := rise.rate(now)):
            return 0.0
        least: float = _LEAST_FILES if name == OPEN_FILES else _LEAST_BYTES
        is_urgent = use is not None and use.free / rate < _URGENT_SECONDS
        if use is not None:
            least = min(least, _LEAST_SHARE * use.limit)
        has_lasted = rise.seconds >= _LEAST_SECONDS or is_urgent
        return rate if has_lasted and rate * rise.seconds >= least else 0.0

    def _others(self, name: str, whole: Use, now: float) -> float:
        if whole.ratio < _OTHERS_RATIO or not (rate := self._rate(name, _WHOLE, whole, now)):
            return 0.0
        has_lasted = self._rises[name, _WHOLE].seconds >= _OTHERS_SECONDS
        return rate if has_lasted or whole.free / rate < _URGENT_SECONDS else 0.0


def _until_full(use: Use, rate: float, rates: dict[str, float]) -> _Outlook | None:
    seconds = use.free / rate
    return _Outlook(seconds, rates) if seconds < _LONGEST_SECONDS else None
