"""Turns a script's config into plain values that are safe to store."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import decimal
import enum
import math
import re
import types
import uuid
from collections.abc import Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any

MASK = "***"
_MAX_DEPTH = 12
_MAX_ITEMS = 1000
_SECRET_WORDS = re.compile(
    r"pass(word|wd|phrase)s?|pwd|secrets?|credentials?|authorization|cookies?|dsn|webhook"
    r"|(api|access|private)keys?|(access|auth|api|hf)token"
)
# What makes a `…_key` a secret, and a `…_token` a part of a vocabulary.
_KEY_KINDS = {"api", "access", "private", "ssh", "account", "auth", "license", "signing", "wandb"}
_KEY_KINDS |= {"encryption", "openai", "anthropic", "aws", "hf", "comet", "subscription"}
_TOKEN_KINDS = {"pad", "eos", "bos", "unk", "sep", "cls", "mask", "per", "start", "end", "stop"}
_TOKEN_KINDS |= {"eod", "eot", "image", "video", "audio", "special", "next", "first", "last"}
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]+(?=@)")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=([^\s&;]+)")
_AS_TEXT = (PurePath, datetime.date, datetime.timedelta, decimal.Decimal, uuid.UUID, range)


def is_secret(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if not words or any(map(_SECRET_WORDS.fullmatch, words)):
        return bool(words)
    before = words[-2] if len(words) > 1 else ""
    if words[-1] in ("key", "keys"):
        return before in _KEY_KINDS
    return words[-1] == "auth" or (words[-1] == "token" and before not in _TOKEN_KINDS)


def json_number(value: float | None) -> float | str | None:
    """JSON has no word for these, so they are the strings that `float` and JavaScript read."""
    if value is None or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def read_config(name: str, value: Any) -> dict[str, Any]:
    if _fields(value) is None:
        raise TypeError(
            f"{name} must be a mapping, a dataclass, a pydantic model or an argparse namespace, "
            f"not {type(value).__name__}"
        )
    result: dict[str, Any] = _plain(value, ())
    return result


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
        return _scrubbed(value)
    if id(value) in parents or len(parents) > _MAX_DEPTH:
        return "<nested>"
    parents = (*parents, id(value))
    if (fields := _fields(value)) is not None:
        return {str(key): _entry(fields, key, parents) for key in fields}
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray | range):
        return _items(sorted(value, key=str) if isinstance(value, Set) else value, parents)
    kind = type(value)
    if kind.__module__ == "numpy" and getattr(value, "size", _MAX_ITEMS) < _MAX_ITEMS:
        return _plain(value.tolist(), parents)
    if isinstance(value, _AS_TEXT) or (kind.__module__ == "torch" and kind.__name__.islower()):
        return _scrubbed(str(value))  # torch's dtype and device
    # Not its repr, which may hold a secret or an address, or wait for a device.
    return f"<{getattr(value, '__qualname__', kind.__name__)}>"


def _entry(fields: Mapping[Any, Any], key: Any, parents: tuple[int, ...]) -> Any:
    try:
        value = fields[key]
        # A flag or an empty value gives nothing away.
        if is_secret(str(key)) and value not in (None, "") and not isinstance(value, bool):
            return MASK
        return _plain(value, parents)
    except Exception:  # such as an OmegaConf value that is missing
        return "<unreadable>"


def _items(values: Sequence[Any], parents: tuple[int, ...]) -> list[Any]:
    items: list[Any] = []
    for index in range(min(len(values), _MAX_ITEMS)):
        option = items[-1] if items and isinstance(items[-1], str) else ""
        follows_secret = option.startswith("--") and "=" not in option and is_secret(option)
        items.append(MASK if follows_secret else _plain(values[index], parents))
    return items + [f"<{len(values) - _MAX_ITEMS} more>"] * (len(values) > _MAX_ITEMS)


def _scrubbed(text: str) -> str:
    """Without the password of a URL, or a secret in a query string or a command line."""
    text = _URL_PASSWORD.sub(MASK, text) if "@" in text else text
    return _ASSIGNMENT.sub(lambda m: f"{m[1]}={MASK}" if is_secret(m[1]) else m[0], text)
