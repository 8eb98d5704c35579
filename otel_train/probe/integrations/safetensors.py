"""Checkpoints that are written with safetensors."""

from __future__ import annotations

from otel_train.core.patches import Patch
from otel_train.core.versions import Versions
from otel_train.probe.library import Library
from otel_train.probe.reporter import Reporter, saver

_MODULE = "safetensors.torch"

LIBRARY = Library(
    Patch(
        "safetensors",
        "checkpoint time from safetensors",
        (saver(_MODULE, "save_file"),),
        Reporter,
        only_with=_MODULE,
    ),
    versions=Versions("safetensors", "0.4", "0.8"),
)
