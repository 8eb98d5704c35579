"""Numbers the parameter groups of a model's optimizers, in the order of their first steps."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import count
from typing import Any

MAX_GROUPS = 8


class Holder:
    """One optimizer's labels. The thread that steps it uses them."""

    def __init__(self) -> None:
        # The id of the optimizer's list of groups, or None if they have yet to be given labels.
        self.groups: int | None = None
        self.labels: list[str | None] = []
        # How many backwards had reached the model when it last stepped.
        self.stepped_after = -1
        self.was_replaced = False
        # It has stepped since another took its labels, so both are in use.
        self.has_returned = False


class GroupLabels:
    """A rebuilt optimizer takes over the old one's labels. One that steps beside it gets its own.

    Only the order of the steps decides, and not which objects are alive or what a shard holds. So
    ranks that run the same loop arrive at the same labels. The training thread uses it.
    """

    def __init__(self) -> None:
        self._labels: dict[Hashable, str] = {}
        self._holders: dict[Hashable, Holder] = {}

    def claim(self, holder: Holder, index: int, group: dict[str, Any]) -> str | None:
        """None once the labels are used up."""
        anchor = id(group["params"][0]) if group["params"] else f"empty {index}"
        keys = ((anchor, turn) for turn in count())
        key = next(key for key in keys if self._is_free(key, holder))
        if (label := self.label(key)) is not None:
            if (earlier := self._holders.get(key, holder)) is not holder:
                earlier.groups, earlier.was_replaced = None, True
            self._holders[key] = holder
        return label

    def label(self, key: Hashable) -> str | None:
        if len(self._labels) < MAX_GROUPS:
            return self._labels.setdefault(key, str(len(self._labels)))
        return self._labels.get(key)

    def _is_free(self, key: Hashable, claimant: Holder) -> bool:
        holder = self._holders.get(key, claimant)
        if holder is claimant:
            return True
        return not holder.has_returned and holder.stepped_after != claimant.stepped_after
