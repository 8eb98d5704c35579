"""The file in which the endpoint process tells the ranks how its OTLP pushes went.

It holds running counts, since several pushes may fall between two looks by a rank.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from otel_train.core.faults import Faults
from otel_train.export.directory import read_json, write_json


def _read(path: Path) -> dict[str, Any]:
    found = read_json(path)
    return {"is_failing": False, "troubles": {}} | (found if isinstance(found, dict) else {})


class Outcome:
    """The endpoint's side. It goes on from the counts of the endpoint before it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._troubles = _read(path)["troubles"]

    def add(self, topic: str, text: str, *, is_failure: bool) -> None:
        count = self._troubles.get(topic, {"count": 0})["count"] + 1
        self._troubles[topic] = {"count": count, "text": text, "is_failure": is_failure}

    def write(self, read_at: float, is_failing: bool) -> None:
        outcome = {"read_at": read_at, "is_failing": is_failing, "troubles": self._troubles}
        with contextlib.suppress(OSError):
            write_json(self._path, outcome)


class OutcomeWatch:
    """A rank's side. It counts each failed push since the rank began, and says each cause once."""

    def __init__(self, path: Path, faults: Faults) -> None:
        self._path = path
        self._faults = faults
        self._seen = _read(path)["troubles"]
        self.is_failing = False  # the last push waits to be tried again

    def poll(self) -> None:
        outcome = _read(self._path)
        seen, self._seen, self.is_failing = self._seen, outcome["troubles"], outcome["is_failing"]
        for topic, trouble in self._seen.items():
            if (more := trouble["count"] - seen.get(topic, {"count": 0})["count"]) > 0:
                self._faults.counts["export"] += more * trouble["is_failure"]
                self._faults.warn_once(f"push {topic}", trouble["text"])
