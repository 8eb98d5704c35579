"""The frozen records that pass from capture to aggregation to export. Unknown is ``None``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from otel_train.core.layers import LayerRecord
from otel_train.core.memory import OomRecord, PartsRecord
from otel_train.core.profile import LoopProfile
from otel_train.core.resources import Save

STEP_PHASES = ("data", "forward", "backward", "optimizer", "other")
PAUSE_PHASES = ("eval", "generate", "checkpoint")
# A notebook's kernel is between cells or in one that does not use the model, or the script is
# between two trainers.
IDLE_PHASE = "idle"
OUTSIDE_STEPS = (*PAUSE_PHASES, IDLE_PHASE)
PHASES = ("startup", *STEP_PHASES, *OUTSIDE_STEPS)
STATES = ("running", "finished", "failed", "stopped", "lost")
AXES = ("dp", "pp", "tp", "cp", "ep")


class Axis(NamedTuple):
    rank: int = 0
    size: int = 1


@dataclass(frozen=True)
class Layout:
    """This rank's place on each parallel axis. ``ep`` overlaps the others."""

    source: str
    dp: Axis = field(default_factory=Axis)
    pp: Axis = field(default_factory=Axis)
    tp: Axis = field(default_factory=Axis)
    cp: Axis = field(default_factory=Axis)
    ep: Axis = field(default_factory=Axis)
    # The ranks along each axis that the script gave as a group or a mesh.
    members: Mapping[str, tuple[int, ...]] = field(default_factory=dict, compare=False)

    @property
    def axes(self) -> dict[str, Axis]:
        return {name: getattr(self, name) for name in AXES}

    @property
    def world_size(self) -> int:
        return self.dp.size * self.pp.size * self.tp.size * self.cp.size


@dataclass(frozen=True)
class Placement:
    """Where this process stands in its job."""

    host: str
    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    restarts: int | None = None

    @property
    def is_first_on_node(self) -> bool:
        """Where the launcher gives no local rank, only rank 0 is known to be."""
        return (self.rank if self.local_rank is None else self.local_rank) == 0


@dataclass(frozen=True)
class Facts:
    """What is known of a run apart from its steps. Replaced whole as more is found out."""

    placement: Placement
    model: str
    torch_version: str
    layout: Layout | None = None
    # True once discovery has had its say, even if it found no layout.
    layout_settled: bool = False
    loss_reduction: str = "mean"
    device: str | None = None
    compute_units: int | None = None  # of an AMD card, whose name does not settle its peak
    on_accelerator: bool = False
    gpu_uuid: str | None = None
    # A model that is spread over several devices in one process has no single peak.
    device_count: int = 1
    tf32_matmuls: bool = False
    tf32_convolutions: bool = False
    has_late_values: bool = False
    # Figures and phases that would be wrong, because a patch that they need is not in place.
    withheld: frozenset[str] = frozenset()
    # The trainer's own FLOPs for a token, once they have had to take the place of our count.
    trainers_token_flops: float | None = None
    # The kernel's number for the thread that trains, and the size of torch's pool for it.
    training_thread_id: int | None = None
    compute_threads: int = 1
    # A CUDA graph holds collectives. Its replays then count as waits, whole.
    waits_in_graphs: bool = False
    # The script also steps the optimizer of another model, as that of a GAN does.
    trains_other_model: bool = False
    # The first global step with forwards in eval mode whose gradients were on and never used.
    eval_with_gradients_in: int | None = None
    last_save: Save | None = None

    @property
    def times_waits(self) -> bool:
        """Whether all of this rank's waits for others are seen."""
        return not self.waits_in_graphs and "busy" not in self.withheld

    def busy_figure(self, seconds: float | None) -> dict[str, Any]:
        """The time that was not seen to be waiting, under the name that is true of it."""
        name = "busy_outside_graphs_seconds" if self.waits_in_graphs else "busy_seconds"
        return {} if "busy" in self.withheld else {name: seconds}

    parameters: int | None = None
    trainable_parameters: int | None = None
    # Global step less the steps of this process.
    step_offset: int = 0
    target_steps: int | None = None
    # By how much the global rank of its pipeline's last stage exceeds that of the first.
    pipeline_span: int | None = None
    # Plain values with their secrets masked. They are read only for the run log.
    trainer_settings: Mapping[str, Any] | None = None
    optimizer_settings: tuple[Mapping[str, Any], ...] = ()
    loop: LoopProfile | None = None


class StepRecord(NamedTuple):
    """One update of the model. Tokens, samples and FLOPs are this rank's share."""

    number: int
    global_step: int
    ended_at: float  # on the monotonic clock
    # Less eval, generate, checkpoint and idle time. None for the warm-up step.
    step_seconds: float | None = None
    # All the time since the last step ended.
    phase_seconds: Mapping[str, float] = MappingProxyType({})
    busy_seconds: float | None = None
    busy_outside_graphs_seconds: float | None = None
    # `step_seconds` by the parts of core/budget.py. The waits still hold the imbalance.
    parts: Mapping[str, float] = MappingProxyType({})
    reductions: int = 0  # backwards in which DDP all-reduced the gradients
    skipped: bool = False
    loss: float | None = None
    loss_scale: float | None = None
    grad_norm: float | None = None
    learning_rates: Mapping[str, float] = MappingProxyType({})
    tokens: float | None = None
    padding_tokens: float | None = None
    label_tokens: float | None = None
    empty_rows: float | None = None  # that are all padding
    unlabelled_batches: int | None = None  # the forwards whose labels are all ignored
    samples: float | None = None
    flops: float | None = None
    token_flops: float | None = None
    flops_source: str | None = None
    dtype: str | None = None
    peak_flops: float | None = None
    peak_source: str | None = None
    # Of its largest forward: the rows and, for tokens, their length.
    batch_shape: tuple[int, ...] | None = None
    # Where rows are packed: the length of the document that a token is in, on average.
    document_tokens: float | None = None
    # `phase_seconds` in the order in which it was spent. It is kept only for traces.
    timeline: Sequence[tuple[str, float]] | None = None


@dataclass(frozen=True)
class ScalarRecord:
    """Named values that arrive apart from a step: custom scalars, or further learning rates."""

    kind: str
    global_step: int
    values: Mapping[str, float]
    logged_at: float = 0.0  # on the monotonic clock
    # Names whose earlier values no longer hold, and whose new ones are unknown.
    unknown: tuple[str, ...] = ()
    from_trainer: bool = False


@dataclass(frozen=True)
class MemoryRecord:
    """One reading of the device allocator. Its counts may have been reset by the script."""

    read_at: float
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    capacity_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    peak_active_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    ooms: int | None = None
    alloc_retries: int | None = None
    # Taken for the peaks and counts alone, away from the step's high point.
    off_peak: bool = False


Record = StepRecord | ScalarRecord | MemoryRecord | PartsRecord | OomRecord | LayerRecord


@dataclass(frozen=True)
class Progress:
    """Where training has got to. On a GPU that is where the device is, and not the host."""

    phase: str
    phase_seconds: Mapping[str, float]
    open_step_seconds: float
    busy_seconds: float
    last_checkpoint_at: float | None = None
    last_idle_at: float | None = None
    last_event_at: float = 0.0  # when the host last began or ended anything that a hook sees
    is_waiting: bool = False  # for other ranks
    # Whether the device is short of where the host has got to. None if it cannot be asked.
    device_is_behind: bool | None = False
    # The driver has stopped saying where the device is, so the phase and the wait may be old.
    device_is_silent: bool = False


@dataclass(frozen=True)
class Snapshot:
    """A rank's current values. docs/metrics.md names the metric behind each field."""

    labels: Mapping[str, str]
    info: Mapping[str, str] = field(default_factory=dict)
    layout_settled: bool = False
    state: str = "running"
    start_time: float | None = None
    published_time: float | None = None
    restarts: int | None = None
    incident: Mapping[str, str] | None = None
    incidents: Mapping[str, int] = field(default_factory=dict)

    steps: int | None = None
    skipped_steps: int | None = None
    nonfinite_steps: int | None = None
    global_step: int | None = None
    target_steps: int | None = None
    last_step_time: float | None = None
    last_checkpoint_time: float | None = None
    last_idle_time: float | None = None
    step_seconds: float | None = None
    max_step_seconds: float | None = None
    phase: str | None = None
    phase_seconds: Mapping[str, float] = field(default_factory=dict)
    busy_seconds: float | None = None
    busy_outside_graphs_seconds: float | None = None
    part_seconds: Mapping[str, float] = field(default_factory=dict)
    wait_seconds: Mapping[str, float] = field(default_factory=dict)
    starved_seconds: float | None = None
    cpu_wait_seconds: float | None = None
    collectives: int | None = None
    gc_seconds: float | None = None

    loss: float | None = None
    loss_mean: float | None = None
    loss_max: float | None = None
    grad_norm: float | None = None
    grad_norm_max: float | None = None
    learning_rates: Mapping[str, float] = field(default_factory=dict)
    loss_scale: float | None = None

    tokens: float | None = None
    padding_tokens: float | None = None
    label_tokens: float | None = None
    samples: float | None = None
    flops: float | None = None
    tokens_per_second: float | None = None
    flops_per_second: float | None = None
    peak_flops: float | None = None
    mfu: float | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None
    token_flops: float | None = None

    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    capacity_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    peak_active_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    ooms: int | None = None
    alloc_retries: int | None = None
    resident_bytes: int | None = None
    memory_part_bytes: Mapping[str, int] = field(default_factory=dict)
    memory_growth: Mapping[str, float] = field(default_factory=dict)
    memory_seconds_left: Mapping[str, float] = field(default_factory=dict)

    layers_step: int | None = None
    layer_grad_squares: Mapping[str, float] = field(default_factory=dict)
    layer_weight_squares: Mapping[str, float] = field(default_factory=dict)
    weight_checksum: Mapping[str, int] = field(default_factory=dict)

    gpu_power_watts: float | None = None
    gpu_power_limit_watts: float | None = None
    gpu_energy_joules: float | None = None
    gpu_temperature_celsius: float | None = None
    gpu_utilization: float | None = None
    gpu_sm_clock_hertz: float | None = None
    gpu_throttled: Mapping[str, float] = field(default_factory=dict)
    gpu_ecc_errors: int | None = None

    resource_used_ratios: Mapping[str, float] = field(default_factory=dict)
    resource_seconds_left: Mapping[str, float] = field(default_factory=dict)
    host_available_bytes: int | None = None
    host_memory_growth: Mapping[str, float] = field(default_factory=dict)
    first_pass_seconds_left: float | None = None
    open_files_growth: Mapping[str, float] = field(default_factory=dict)
    disk_growth: Mapping[str, float] = field(default_factory=dict)
    checkpoint_room: int | None = None

    network_errors: Mapping[str, int] = field(default_factory=dict)

    custom: Mapping[str, float] = field(default_factory=dict)
    errors: Mapping[str, int] = field(default_factory=dict)
    telemetry_seconds: float | None = None
    age_seconds: float | None = None
