"""Weak containers that run no Python code when an object in them is freed.

Those in `weakref` do. If a signal's handler runs just then, Python discards what it raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakIdentityMap(Generic[K, V]):
    """Maps objects, by their identity, for as long as they live."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def __getitem__(self, key: K) -> V:
        return self._entries[id(key)][1]

    def __setitem__(self, key: K, value: V) -> None:
        # The callback is given the dead reference, which `pop` takes for its default.
        self._entries[id(key)] = weakref.ref(key, partial(self._entries.pop, id(key))), value

    def get(self, key: K) -> V | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def discard(self, key: K) -> None:
        self._entries.pop(id(key), None)

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __iter__(self) -> Iterator[K]:
        keys = [reference() for reference, _ in self._entries.copy().values()]
        return (key for key in keys if key is not None)

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries.clear()


class WeakIdentitySet(Generic[K]):
    """Holds objects, by their identity, for as long as they live."""

    def __init__(self, members: Iterable[K] = ()) -> None:
        self._members: WeakIdentityMap[K, None] = WeakIdentityMap()
        self.update(members)

    def add(self, member: K) -> None:
        self._members[member] = None

    def update(self, members: Iterable[K]) -> None:
        for member in members:
            self.add(member)

    def discard(self, member: K) -> None:
        self._members.discard(member)

    def clear(self) -> None:
        self._members.clear()

    def __contains__(self, member: object) -> bool:
        return member in self._members

    def __iter__(self) -> Iterator[K]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)
