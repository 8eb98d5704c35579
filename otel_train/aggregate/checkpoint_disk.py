"""Follows the checkpoints' disk, which fills one checkpoint at a time unless they are rotated."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from otel_train.core.resources import DiskRecord, Save

_FEWEST_KEPT = 4  # in a row, for the disk to be growing
_LATEST = 13  # whose sizes and times give the pace
# Until a script deletes one, nothing shows how many it means to keep. So there is a time left only
# once the room is for less than this share of those that it has kept in a row.
_ROOM_SHARE = 0.1
# The room must fall by this share of a checkpoint's own size, for the checkpoint to be the cause.
_OWN_SHARE = 0.3
_OVERDUE_INTERVALS = 3


@dataclass
class _Checkpoint:
    """One checkpoint, and the room that it left."""

    save: Save
    size: int
    free: int  # the most that was seen before the next one, so after any deletion
    readings: int = 1
    last_free: int = 0
    replaces_another: bool = False


class Checkpoints:
    """The latest checkpoints on one disk. The background thread uses it."""

    def __init__(self) -> None:
        self._latest: deque[_Checkpoint] = deque(maxlen=_LATEST)
        self._kept_earlier = 0  # in a row, up to the first of those
        self._free = 0
        self._needs_room = True  # it does not if the script deletes or overwrites the last first

    def add(self, record: DiskRecord) -> None:
        self._free, save, size = record.use.free, record.save, record.saved_bytes
        last = self._latest[-1] if self._latest else None
        if save.has_failed:
            self._needs_room = True
        elif last is not None and last.save.updates == save.updates:
            last.free = max(last.free, self._free) if last.save == save else self._free
            last.save, last.size, last.readings = save, size, last.readings + 1
        else:
            if last is not None and size:
                self._needs_room = last.save.paths != save.paths and last.free >= size
            if len(self._latest) == _LATEST:
                has_piled_up = _piles_up(self._latest[0], self._latest[1])
                self._kept_earlier = self._kept_earlier + 1 if has_piled_up else 0
            self._latest.append(_Checkpoint(save, size, self._free))
        if self._latest and not save.has_failed:
            self._latest[-1].last_free = self._free
            self._latest[-1].replaces_another |= record.has_deleted

    def room(self) -> float | None:
        """For how many more of the last one's size."""
        size = self._latest[-1].size if self._latest else 0
        return self._free / size if size and self._needs_room else None

    def growth(self, now: float) -> tuple[float, float | None] | None:
        """The bytes a second and, if it is near, the time until a checkpoint will not fit."""
        kept = self._kept()
        if len(kept) < _FEWEST_KEPT:
            return None
        fall = median(earlier.free - later.free for earlier, later in pairwise(kept))
        interval = (kept[-1].save.ended_at - kept[0].save.ended_at) / (len(kept) - 1)
        fitting, since = self._free // fall, now - self._latest[-1].save.ended_at
        if since > _OVERDUE_INTERVALS * interval:
            return None
        count = len(kept) + (self._kept_earlier if kept[0] is self._latest[0] else 0)
        if kept[-1].free // fall / count >= _ROOM_SHARE:
            return fall / interval, None
        return fall / interval, fitting * interval + max(interval - since, 0.0)

    def _kept(self) -> list[_Checkpoint]:
        """The latest ones that each left less room than the one before, and that one."""
        settled = list(self._latest)
        if settled and settled[-1].readings == 1:
            settled.pop()  # the script may be about to delete an old one
        first = len(settled) - 1
        while first > 0 and _piles_up(*settled[first - 1 : first + 1]):
            first -= 1
        return settled[first:]


def _piles_up(earlier: _Checkpoint, later: _Checkpoint) -> bool:
    fall = earlier.free - later.free
    if not later.size:  # then the room must have gone as it was saved, and not before
        return earlier.last_free - later.free > fall / 2 > 0
    is_beside = earlier.save.paths != later.save.paths and not later.replaces_another
    return is_beside and fall > _OWN_SHARE * later.size
