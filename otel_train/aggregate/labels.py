"""The labels of a rank's series, and those of its `train_run_info`."""

from __future__ import annotations

import os

from otel_train.core.records import Facts, StepRecord
from otel_train.core.settings import Settings, label_text
from otel_train.version import __version__

_FROM_STEP = ("dtype", "flops_source", "peak_source")


class RankLabels:
    """Makes the labels anew only when what they are made from has changed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._basis: object = None
        self._made: tuple[dict[str, str], dict[str, str]] = {}, {}

    def current(
        self, run_id: str, facts: Facts, last_step: StepRecord | None
    ) -> tuple[dict[str, str], dict[str, str]]:
        """A snapshot's `labels` and `info`. They are copies, since the script may change them."""
        from_step = {name: getattr(last_step, name, None) for name in _FROM_STEP}
        if (basis := (run_id, facts, from_step)) != self._basis:
            self._made = self._labels(run_id, facts), self._info(facts, from_step)
            self._basis = basis
        labels, info = self._made
        return labels.copy(), info.copy()

    def _labels(self, run_id: str, facts: Facts) -> dict[str, str]:
        labels = {**self._settings.labels, "run_id": run_id, "host": facts.placement.host}
        if facts.placement.rank is not None:
            labels["rank"] = str(facts.placement.rank)
        for name, axis in facts.layout.axes.items() if facts.layout else ():
            if axis.size > 1 or name not in ("cp", "ep"):
                labels[f"{name}_rank"] = str(axis.rank)
        return labels

    def _info(self, facts: Facts, from_step: dict[str, str | None]) -> dict[str, str]:
        axes = facts.layout.axes if facts.layout else {}
        info = {
            "world_size": facts.placement.world_size,
            **{f"{name}_size": axis.size for name, axis in axes.items()},
            "local_rank": facts.placement.local_rank,
            "pid": os.getpid(),
            "model": facts.model,
            "device": facts.device,
            "gpu_uuid": facts.gpu_uuid,
            "attention": self._settings.attention,
            **from_step,
            "layout_source": facts.layout.source if facts.layout else None,
            "torch_version": facts.torch_version,
            "version": __version__,
        }
        return {name: label_text(value) for name, value in info.items() if value is not None}
