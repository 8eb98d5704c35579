"""Holds what is known of a run apart from its steps."""

from __future__ import annotations

from dataclasses import replace
from threading import RLock
from typing import Any

from otel_train.core.records import Facts


class FactSheet:
    """Any thread may read `current`, and may add to it. That happens a few times in a run."""

    def __init__(self, facts: Facts) -> None:
        self.current = facts
        self._lock = RLock()

    def learn(self, **facts: Any) -> None:
        with self._lock:
            if not facts.items() <= vars(self.current).items():
                self.current = replace(self.current, **facts)

    def withhold(self, *figures: str) -> None:
        with self._lock:
            self.learn(withheld=self.current.withheld.union(figures))
