"""Counts the collectives that this rank has started."""

from __future__ import annotations

from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.sources import Source
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.discovery import Discovery
from otel_train.probe.compat import private


class CollectiveCounts(Source):
    """Any thread may read it. It leaves out pipeline groups, whose sends differ by stage."""

    def __init__(self, discovery: Discovery) -> None:
        self._discovery = discovery
        self._counts: dict[str, int] = {}
        self._members: dict[str, frozenset[int]] = {}

    def values(self) -> dict[str, int]:
        for group in private.process_groups():
            try:
                name = group.group_name
                if name not in self._members:
                    self._members[name] = frozenset(meshes.ranks_of(group))
            except (KeyError, RuntimeError, ValueError):
                pass_on_interruption()
                continue  # it is being made or destroyed
            is_pipeline = self._members[name] in self._discovery.pipeline_groups
            if not is_pipeline and (count := private.sequence_number(group)) is not None:
                self._counts[name] = max(count, self._counts.get(name, 0))
        return {"collectives": sum(self._counts.values())} if self._members else {}
