"""Frozen dataclasses that are stored as JSON, and that every later release must read back."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

_Record = TypeVar("_Record", bound="Stored")
_Reader = Callable[[Any], Any]  # raises TypeError for a value of another type
_PLAIN_TYPES: dict[Any, set[type]] = {float: {float, int}, int: {int}}  # which need no reader


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stored:
    """A record whose JSON has exactly the keys that the record was made with.

    A default is therefore never written, and says only what a missing key means. A record that was
    read from JSON keeps the keys that it does not know, and the values that it cannot use.
    """

    def __new__(cls: type[_Record], **given: Any) -> _Record:
        record = super().__new__(cls)
        vars(record)["_given"] = given
        return record

    def revised(self: _Record, **changes: Any) -> _Record:
        """Use this in place of `dataclasses.replace`, which would write out every default."""
        record = dataclasses.replace(self, **changes)
        vars(record)["_given"] = vars(self)["_given"] | changes
        return record

    def to_json(self) -> dict[str, Any]:
        return {name: _to_json(value) for name, value in vars(self)["_given"].items()}

    @classmethod
    def from_json(cls: type[_Record], value: Any) -> _Record | None:
        """A value of the wrong type counts as missing. None if a required field is missing."""
        if not isinstance(value, dict):
            return None
        fields, readers = {}, cls._readers()
        for name in value.keys() & readers.keys():
            with contextlib.suppress(TypeError):
                fields[name] = readers[name](value[name])
        try:
            record = cls(**fields)
        except TypeError:
            return None
        vars(record)["_given"] = value
        return record

    @classmethod
    @functools.cache
    def _readers(cls) -> dict[str, _Reader]:
        return {name: _reader(hint) for name, hint in typing.get_type_hints(cls).items()}


def json_number(value: float | None) -> float | str | None:
    """JSON has no word for these, so they are the strings that `float` and JavaScript read."""
    if value is None or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _to_json(value: Any) -> Any:
    if hasattr(value, "to_json"):
        return value.to_json()
    if isinstance(value, Mapping):
        return {key: _to_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(part) for part in value]
    return json_number(value) if isinstance(value, float) else value


def _reader(hint: Any) -> _Reader:
    """For `T | None`, `Sequence[T]`, `Mapping[str, T]`, a class with `from_json`, or a scalar."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        read = _reader(arguments[0])
        return lambda value: None if value is None else read(value)
    if origin is Mapping:
        read = _reader(arguments[1])
        return lambda value: {key: read(part) for key, part in _checked(value, dict).items()}
    if origin is not None:
        read = _reader(arguments[0])
        # A profile has hundreds of numbers, and a job may have thousands of profiles.
        plain = _PLAIN_TYPES.get(arguments[0], set())
        return lambda value: (
            value if plain.issuperset(map(type, _checked(value, list))) else list(map(read, value))
        )
    if hasattr(hint, "from_json"):
        return lambda value: _checked(hint.from_json(value), hint)
    return {float: _number, int: _whole}.get(hint, lambda value: _checked(value, hint))


def _whole(value: Any) -> int:
    """JSON has one type of number, so a count may come as 3.0."""
    if type(value) is float and math.isfinite(value):
        return round(value)
    return int(_checked(value, int))


def _number(value: Any) -> Any:
    if value in ("NaN", "Infinity", "-Infinity"):
        return float(value)
    return _checked(value, int, float)


def _checked(value: Any, *allowed: type) -> Any:
    if type(value) not in allowed:
        raise TypeError(f"expected {allowed[0].__name__}")
    return value
