"""Counts the users of a change to the process, so that it is made once and undone by the last."""

from __future__ import annotations

from collections.abc import Callable
from threading import RLock
from typing import Generic, TypeVar

T = TypeVar("T")
Undo = Callable[[], object]

_changing = RLock()


class Users(Generic[T]):
    """The users of something that is installed for the first, and undone after the last."""

    def __init__(self, install: Callable[[], Undo]) -> None:
        # Replaced and never changed, so that any thread may go through it.
        self.all: tuple[T, ...] = ()
        self._install = install
        self._undo: Undo | None = None

    def add(self, user: T) -> None:
        with _changing:
            if self._undo is None:
                self._undo = self._install()
            self.all = (*self.all, user)

    def remove(self, user: T) -> None:
        with _changing:
            self.all = tuple(other for other in self.all if other != user)
            if not self.all and self._undo is not None:
                undo, self._undo = self._undo, None
                undo()
