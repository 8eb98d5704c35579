"""What the model, its trainer and the process's groups show of the layout."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.meshes import Group


@dataclass
class Evidence:
    """Filled in anew each time that the layout is worked out, by the thread that does so."""

    # Sets of crossing groups over which gradients are reduced: data and context parallelism.
    reducing: list[list[Group]] = field(default_factory=list)
    # Groups by role, the most trusted first.
    roles: dict[str, list[Group]] = field(default_factory=lambda: defaultdict(list))
    # Named axes whose role is not known.
    unknown: dict[Group, str] = field(default_factory=dict)
    # The axes of groups whose ranks do not show them, by the start of a group's description.
    group_axes: dict[str, str] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)
    summed: bool = False
    holds_parameters: bool = False  # some mesh does

    def add_named(self, name: str, group: Group) -> None:
        if (role := meshes.role_of(name)) is not None:
            self.roles[role].append(group)
        elif name and len(group) > 1:
            self.unknown.setdefault(group, name)

    def add_reducing(self, source: str, groups: list[Group]) -> None:
        if groups not in self.reducing:
            self.reducing.append(groups)
        self.add_source(source)

    def add_groups(self, source: str, groups: Mapping[str, Any]) -> None:
        """The process groups, by role, of a library that keeps its own."""
        self.add_source(source)
        self.holds_parameters = True
        for role, group in groups.items():
            # A rank that is in several pipelines has a list of them.
            for each in group[:1] if isinstance(group, list) else [group]:
                if each is not None:
                    self.roles[role].append(meshes.ranks_of(each))

    def add_parallel_state(self, module: str, getters: Mapping[str, str]) -> None:
        """The same from a module in Megatron's style, if the script has imported it."""
        state = sys.modules.get(module)
        if state is not None and state.model_parallel_is_initialized():
            groups = {role: getattr(state, g)() for role, g in getters.items() if hasattr(state, g)}
            self.add_groups(module.partition(".")[0], groups)

    def add_source(self, source: str) -> None:
        if source not in self.sources:
            self.sources.append(source)
