"""Puts the totals, the facts and the present moment together as a Snapshot."""

from __future__ import annotations

import math
import time

from otel_train.aggregate.memory import MemoryTotals
from otel_train.aggregate.phases import PhaseClock
from otel_train.aggregate.steps import StepTotals
from otel_train.faults import Faults
from otel_train.hardware import host
from otel_train.records import Facts, MemoryRecord, Progress, Record, Snapshot, StepRecord
from otel_train.settings import Settings, label_text
from otel_train.version import __version__

MAX_CUSTOM_NAMES = 200


class Aggregator:
    def __init__(self, run_id: str, settings: Settings, faults: Faults, started_at: float) -> None:
        self.steps = StepTotals()
        self.memory = MemoryTotals()
        self._run_id = run_id
        self._settings = settings
        self._faults = faults
        self._started_at = started_at
        self._start_time = time.time()
        self._phases = PhaseClock()
        self._busy_seconds = 0.0
        self._learning_rates: dict[str, float] = {}
        self._custom: dict[str, float] = {}
        self._wall_times: dict[str, tuple[float, float]] = {}

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            self.steps.add(record)
            self._learning_rates.update(record.learning_rates)
        elif isinstance(record, MemoryRecord):
            self.memory.add(record)
        elif record.kind == "learning_rates":
            self._learning_rates.update(record.values)
        else:
            for name, value in record.values.items():
                self._add_custom(name, value)

    def _add_custom(self, name: str, value: float) -> None:
        if name in self._custom or len(self._custom) < MAX_CUSTOM_NAMES:
            self._custom[name] = value
        else:
            message = (
                f"run.log keeps {MAX_CUSTOM_NAMES} names; {name!r} and later ones are dropped."
            )
            self._faults.report("values", "custom names", message)

    def snapshot(
        self, facts: Facts, progress: Progress, state: str, now: float, cpu_seconds: float
    ) -> Snapshot:
        running, last = state == "running", self.steps.last
        steps = self.steps.values(now, progress.open_step_seconds if running else 0.0)
        # An estimate for the step in progress may be revised, and a counter must not fall.
        self._busy_seconds = max(self._busy_seconds, progress.busy_seconds)
        return Snapshot(
            labels=self._labels(facts),
            info=self._info(facts),
            layout_settled=facts.layout_settled,
            state=state,
            start_time=self._start_time,
            published_time=time.time(),
            restarts=facts.placement.restarts,
            global_step=facts.step_offset + steps["steps"],
            target_steps=facts.target_steps,
            last_step_time=self._wall_time("step", last.ended_at if last else None, now),
            last_checkpoint_time=self._wall_time("checkpoint", progress.last_checkpoint_at, now),
            phase=progress.phase if running else None,
            phase_seconds=self._phases.advance(progress.phase_seconds, now - self._started_at),
            busy_seconds=self._busy_seconds,
            collectives=progress.collectives,
            gc_seconds=progress.gc_seconds,
            learning_rates={g: r for g, r in self._learning_rates.items() if math.isfinite(r)},
            parameters=facts.parameters,
            trainable_parameters=facts.trainable_parameters,
            resident_bytes=host.resident_bytes(),
            custom={name: v for name, v in self._custom.items() if math.isfinite(v)},
            errors=dict(self._faults.counts),
            telemetry_seconds=cpu_seconds,
            age_seconds=0.0,
            **steps,
            **self.memory.values(now),
        )

    def _wall_time(self, event: str, at: float | None, now: float) -> float | None:
        """Unix time of a moment on the monotonic clock, steady unless the wall clock is set."""
        if at is None:
            return None
        fresh = time.time() - (now - at)
        known_at, known = self._wall_times.get(event, (None, fresh))
        if known_at != at or abs(known - fresh) > 1:
            known = fresh
        self._wall_times[event] = at, known
        return known

    def _labels(self, facts: Facts) -> dict[str, str]:
        labels = {**self._settings.labels, "run_id": self._run_id, "host": facts.placement.host}
        if facts.placement.rank is not None:
            labels["rank"] = str(facts.placement.rank)
        for name, axis in facts.layout.axes.items() if facts.layout else ():
            if axis.size > 1 or name not in ("cp", "ep"):
                labels[f"{name}_rank"] = str(axis.rank)
        return labels

    def _info(self, facts: Facts) -> dict[str, str]:
        axes = facts.layout.axes if facts.layout else {}
        from_step = ("dtype", "flops_source", "peak_source")
        info = {
            "world_size": facts.placement.world_size,
            **{f"{name}_size": axis.size for name, axis in axes.items()},
            "local_rank": facts.placement.local_rank,
            "model": facts.model,
            "device": facts.device,
            "gpu_uuid": facts.gpu_uuid,
            "attention": self._settings.attention,
            **{name: getattr(self.steps.last, name, None) for name in from_step},
            "layout_source": facts.layout.source if facts.layout else None,
            "torch_version": facts.torch_version,
            "version": __version__,
        }
        return {name: label_text(value) for name, value in info.items() if value is not None}
