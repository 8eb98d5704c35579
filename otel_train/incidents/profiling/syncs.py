"""Finds the lines at which the host waits for the device, and those that keep the device waiting.

It looks at the training thread a few hundred times, and only once time is seen to be lost.
"""

from __future__ import annotations

import dis
import functools
import random
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

from otel_train.core import stacks
from otel_train.core.faults import Faults
from otel_train.core.profile import Sync
from otel_train.core.stacks import Frame, Location, SampledLine
from otel_train.core.threads import start_thread
from otel_train.incidents import threads
from otel_train.incidents.detector import EvidenceSources

_LOOKS, _LOOKS_IN_A_STEP = 600, 100
_LEAST_GAP_SECONDS = 0.003
# A thread that is at one line for this long is not just launching a kernel.
_BLOCKED_SECONDS = 0.0003
_PROMPT_SECONDS = 0.0003
_LEAST_LOOKS = 3
# A search begins at this share of the step time. Another takes a rise by as much, and a rest.
_SHARE = 0.05
_REST_SECONDS = 60.0

_READS = ("item", "tolist", "cpu", "numpy", "nonzero", "unique", "masked_select", "bincount")
_COPIES = ("to", "cuda", "copy_", "tensor", "as_tensor")
_CALLS = (*_READS, "synchronize", *_COPIES)
_AWAITS_AUTOGRAD = "torch/autograd/graph.py"
# Below these the thread waits for data or for other ranks, which are parts of their own.
_OTHER_WAITS = ("torch/utils/data/", "otel_train/runtime/tracking.py", "torch/distributed/c10d_")


class Look(NamedTuple):
    """Whether the device starved at a random moment, and where the host was just after it."""

    at: float  # on the monotonic clock
    was_starved: bool
    place: Frame | None
    call: str | None
    is_known_sync: bool
    is_idle: bool  # as the place was read
    is_blocked: bool  # the host stayed there without the GIL, and the device stayed as it was
    is_fair: bool  # the place stands for where the host was at the random moment


@functools.lru_cache(1024)
def _call_on(code: CodeType, line: int | None) -> str | None:
    """The line's call that is known to wait for the device. No source text is read."""
    offsets = {n for start, end, own in code.co_lines() if own == line for n in range(start, end)}
    names = {
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.offset in offsets and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
    }
    return next((name for name in _CALLS if name in names), None)


def _host_locations(training_thread: int) -> list[Location]:
    """In a backward the training thread only waits for autograd's, which may run no Python."""
    locations = threads.locations_of(training_thread)
    if not locations or not locations[0][0].co_filename.endswith(_AWAITS_AUTOGRAD):
        return locations
    return next(
        filter(None, map(threads.locations_of, threads.autograd_threads(training_thread))), []
    )


def _look(is_idle_after: Callable[[float], bool | None], gap: float, thread: int) -> Look | None:
    at = time.perf_counter() + gap
    was_starved, delay = is_idle_after(gap), time.perf_counter() - at
    # In between, the GIL came free because the host had moved on to its next call into torch.
    is_fair = delay < _PROMPT_SECONDS or delay > sys.getswitchinterval()
    locations = _host_locations(thread)
    if (is_idle := is_idle_after(0.0)) is None or was_starved is None:
        return None
    origins = [stacks.origin(code.co_filename) for code, _ in locations]
    if any(file.startswith(_OTHER_WAITS) for file, _ in origins):
        return None
    owners = [owner for _, owner in origins]
    index = next((i for i, o in enumerate(owners) if o in (stacks.SCRIPT, stacks.LIBRARY)), None)
    if index is None or owners[0] == stacks.OURS:
        return Look(at, was_starved, None, None, False, is_idle, False, is_fair)
    began_at = time.perf_counter()
    is_blocked = is_idle_after(_BLOCKED_SECONDS) == is_idle and _host_locations(thread) == locations
    is_blocked &= time.perf_counter() - began_at < sys.getswitchinterval()  # or it held the GIL
    code, line = locations[index]
    place, call = stacks.frame_at(code.co_filename, line, code.co_name), _call_on(code, line)
    is_known_sync = (call or _call_on(*locations[0])) not in (None, *_COPIES)
    return Look(at, was_starved, place, call, is_known_sync, is_idle, is_blocked, is_fair)


class Tally:
    """Adds up the looks of one search."""

    def __init__(self) -> None:
        self._looks = self._starved = 0
        self._last_wait: Frame | None = None  # where the host was when the device last had work
        self._waits: dict[Frame, Look] = {}
        self._blocked: Counter[Frame] = Counter()
        self._blocked_while_idle: Counter[Frame] = Counter()
        self._starved_after: Counter[Frame | None] = Counter()
        self._busy_at: Counter[Frame | None] = Counter()
        self._idle_at: Counter[Frame] = Counter()

    def add(self, look: Look) -> None:
        self._looks += 1
        self._starved += look.was_starved
        self._starved_after[self._last_wait] += look.was_starved
        if look.is_idle:
            if look.place is not None:
                self._idle_at[look.place] += look.was_starved and look.is_fair
                self._blocked_while_idle[look.place] += look.is_blocked
            return
        self._busy_at[look.place] += 1
        if look.place is not None and (look.is_blocked or look.is_known_sync):
            self._last_wait, self._waits[look.place] = look.place, look
            self._blocked[look.place] += 1
        elif not look.was_starved:
            self._last_wait = None

    def _is_sync(self, place: Frame, look: Look) -> bool:
        """A launch blocks only now and then. A sleep goes on once the device has run dry."""
        blocks = self._blocked[place] >= 2 / 3 * self._busy_at[place]
        ends = self._blocked_while_idle[place] < self._starved_after[place] / 2
        return look.is_known_sync or (blocks and (ends or look.call in _COPIES))

    def syncs(self) -> list[Sync]:
        found = [
            Sync(
                **place.to_json(),
                share=round(self._starved_after[place] / max(self._starved, 1), 3),
                call=look.call,
                is_copy=look.call in _COPIES,
                blocked_share=round(blocked / self._looks, 3),
            )
            for place, look in self._waits.items()
            if (blocked := self._blocked[place]) >= _LEAST_LOOKS and self._is_sync(place, look)
        ]
        return sorted(found, key=lambda sync: (-sync.share, -sync.blocked_share))[:3]

    def starving_lines(self) -> list[SampledLine]:
        """Brief work that holds the GIL is missed, so their shares are of all the starved time."""
        return [
            SampledLine(**place.to_json(), share=round(count / self._starved, 3))
            for place, count in self._idle_at.most_common(3)
            if count >= max(_LEAST_LOOKS, self._starved / 5)
        ]


class SyncSearch:
    """Each search has a thread of its own, since a poll blocks while the launch queue is full."""

    def __init__(self, sources: EvidenceSources, faults: Faults) -> None:
        self.tally = Tally()
        self._sources = sources
        self._faults = faults
        self._looks: deque[Look] = deque()
        self._share = 0.0  # of the step time, as the last search began
        self._ended_at: float | None = -_REST_SECONDS  # None during a search

    def consider(self, share: float, step_seconds: float, now: float) -> None:
        """`share` is that of the latest steps in which a sync or a copy may have cost time."""
        has_rested = self._ended_at is not None and now >= self._ended_at + _REST_SECONDS
        if share >= self._share + _SHARE and has_rested:
            self._share, self._ended_at, self.tally = share, None, Tally()
            gap = max(step_seconds / _LOOKS_IN_A_STEP, _LEAST_GAP_SECONDS)
            start_thread("otel-train-syncs", lambda: self._search(gap))

    def take(self, until: float) -> Iterable[Look]:
        while self._looks and self._looks[0].at <= until:
            yield self._looks.popleft()

    def _search(self, gap: float) -> None:
        chance = random.Random()  # not the script's generator
        # A device that has failed raises here, and the script's next call to it will say so.
        with self._faults.shield("device", "looking for syncs"), suppress(RuntimeError):
            if (is_idle_after := self._sources.device_asker()) is not None:
                for _ in takewhile(lambda _: self._faults.active, range(_LOOKS)):
                    thread = self._sources.training_thread()
                    if look := _look(is_idle_after, chance.uniform(0, 2 * gap), thread):
                        self._looks.append(look)
        self._ended_at = time.perf_counter()
