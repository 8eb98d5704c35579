"""Where a rank's steps have spent their time. A field's name is its key in the run log."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from otel_train.core.compiles import CompileNote
from otel_train.core.stacks import SampledLine
from otel_train.core.stored import Stored


@dataclass(frozen=True, kw_only=True)
class Profile(Stored):
    """Totals from the end of a rank's first step to the end of its last."""

    steps: int
    phase_seconds: Mapping[str, float]
    busy_seconds: float | None = None
    busy_outside_graphs_seconds: float | None = None
    tokens: float = 0.0
    padding_tokens: float = 0.0
    # The tokens of some steps, by global step. All ranks keep the same steps.
    step_tokens: Mapping[str, float] = field(default_factory=dict)
    lines: Mapping[str, Sequence[SampledLine]] = field(default_factory=dict)  # by phase
    gc_seconds: float = 0.0
    recompiles: int = 0
    recompile_seconds: float = 0.0
    last_recompile: CompileNote | None = None
    # No total: the host's errors by kind from a minute before the last step until now.
    network_errors: Mapping[str, int] = field(default_factory=dict)
