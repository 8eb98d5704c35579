"""Lets one part announce that something has happened, without knowing who cares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, ParamSpec

P = ParamSpec("P")


class Subscribers(Generic[P]):
    """The functions to call when one thing happens, in the order in which they were added.

    They run on the thread where it happens. Code that runs in every step loops over `all` itself,
    which costs no call while there are none.
    """

    def __init__(self) -> None:
        # Replaced and never changed, so that a subscriber may remove itself as it is called.
        self.all: tuple[Callable[P, object], ...] = ()

    def add(self, subscriber: Callable[P, object]) -> None:
        self.all = (*self.all, subscriber)

    def remove(self, subscriber: Callable[P, object]) -> None:
        self.all = tuple(other for other in self.all if other != subscriber)

    def notify(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for subscriber in self.all:
            subscriber(*args, **kwargs)
