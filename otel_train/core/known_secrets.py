"""Masks the very values of the process's secrets, in text where nothing else gives them away."""

from __future__ import annotations

import functools
import json
import os
import re
import sys
import urllib.parse
from collections.abc import Iterator
from itertools import pairwise

from otel_train.core.masking import MASK, is_secret, masked, name_words, without_scheme

# A shorter value would be found in any text. One of up to 7 is masked only as a whole word.
_LEAST_LENGTH = 4
_UNMISTAKABLE_LENGTH = 8
# Under a name such as SECRET_BACKEND, a value this long is taken for a secret all the same.
_RANDOM_LENGTH = 16
# Under such a name, a path only says where the secret is. The shell's PWD is one of them.
_PLACE_WORDS = {"pwd", "oldpwd", "file", "path", "dir", "credentials"}
# This much of a text is searched beyond what is kept of it, so that no secret is cut in two.
_MARGIN = 65536

_values: frozenset[str] = frozenset()


def remember(name: str, value: str) -> None:
    """Take note of a setting's value if its name makes it a secret, or else of those within it."""
    global _values
    found = {value} if _is_credential(name, value) else set()
    found.update(_masked_parts(value))
    # A header's token is also quoted without its scheme, and a password without its user's name.
    found = {without_scheme(own) for own in found}
    found.update([own.partition(":")[2] for own in found])
    found.update([urllib.parse.unquote(own) for own in found])
    # A password such as "password" must not hide the names by which other secrets are found.
    kept = {own for own in found if len(own) >= _LEAST_LENGTH and not _is_only_a_name(own)}
    _values = _values | kept if kept - _values else _values


def remember_surroundings() -> None:
    """Take note of the secrets in the environment and on the command line, as they now are."""
    words = list(map(str, sys.argv))
    options = [(name, value) for name, value in pairwise(words) if name.startswith("-")]
    given = [(name, value) for name, value in options if "=" not in name and value[:2] != "--"]
    _remember_all((*os.environ.copy().items(), *given, ("", repr(words))))


def without_known(text: str) -> str:
    return _pattern(_values).sub(MASK, text) if _values else text


def concealed(text: str) -> str:
    """The text, less the secrets that are known and those that `masked` finds."""
    return masked(without_known(text))


def excerpt(text: str, length: int) -> str:
    """The beginning of a message. It is masked before it is cut, or half a secret would stay."""
    remember_surroundings()
    return concealed(text[: length + _MARGIN])[:length]


@functools.lru_cache(1)
def _remember_all(settings: tuple[tuple[str, str], ...]) -> None:
    for name, value in settings:
        remember(name, value.strip())


def _is_credential(name: str, value: str) -> bool:
    if not is_secret(name, value):
        return False
    last = name_words(name)[-1]
    if last in _PLACE_WORDS and value.startswith(("/", "~", ".")):
        return False
    return is_secret(last) or last in ("key", "keys", "pass") or len(value) >= _RANDOM_LENGTH


def _is_only_a_name(value: str) -> bool:
    return value.isalpha() and is_secret(value)


def _masked_parts(text: str) -> Iterator[str]:
    first, *kept = masked(text).split(MASK)
    position = len(first)
    for index, piece in enumerate(kept, 1):
        end = len(text) - len(piece) if index == len(kept) else text.find(piece, position + 1)
        yield text[position : max(end, position)]
        position = max(end, position) + len(piece)


@functools.lru_cache(1)
def _pattern(values: frozenset[str]) -> re.Pattern[str]:
    """Each value as it is, and as a repr, JSON or a URL would quote it. The longest come first."""
    forms = {
        form
        for value in values
        for form in (
            value,
            repr(value)[1:-1],
            json.dumps(value)[1:-1],
            urllib.parse.quote(value, safe="", errors="replace"),
            urllib.parse.quote_plus(value, errors="replace"),
        )
    }
    return re.compile(
        "|".join(
            re.escape(form) if len(form) >= _UNMISTAKABLE_LENGTH else _as_word(form)
            for form in sorted(forms, key=len, reverse=True)
        )
    )


def _as_word(text: str) -> str:
    return rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])"
