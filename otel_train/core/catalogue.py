"""Every metric, declared once. The instruments and docs/metrics.md are made from this table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from otel_train.core.records import AXES, PHASES, STATES, Snapshot

RANK_LABELS = ("run_id", "host", "rank", *(f"{axis}_rank" for axis in AXES))
INFO_LABELS = (
    "world_size",
    *(f"{axis}_size" for axis in AXES),
    "local_rank",
    "pid",
    "model",
    "device",
    "gpu_uuid",
    "dtype",
    "attention",
    "flops_source",
    "peak_source",
    "layout_source",
    "torch_version",
    "version",
)

# A unit stays out of the instrument's name, so that the Prometheus exporter and Prometheus's own
# OTLP receiver arrive at the same series name.
_UNIT_SUFFIXES = {
    "s": "_seconds",
    "By": "_bytes",
    "By/s": "_bytes_per_second",
    "W": "_watts",
    "J": "_joules",
    "Cel": "_celsius",
    "Hz": "_hertz",
    "{token}/s": "_per_second",
    "{flop}/s": "_per_second",
    "{file}/s": "_per_second",
}


@dataclass(frozen=True)
class Metric:
    """One instrument, with the field of `Snapshot` that gives its value."""

    name: str
    unit: str
    field: str  # of Snapshot
    description: str
    counter: bool = False
    # The label that splits the metric. The field is then a mapping, or one of `choices`.
    by: str | None = None
    choices: tuple[str, ...] = ()
    # Published before the rank's layout is known.
    early: bool = False

    @property
    def is_info(self) -> bool:
        """Its field holds labels, and its value is 1."""
        return self.name.endswith(".info")

    @property
    def prometheus_name(self) -> str:
        suffix = _UNIT_SUFFIXES.get(self.unit, "") + ("_total" if self.counter else "")
        return self.name.replace(".", "_") + suffix


# fmt: off
SECTIONS: dict[str, tuple[Metric, ...]] = {
    "Run": (
        Metric("train.run.info", "", "info",
               "Always 1. Its labels describe the job, the model and the device.", early=True),
        Metric("train.run.state", "", "state",
               "1 for the rank's current state, else 0.", by="state", choices=STATES, early=True),
        Metric("train.run.start_time", "s", "start_time",
               "When this process's run began, in Unix time.", early=True),
        Metric("train.run.restarts", "{restart}", "restarts",
               "Restarts so far, according to the launcher or the loaded state."),
        Metric("train.incident.info", "", "incident",
               "Always 1, and present only while the rank is stalled or once it has failed. Its "
               "`kind` is `stall`, `crash` or `oom`, and its `place` is the file and function. Its "
               "`role` is `effect` if the rank only waits for a peer or has lost one, and "
               "otherwise `cause`.",
               early=True),
        Metric("train.incidents", "{incident}", "incidents",
               "Incidents so far. A repeat counts, though it is merged with the one before.",
               counter=True, by="kind", early=True),
    ),
    "Steps and time": (
        Metric("train.steps", "{step}", "steps",
               "Steps ended in this process, skipped ones included.", counter=True),
        Metric("train.skipped_steps", "{step}", "skipped_steps",
               "Steps that the gradient scaler skipped.", counter=True),
        Metric("train.nonfinite_steps", "{step}", "nonfinite_steps",
               "Steps with a NaN or infinite loss.", counter=True),
        Metric("train.global_step", "{step}", "global_step",
               "Steps ended, counted across resumes."),
        Metric("train.target_steps", "{step}", "target_steps",
               "The global step at which training is to end."),
        Metric("train.last_step.timestamp", "s", "last_step_time",
               "When the last step ended, in Unix time."),
        Metric("train.last_checkpoint.timestamp", "s", "last_checkpoint_time",
               "When the last checkpoint was written, in Unix time."),
        Metric("train.last_idle.timestamp", "s", "last_idle_time",
               "When the rank was last in the phase `idle`, in Unix time. Absent if it never was."),
        Metric("train.step.duration", "s", "step_seconds",
               "Mean step time in the window, less eval, generate, checkpoint and idle time."),
        Metric("train.step.max_duration", "s", "max_step_seconds",
               "Longest step time in the window."),
        Metric("train.phase.time", "s", "phase_seconds",
               "Time in each phase. The phases add up to the time since the run began.",
               counter=True, by="phase", early=True),
        Metric("train.phase.active", "", "phase",
               "1 for the phase that the rank is in, else 0.",
               by="phase", choices=PHASES, early=True),
        Metric("train.busy.time", "s", "busy_seconds",
               "Time in steps not spent waiting for other ranks. A straggler has the most.",
               counter=True),
        Metric("train.busy.outside_graphs.time", "s", "busy_outside_graphs_seconds",
               "Busy time outside the CUDA graphs that hold collectives. It takes the place of "
               "busy time on a rank that has such a graph.",
               counter=True),
        Metric("train.collectives", "{operation}", "collectives",
               "Collectives that this rank has started. In a hang, the culprit has the fewest.",
               counter=True),
        Metric("train.gc.time", "s", "gc_seconds",
               "Time in Python's garbage collector. It overlaps the phases.", counter=True),
    ),
    "The budget of a step": (
        Metric("train.step.part.time", "s", "part_seconds",
               "Time in steps by `part`: `ideal`, `compute`, `recomputation`, `optimizer`, `data` "
               "or `other`. With the waits and the starved time, it adds up to the step time.",
               counter=True, by="part"),
        Metric("train.wait.time", "s", "wait_seconds",
               "Time in steps in which training waited for other ranks, and did not compute "
               "meanwhile. The `axis` is `dp`, `tp`, `pp`, `cp`, `ep` or `other`.",
               counter=True, by="axis"),
        Metric("train.device.starved.time", "s", "starved_seconds",
               "Time in steps in which the device had nothing queued, outside the `data` phase. "
               "It is an estimate, and is absent on a CPU.", counter=True),
        Metric("train.host.cpu_wait.time", "s", "cpu_wait_seconds",
               "Time in which the training thread was ready to run and had no core. It overlaps "
               "the parts.", counter=True),
    ),
    "Optimisation": (
        Metric("train.loss", "", "loss",
               "The last step's loss on this rank. Absent while it is not finite."),
        Metric("train.loss.mean", "", "loss_mean", "Mean of the window's finite losses."),
        Metric("train.loss.max", "", "loss_max", "Largest of the window's finite losses."),
        Metric("train.grad_norm", "", "grad_norm",
               "The last step's gradient norm before clipping, if the script computes one."),
        Metric("train.grad_norm.max", "", "grad_norm_max",
               "Largest of the window's finite gradient norms."),
        Metric("train.learning_rate", "", "learning_rates",
               "The learning rate that the last step applied, for up to 8 groups.", by="group"),
        Metric("train.loss_scale", "", "loss_scale", "The loss scale that the last step used."),
    ),
    "Throughput": (
        Metric("train.tokens", "{token}", "tokens",
               "This rank's share of the input positions trained on, padding included.",
               counter=True),
        Metric("train.padding_tokens", "{token}", "padding_tokens",
               "The part of the tokens that an attention mask marks as padding.", counter=True),
        Metric("train.label_tokens", "{token}", "label_tokens",
               "The part of the tokens with a label, if the model is given labels.", counter=True),
        Metric("train.samples", "{sample}", "samples",
               "This rank's share of the batch rows trained on.", counter=True),
        Metric("train.flops", "{flop}", "flops",
               "This rank's share of the model FLOPs.", counter=True),
        Metric("train.device.tokens", "{token}/s", "tokens_per_second",
               "This rank's tokens over the window's step time. Decays in a hang."),
        Metric("train.device.flops", "{flop}/s", "flops_per_second",
               "This rank's model FLOPs over the window's step time. Decays in a hang."),
        Metric("train.device.peak_flops", "{flop}/s", "peak_flops",
               "The device's dense peak for the dtype that the matmuls run in."),
        Metric("train.mfu.ratio", "1", "mfu",
               "Model FLOPs utilisation: the device's FLOP/s over its peak."),
        Metric("train.model.parameters", "{parameter}", "parameters",
               "Parameters before sharding, tied ones once. In a pipeline, this rank's stages."),
        Metric("train.model.trainable_parameters", "{parameter}", "trainable_parameters",
               "The parameters that require a gradient."),
        Metric("train.model.token_flops", "{flop}", "token_flops",
               "Training FLOPs per token in the last step. In a pipeline, this rank's stages."),
    ),
    "Memory": (
        Metric("train.device.memory.allocated", "By", "allocated_bytes",
               "Device memory held by tensors, read as a forward ends.", early=True),
        Metric("train.device.memory.reserved", "By", "reserved_bytes",
               "Device memory held by the allocator, read as a forward ends.", early=True),
        Metric("train.device.memory.capacity", "By", "capacity_bytes",
               "The device's total memory.", early=True),
        Metric("train.device.memory.peak_allocated", "By", "peak_allocated_bytes",
               "Peak of allocated memory. Outlives a reset by the script for the window.",
               early=True),
        Metric("train.device.memory.peak_active", "By", "peak_active_bytes",
               "Peak of memory allocated or still in use by a stream.", early=True),
        Metric("train.device.memory.peak_reserved", "By", "peak_reserved_bytes",
               "Peak of reserved memory.", early=True),
        Metric("train.device.memory.part", "By", "memory_part_bytes",
               "Device memory by what holds it: `parameters`, `gradients`, `optimizer`, "
               "`activations`, `other` or `cache`.", by="part"),
        Metric("train.device.memory.growth", "By/s", "memory_growth",
               "Present only while a part grows from step to step: how fast it does.", by="part"),
        Metric("train.device.memory.time_left", "s", "memory_seconds_left",
               "Present only while a part grows: the time until the device is full.", by="part"),
        Metric("train.device.ooms", "{error}", "ooms",
               "Out-of-memory errors, caught or not.", counter=True, early=True),
        Metric("train.device.alloc_retries", "{retry}", "alloc_retries",
               "Allocations that had to empty the cache and try again.", counter=True, early=True),
        Metric("train.host.memory.resident", "By", "resident_bytes",
               "The process's resident memory.", early=True),
    ),
    "Layers": (
        Metric("train.layer.step", "{step}", "layers_step",
               "The global step at which this rank's layer figures were measured."),
        Metric("train.layer.grad_squares", "", "layer_grad_squares",
               "This rank's share of the square of the layer's gradient norm.", by="layer"),
        Metric("train.layer.weight_squares", "", "layer_weight_squares",
               "This rank's share of the square of the layer's weight norm.", by="layer"),
        Metric("train.weight_checksum", "", "weight_checksum",
               "Equal at one step on the ranks of a replica group, unless their weights differ.",
               by="replica_group"),
    ),
    "GPU health": (
        Metric("train.gpu.power", "W", "gpu_power_watts", "The card's power draw."),
        Metric("train.gpu.power_limit", "W", "gpu_power_limit_watts", "The power limit in force."),
        Metric("train.gpu.energy", "J", "gpu_energy_joules",
               "Energy that the card has used during the run.", counter=True),
        Metric("train.gpu.temperature", "Cel", "gpu_temperature_celsius", "The die's temperature."),
        Metric("train.gpu.utilization.ratio", "1", "gpu_utilization",
               "The share of time in which any kernel ran, one that waits for a peer included."),
        Metric("train.gpu.sm_clock", "Hz", "gpu_sm_clock_hertz", "The multiprocessors' clock."),
        Metric("train.gpu.throttled", "", "gpu_throttled",
               "1 while the clock is held down for this reason, else 0.", by="reason"),
        Metric("train.gpu.uncorrected_ecc_errors", "{error}", "gpu_ecc_errors",
               "Memory errors during the run that ECC could not correct.", counter=True),
    ),
    "The host's limits": (
        Metric("train.host.resource.used.ratio", "1", "resource_used_ratios",
               "The share of a limit that is in use. The `resource` is `memory`, `shared_memory`, "
               "`open_files` or `checkpoint_disk`. All but `open_files` come from the node's "
               "first rank only.", by="resource", early=True),
        Metric("train.host.resource.time_left", "s", "resource_seconds_left",
               "Present only while the use keeps growing: the time until it reaches the limit.",
               by="resource"),
        Metric("train.host.memory.available", "By", "host_available_bytes",
               "Memory that is left under the limit, from the node's first rank only.", early=True),
        Metric("train.host.memory.growth", "By/s", "host_memory_growth",
               "Present only while it grows: how fast the memory of the rank's `process` does, or "
               "that of its DataLoader `workers`. `other` is the rest, other ranks included.",
               by="holder"),
        Metric("train.first_pass.time_left", "s", "first_pass_seconds_left",
               "Until the first pass over the data ends. It takes the place of the time left for "
               "host memory that grows in that pass and will last through it."),
        Metric("train.host.open_files.growth", "{file}/s", "open_files_growth",
               "Present only while they grow: how fast the open files of the rank's `process` do, "
               "or those of one of its `workers`.", by="holder"),
        Metric("train.host.checkpoint_disk.growth", "By/s", "disk_growth",
               "Present only while the checkpoints' disk fills: how fast it does, with "
               "`checkpoints` or with `other` files.", by="holder"),
        Metric("train.host.checkpoint_disk.room", "{checkpoint}", "checkpoint_room",
               "How many more checkpoints of the last one's size fit on its disk. Absent if the "
               "script overwrites its checkpoint."),
    ),
    "Network": (
        Metric("train.host.network.errors", "{error}", "network_errors",
               "The host's network errors during the run, from the node's first rank only. The "
               "`kind` is `tcp_retransmission`, `tcp_out_of_order` (packets that arrived after a "
               "gap), `infiniband_error` or `infiniband_link_drop`. In a pod with a network of "
               "its own, the TCP counts are the pod's.",
               counter=True, by="kind", early=True),
    ),
    "Custom scalars and telemetry": (
        Metric("train.custom", "", "custom",
               "The latest value given to run.log or logged by the trainer, for up to 200 names.",
               by="name"),
        Metric("train.telemetry.errors", "{error}", "errors",
               "Failures inside otel-train, and values that it dropped.",
               counter=True, by="source"),
        Metric("train.telemetry.time", "s", "telemetry_seconds",
               "CPU time of otel-train's background work in the rank.", counter=True),
        Metric("train.telemetry.age", "s", "age_seconds", "Time since the rank last published.",
               early=True),
    ),
}
# fmt: on

METRICS = tuple(metric for section in SECTIONS.values() for metric in section)
BY_FIELD = {metric.field: metric for metric in METRICS}
HOST_LIMITS = SECTIONS["The host's limits"]
# The names that `labels=` refuses. A name that was once allowed must stay so, and so this never
# grows. On a series with a later label of the same name, ours takes the user's place.
RESERVED_LABELS = frozenset(
    {*RANK_LABELS, *INFO_LABELS, "group", "name", "phase", "reason", "source", "state"} - {"pid"}
)


def points(metric: Metric, snapshot: Snapshot) -> Iterator[tuple[Mapping[str, str], float]]:
    """The metric's values in a snapshot, each with the labels that it adds to the rank's."""
    value = getattr(snapshot, metric.field)
    if value is None or "rank" not in snapshot.labels:
        return
    if not (metric.early or snapshot.layout_settled):
        return
    if metric.is_info:
        yield value, 1
    elif metric.by is None:
        yield {}, value
    elif metric.choices:
        yield from (({metric.by: choice}, choice == value) for choice in metric.choices)
    else:
        yield from (({metric.by: key}, part) for key, part in value.items())
