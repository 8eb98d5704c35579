"""Turns a script's config into plain values that are safe to store."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import decimal
import enum
import hashlib
import json
import re
import sys
import types
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import count, pairwise
from pathlib import PurePath
from typing import Any

from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.known_secrets import concealed, remember, remember_surroundings
from otel_train.core.masking import MASK, is_secret, masked
from otel_train.core.stored import json_number

_MAX_DEPTH = 12
_MAX_ITEMS = 1000
# Of settings that nobody has passed to us: in one container, in all of them, and in one text.
_FOUND_ITEMS, _FOUND_VALUES, _FOUND_CHARACTERS = 300, 3000, 2000
_NAME = re.compile(r"[\w.-]+")
_VOLATILE = re.compile(r"(-+|\+*)([\w.-]*[._-])?(local[-_]rank|resume[\w.-]*|ckpt[-_]path)")
_AS_TEXT = (PurePath, datetime.date, datetime.timedelta, decimal.Decimal, uuid.UUID, range)


def read_config(name: str, value: Any) -> dict[str, Any]:
    if _fields(value) is None:
        raise TypeError(
            f"{name} must be a mapping, a dataclass, a pydantic model or an argparse namespace, "
            f"not {type(value).__name__}"
        )
    remember_surroundings()
    _plain(value, ())  # which finds its secrets, so that the next pass masks them everywhere
    result: dict[str, Any] = _plain(value, ())
    return result


def read_found_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As `read_config`, for a trainer's settings, which may hold a vocabulary or a dataset."""
    visits = count()
    return read_config("settings", {k: _pruned(v, visits, 0) for k, v in settings.items()})


def _pruned(value: Any, visits: Iterator[int], depth: int) -> Any:
    """A copy of bounded size. It calls no `__getitem__` of the script's, and no resolver."""
    next(visits)
    if type(value).__module__ in ("omegaconf.dictconfig", "omegaconf.listconfig"):
        value = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
    if isinstance(value, str):
        return value if len(value) <= _FOUND_CHARACTERS else f"<{len(value):,} characters>"
    if isinstance(value, Mapping | Sequence | Set):
        if not isinstance(value, dict | list | tuple | set | frozenset):
            return f"<{type(value).__name__}>"
        items: Any = value
    elif (items := _fields(value)) is None:
        return value
    elif dataclasses.is_dataclass(value):  # its class may be the very choice, as in torchtitan
        items = {"class": type(value).__qualname__, **items}
    if len(items) > _FOUND_ITEMS or depth > _MAX_DEPTH or next(visits) > _FOUND_VALUES:
        return f"<{len(items):,} items>"
    if isinstance(items, dict):
        return {key: _pruned(item, visits, depth + 1) for key, item in items.items()}
    ordered = sorted(items, key=str) if isinstance(items, Set) else items
    return [_pruned(item, visits, depth + 1) for item in ordered]


def is_volatile(name: str) -> bool:
    """Whether an option or a setting of this name differs between ranks, or after a resume."""
    return _VOLATILE.fullmatch(name) is not None


def config_digest(config: Any) -> str:
    """Equal for two stored configs that differ in no more than their volatile settings."""

    def stable(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return {name: stable(item) for name, item in value.items() if not is_volatile(name)}

    text = json.dumps(stable(config or {}), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_fields") or hasattr(type(value), "__fields__"):
        return dict(iter(value))
    return None


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return json_number(float(value))
    if isinstance(value, str):
        return _text(value)
    if id(value) in parents or len(parents) > _MAX_DEPTH:
        return "<nested>"
    parents = (*parents, id(value))
    if (fields := _fields(value)) is not None:
        return _entries(fields, parents)
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray | range):
        return _items(sorted(value, key=str) if isinstance(value, Set) else value, parents)
    kind = type(value)
    if kind.__module__ == "numpy" and getattr(value, "size", _MAX_ITEMS) < _MAX_ITEMS:
        return _plain(value.tolist(), parents)
    if isinstance(value, _AS_TEXT) or (kind.__module__ == "torch" and kind.__name__.islower()):
        return _text(str(value))  # torch's dtype and device
    # Not its repr, which may hold a secret or an address, or wait for a device.
    return f"<{getattr(value, '__qualname__', kind.__name__)}>"


def _text(text: str) -> str:
    remember("", text)
    return concealed(text)


def _entries(fields: Mapping[Any, Any], parents: tuple[int, ...]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    uses: Counter[str] = Counter()
    for key in fields:
        try:
            value = _under(str(key), _plain(fields[key], parents))
        except Exception:  # such as an OmegaConf value that is missing
            pass_on_interruption()
            value = "<unreadable>"
        name = _text(str(key))
        uses[name] += 1  # two URLs may differ in their passwords alone
        entries[name if uses[name] == 1 else f"{name} ({uses[name]})"] = value
    # A record such as {"name": "HF_TOKEN", "value": ...}
    keys = {key.lower(): key for key in entries}
    for label in ("name", "key", "header"):
        if label in keys and "value" in keys:
            entries[keys["value"]] = _under(str(entries[keys[label]]), entries[keys["value"]])
    return entries


def _under(name: str, value: Any) -> Any:
    """A plain value as it may be stored under this name. An empty one gives nothing away."""
    text = "" if isinstance(value, list | dict) else str(value)
    if value == "" or not is_secret(name, text):
        return value
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str | int) and not isinstance(item, bool):
            remember(name, str(item))
    for key, item in value.items() if isinstance(value, dict) else ():
        if isinstance(item, str):
            remember(f"{name} {key}", item)
    return MASK


def _items(values: Sequence[Any], parents: tuple[int, ...]) -> list[Any]:
    items = [_plain(values[index], parents) for index in range(min(len(values), _MAX_ITEMS))]
    if all(isinstance(item, str) for item in items):  # it may be a command
        remember("", repr(items))
    for index, (option, item) in enumerate(pairwise(items.copy()), 1):
        if not isinstance(option, str) or not _NAME.fullmatch(option):
            continue
        if option.startswith("-"):
            if masked(f"{option} {item}") != f"{option} {masked(str(item))}":
                items[index] = MASK
        elif len(items) == 2:  # a name and its value, as headers are given
            items[index] = _under(option, item)
    if len(values) > _MAX_ITEMS:
        items.append(f"<{len(values) - _MAX_ITEMS} more>")
    return items
