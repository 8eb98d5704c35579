"""The iterable that `run.track` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class _Tracked(Generic[T]):
    """Can be iterated again for each epoch, and has the attributes of what it wraps."""

    def __init__(
        self, iterable: Iterable[T], begin: Callable[[], Any], end: Callable[[Any], Any]
    ) -> None:
        self._iterable = iterable
        self._begin = begin
        self._end = end
        self._iterator: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        items = self._waiting_for(iter, self._iterable)
        while (item := self._waiting_for(next, items, self)) is not self:
            yield item

    def __next__(self) -> T:
        if self._iterator is None:
            self._iterator = self._waiting_for(iter, self._iterable)
        item: T = self._waiting_for(next, self._iterator)
        return item

    def _waiting_for(self, function: Callable[..., Any], *args: Any) -> Any:
        token = self._begin()
        try:
            return function(*args)
        finally:
            self._end(token)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterable"), name)


class _TrackedSized(_Tracked[T]):
    """A tracked iterable that keeps the `len` of the original."""

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]


def tracked(
    iterable: Iterable[T], begin: Callable[[], Any], end: Callable[[Any], Any]
) -> Iterable[T]:
    return (_TrackedSized if isinstance(iterable, Sized) else _Tracked)(iterable, begin, end)
