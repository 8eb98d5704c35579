"""Where a rank's steps have spent their time. A field's name is its key in the run log."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from otel_train.core.compiles import CompileNote
from otel_train.core.stacks import SampledLine
from otel_train.core.stored import Stored


@dataclass(frozen=True, kw_only=True)
class Sync(SampledLine):
    """A line at which the host waits for the device, and its share of the starved time."""

    call: str | None = None  # on that line, if it is one that is known to wait
    is_copy: bool = False  # to the device
    blocked_share: float = 0.0  # of the step time, in which the host waits there


@dataclass(frozen=True, kw_only=True)
class KeptSteps(Stored):
    """A few steps, on which ranks are compared. Each figure has one number for each of them."""

    global_steps: Sequence[int]
    # `busy`, `data` and `gc` in seconds, the wait parts, `tokens` and `document_tokens`. A figure
    # is left out if it is 0 in all of these steps.
    figures: Mapping[str, Sequence[float]]


@dataclass(frozen=True, kw_only=True)
class Span(Stored):
    """The mean of some steps in a row."""

    first_step: int
    steps: int
    part_seconds: Mapping[str, float]
    # What a script changes on purpose: the `flops`, `tokens`, `samples`, `rows` and `length`.
    load: Mapping[str, float] = field(default_factory=dict)

    @property
    def step_seconds(self) -> float:
        return sum(self.part_seconds.values())


@dataclass(frozen=True, kw_only=True)
class CpuUse(Stored):
    """What the training thread got of the cores."""

    step_seconds: float  # that the next three are a part of
    running_seconds: float
    waiting_seconds: float
    throttled_seconds: float = 0.0  # at most
    threads: int  # in torch's pool
    cores: int  # that the rank may run on
    core_set: int = 0  # equal on ranks that may run on the same cores
    quota_cores: float | None = None


@dataclass(frozen=True, kw_only=True)
class Profile(Stored):
    """Totals from the end of a rank's first step to the end of its last."""

    steps: int
    phase_seconds: Mapping[str, float]
    part_seconds: Mapping[str, float] = field(default_factory=dict)
    busy_seconds: float | None = None
    busy_outside_graphs_seconds: float | None = None
    tokens: float = 0.0
    padding_tokens: float = 0.0
    samples: float = 0.0
    flops: float = 0.0
    reductions: int = 0
    kept_steps: KeptSteps | None = None
    trend: Sequence[Span] = ()  # oldest first
    # For the phases `data` and `other`, and for the time in which the device is `starved`.
    lines: Mapping[str, Sequence[SampledLine]] = field(default_factory=dict)
    syncs: Sequence[Sync] = ()
    cpu: CpuUse | None = None
    gc_seconds: float = 0.0
    recompiles: int = 0
    recompile_seconds: float = 0.0
    last_recompile: CompileNote | None = None
    # No total: the host's errors by kind from a minute before the last step until now.
    network_errors: Mapping[str, int] = field(default_factory=dict)
