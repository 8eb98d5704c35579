"""NVIDIA's Transformer Engine. Written from its source, and never run."""

from __future__ import annotations

from otel_train.core.patches import Patch, Wrap
from otel_train.core.versions import Versions
from otel_train.probe.library import Library
from otel_train.probe.reporter import Reporter

_GRAPHS = "transformer_engine.pytorch.graph"

LIBRARY = Library(
    Patch(
        "transformer_engine",
        "way for Transformer Engine to graph an instrumented model",
        (Wrap(_GRAPHS, "_make_graphed_callables", Reporter.lift_hooks, Reporter.put_hooks_back),),
        Reporter,
        only_with=_GRAPHS,
    ),
    # Each of its layers notes this as its forward begins.
    runs_in_fp8=lambda module: vars(module).get("fp8") is True,
    versions=Versions("transformer-engine", "2.1", "2.21"),
)
