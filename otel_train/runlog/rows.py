"""The run log's rows, as docs/run-log.md describes them. Every later release must read these."""

from __future__ import annotations

import hashlib
import platform
import re
from collections.abc import Mapping
from typing import Any

from otel_train.core.layers import LayerRecord
from otel_train.core.records import ScalarRecord, Snapshot, StepRecord
from otel_train.core.settings import Settings
from otel_train.core.stored import json_number
from otel_train.core.timestamps import timestamp

FORMAT = 1

Row = dict[str, Any]

STEP_NUMBERS = (
    "loss",
    "tokens",
    "step_seconds",
    "busy_seconds",
    "busy_outside_graphs_seconds",
    "grad_norm",
    "loss_scale",
    "padding_tokens",
    "label_tokens",
    "samples",
    "flops",
    "peak_flops",
)
# Null where they are unknown. Any other key is then left out.
_ALWAYS = STEP_NUMBERS[:3]
# Fields of a Snapshot, sampled by the clock and not by the step.
SAMPLED = (
    "allocated_bytes",
    "reserved_bytes",
    "capacity_bytes",
    "peak_allocated_bytes",
    "peak_reserved_bytes",
    "resident_bytes",
    "ooms",
    "alloc_retries",
    "gpu_power_watts",
    "gpu_temperature_celsius",
    "gpu_energy_joules",
    "host_available_bytes",
    "checkpoint_room",
    "first_pass_seconds_left",
)
BY_PART = (
    *("memory_part_bytes", "memory_growth", "memory_seconds_left"),
    *("resource_used_ratios", "resource_seconds_left"),
    *("host_memory_growth", "open_files_growth", "disk_growth"),
)


def safe_name(run_id: str) -> str:
    """A folder's name. An id that had to be changed gets a hash, so that no two ids share one."""
    name = re.sub(r"^[.-]|[^A-Za-z0-9._-]", "_", run_id)[:100]
    return name if name == run_id else f"{name}-{hashlib.sha256(run_id.encode()).hexdigest()[:8]}"


def _row(kind: str, at: float, **values: Any) -> Row:
    return {"type": kind, "created_at": timestamp(at), **values}


def _known(source: object, names: tuple[str, ...]) -> Row:
    return {name: value for name in names if (value := getattr(source, name)) is not None}


def _numbers(values: Mapping[str, float]) -> Row:
    return {name: json_number(value) for name, value in values.items()}


def description(snapshot: Snapshot) -> Row:
    """What is known of the run. An `info` row repeats it when it changes."""
    counts = _known(snapshot, ("parameters", "trainable_parameters", "target_steps", "restarts"))
    return {"labels": dict(snapshot.labels), "info": dict(snapshot.info), **counts}


def run_row(snapshot: Snapshot, settings: Settings) -> Row:
    versions = {
        "otel_train": snapshot.info.get("version"),
        "torch": snapshot.info.get("torch_version"),
        "python": platform.python_version(),
    }
    return _row(
        "run",
        snapshot.start_time or 0.0,
        format=FORMAT,
        **description(snapshot),
        config=settings.config,
        tags=list(settings.tags),
        versions=versions,
    )


def info_row(snapshot: Snapshot, at: float) -> Row:
    return _row("info", at, **description(snapshot))


def settings_row(settings: Row, at: float) -> Row:
    """What tells the run from others. A later row of the process takes this one's place."""
    return _row("settings", at, **settings)


def step_row(step: StepRecord, at: float) -> Row:
    row = _row("step", at, global_step=step.global_step)
    for name in STEP_NUMBERS:
        if (value := getattr(step, name)) is not None or name in _ALWAYS:
            row[name] = (
                round(value, 7) if value and name.endswith("seconds") else json_number(value)
            )
    if step.skipped:
        row["skipped"] = True
    if step.learning_rates:
        row["learning_rates"] = _numbers(step.learning_rates)
    row["phase_seconds"] = {phase: round(s, 7) for phase, s in step.phase_seconds.items()}
    return row


def scalars_row(scalars: ScalarRecord, at: float) -> Row:
    key = "values" if scalars.kind == "custom" else scalars.kind
    return _row("scalars", at, global_step=scalars.global_step, **{key: _numbers(scalars.values)})


def layers_row(layers: LayerRecord, at: float) -> Row:
    return _row(
        "layers",
        at,
        global_step=layers.global_step,
        grad_squares=_numbers(layers.grad_squares),
        weight_squares=_numbers(layers.weight_squares),
        weight_checksum=layers.weight_checksum,
        replica_group=layers.replica_group,
    )


def sample_row(snapshot: Snapshot, at: float, *, final: bool) -> Row:
    values = _known(snapshot, ("global_step", "phase", *SAMPLED))
    if snapshot.last_checkpoint_time is not None:
        values["last_checkpoint_at"] = timestamp(snapshot.last_checkpoint_time)
    values |= {name: dict(parts) for name in BY_PART if (parts := getattr(snapshot, name))}
    values["total_phase_seconds"] = {p: round(s, 4) for p, s in snapshot.phase_seconds.items() if s}
    return (
        _row("end", at, state=snapshot.state, **values) if final else _row("sample", at, **values)
    )
