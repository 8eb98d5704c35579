"""bitsandbytes packs two values of a 4-bit weight into each byte."""

from __future__ import annotations

from otel_train.core.versions import Versions
from otel_train.probe.library import Library

LIBRARY = Library(
    weight_shape=lambda parameter: getattr(getattr(parameter, "quant_state", None), "shape", None),
    versions=Versions("bitsandbytes", "0.43", "0.51"),
)
