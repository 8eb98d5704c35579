"""How configs differ: between runs, and across a run's restarts."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from otel_train.runlog.offline.history import History
from otel_train.runlog.rows import Row

UNSET = "(not set)"
_LAYOUT = ("world_size", "dp_size", "pp_size", "tp_size", "cp_size", "ep_size", "device", "dtype")


class Comparison(NamedTuple):
    title: str
    headings: list[str]
    rows: dict[str, list[str]]


def _flat(value: Any, path: str) -> dict[str, str]:
    if not isinstance(value, dict) or (path and not value):
        return {path or "config": json.dumps(value, ensure_ascii=False)}
    inner = (_flat(item, f"{path}.{key}" if path else key) for key, item in value.items())
    return {name: text for flat in inner for name, text in flat.items()}


def settings(opening: Row) -> dict[str, str]:
    """The config and, in brackets, what else may differ."""
    info, versions = opening.get("info", {}), opening.get("versions")
    others = {name: info.get(name) for name in _LAYOUT}
    others |= {name: opening.get(name) or None for name in ("parameters", "git_commit", "tags")}
    others |= versions if isinstance(versions, dict) else {}
    known = {f"[{name}]": str(value) for name, value in others.items() if value is not None}
    return _flat(opening.get("config") or {}, "") | known


def _differences(title: str, columns: Sequence[tuple[str, Row]]) -> Comparison:
    flats = [settings(opening) for _, opening in columns]
    names = dict.fromkeys(name for flat in flats for name in flat)
    rows = {name: [flat.get(name, UNSET) for flat in flats] for name in names}
    differing = {name: texts for name, texts in rows.items() if len(set(texts)) > 1}
    return Comparison(title, [heading for heading, _ in columns], differing)


def comparisons(runs: Sequence[tuple[str, History]]) -> list[Comparison]:
    found = []
    if len(runs) > 1:
        found.append(_differences("Between runs", [(n, history.opening) for n, history in runs]))
    for name, history in runs:
        # A process that has not stepped may not know its layout or dtype yet.
        parts = [part for part in history.all_parts if part.steps]
        if len(parts) > 1:
            changed = [
                (f"from step {part.first_step:,}", part.opening)
                for index, part in enumerate(parts)
                if not index or settings(part.opening) != settings(parts[index - 1].opening)
            ]
            found.append(_differences(f"Across the restarts of {name}", changed))
    return found
