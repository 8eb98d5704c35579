"""A run's settings by name, and how they differ: between runs, and across a run's restarts."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from otel_train.runlog.offline.history import History, Part

UNSET = "(not set)"
UNKNOWN = "(not recorded)"
# Where a setting comes from. What the script chose comes first, and what otel-train found last.
CONFIG, ARGUMENT, TRAINER, OPTIMIZER, FOUND = ORIGINS = (
    "config",
    "argument",
    "trainer",
    "optimizer",
    "found",
)
_INFO = (
    "model",
    "device",
    "dtype",
    *(f"{n}_size" for n in ("world", "dp", "pp", "tp", "cp", "ep")),
)
_OPTION = re.compile(r"--?[A-Za-z]")
# As Hydra and OmegaConf take their overrides.
_OVERRIDE = re.compile(r"\+*([A-Za-z_][\w./-]*)=(.*)", re.DOTALL)


class Value(NamedTuple):
    """A setting's value in one run."""

    text: str
    meaning: object  # equal for `1e-4` and `0.0001`


# By origin and name. An origin that the log has no record of is absent.
Settings = Mapping[str, Mapping[str, Value]]


class Comparison(NamedTuple):
    """A table with a column for each run or start, and a row for each setting that differs."""

    title: str
    headings: list[str]
    rows: dict[str, list[str]]
    is_complete: bool  # False if a log is from a release that kept only `config=`


def _value(stored: Any) -> Value:
    text = stored if isinstance(stored, str) else json.dumps(stored, ensure_ascii=False)
    word = text.lower().replace("none", "null")
    if word in ("true", "false", "null"):
        return Value(text, word)
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            number = kind(text)
            return Value(text, number if number == number else "NaN")
    return Value(text or '""', text)


def _flat(stored: Any, path: str) -> dict[str, Value]:
    """A component's class stands under its own name, where another run may have null."""
    if isinstance(stored, list) and stored and all(isinstance(item, dict) for item in stored):
        stored = {str(index): item for index, item in enumerate(stored)}
    if not isinstance(stored, dict) or (path and not stored):
        return {path or "config": _value(stored)}
    names = {key: f"{path}.{key}".removesuffix(".class") if path else key for key in stored}
    inner = (_flat(item, names[key]) for key, item in stored.items())
    return {name: value for flat in inner for name, value in flat.items()}


def _arguments(words: Sequence[str]) -> dict[str, Value]:
    """With no parser to ask, an option takes the words up to the next one. A flag is true."""
    found: dict[str, list[str]] = {}
    values: list[str] | None = None  # of the option that is open
    positions = 0
    for word in words:
        if _OPTION.match(word):
            name, equals, value = word.partition("=")
            values = found.setdefault(name, [])
            if equals:
                values.append(value)
                values = None
        elif (override := _OVERRIDE.fullmatch(word)) and values != []:
            found[override[1]], values = [override[2]], None
        elif values is not None:
            values.append(word)
        else:
            positions += 1
            found[f"argument {positions}"] = [word]
    return {name: _value(" ".join(own) if own else True) for name, own in found.items()}


def _found(part: Part) -> Iterator[tuple[str, Any]]:
    opening, recorded = part.opening, part.settings or {}
    yield "script", recorded.get("script")
    yield from ((name, opening.get("info", {}).get(name)) for name in _INFO)
    yield from ((name, opening.get(name)) for name in ("parameters", "git_commit", "tags"))
    for versions in (opening.get("versions"), recorded.get("versions")):
        yield from versions.items() if isinstance(versions, dict) else ()


def settings_of(part: Part) -> Settings:
    recorded = part.settings or {}
    settings = {}
    if (config := part.opening.get("config")) or recorded:
        settings[CONFIG] = _flat(config or {}, "")
    if isinstance(words := recorded.get("arguments"), list):
        settings[ARGUMENT] = _arguments(list(map(str, words)))
    if trainer := recorded.get("trainer"):
        settings[TRAINER] = _flat(trainer, "trainer")
    if isinstance(optimizers := recorded.get("optimizers"), list):
        names = ["optimizer", *(f"optimizer_{n + 1}" for n in range(1, len(optimizers)))]
        settings[OPTIMIZER] = _flat(dict(zip(names, optimizers, strict=False)), "")
    settings[FOUND] = {f"[{n}]": Value(str(v), str(v)) for n, v in _found(part) if v}
    return settings


def last_start(history: History) -> Part:
    """The last that has stepped, since one that has not may know no trainer, layout or dtype."""
    return next((part for part in reversed(history.parts) if part.steps), history.parts[-1])


def all_settings(history: History) -> list[tuple[str, str]]:
    settings = settings_of(last_start(history))
    return [(name, value.text) for own in settings.values() for name, value in own.items()]


def names_in(runs: Sequence[Settings]) -> Iterator[tuple[str, str]]:
    """The origin and the name of each setting that any of them has."""
    for origin in ORIGINS:
        names = dict.fromkeys(name for run in runs for name in run.get(origin, ()))
        yield from ((origin, name) for name in names)


def _differences(title: str, columns: Sequence[tuple[str, Part]]) -> Comparison:
    runs = [settings_of(part) for _, part in columns]
    rows = {}
    for origin, name in names_in(runs):
        values = [_cell(run, origin, name) for run in runs]
        if len({value.meaning for value in values if value}) > 1:
            key = f"{name} ({origin})" if name in rows else name
            rows[key] = [value.text if value else UNKNOWN for value in values]
    is_complete = all(part.settings for _, part in columns)
    return Comparison(title, [heading for heading, _ in columns], rows, is_complete)


def _cell(run: Settings, origin: str, name: str) -> Value | None:
    """None if it is not known. That holds for whatever otel-train has not found."""
    if origin not in run:
        return None
    return run[origin].get(name, None if origin == FOUND else Value(UNSET, None))


def comparisons(runs: Sequence[tuple[str, History]]) -> list[Comparison]:
    found = []
    if len(runs) > 1:
        found.append(_differences("Between runs", [(name, last_start(h)) for name, h in runs]))
    for name, history in runs:
        parts = [part for part in history.all_parts if part.steps]
        if len(parts) > 1:
            changed = [
                (f"from step {part.first_step:,}", part)
                for index, part in enumerate(parts)
                if not index or settings_of(part) != settings_of(parts[index - 1])
            ]
            found.append(_differences(f"Across the restarts of {name}", changed))
    return found
