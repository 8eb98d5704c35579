"""NVIDIA's Transformer Engine. Written from its source, and never run."""

from __future__ import annotations

from torch import nn

from otel_train.core.patches import Patch, Wrap
from otel_train.core.versions import Versions
from otel_train.probe.library import UNKNOWN_DTYPE, Library
from otel_train.probe.reporter import Reporter

_GRAPHS = "transformer_engine.pytorch.graph"
_RECIPES = {
    "DelayedScaling": "float8",
    "Float8CurrentScaling": "float8",
    "Float8BlockScaling": "float8",
    "MXFP8BlockScaling": "float8",
    "NVFP4BlockScaling": "float4",
}


def _narrow_dtype(module: nn.Module) -> str | None:
    """A layer notes both as its forward begins. `fp8` is set under any recipe, also for FP4."""
    if vars(module).get("fp8") is not True or "fp8_meta" not in vars(module):
        return None
    recipe = vars(module)["fp8_meta"].get("recipe")
    # The backward then runs in the wide dtype, and has two thirds of the FLOPs.
    if getattr(recipe, "backward_override", None):
        return None
    known = (_RECIPES.get(kind.__name__) for kind in type(recipe).__mro__)
    return next(filter(None, known), UNKNOWN_DTYPE)


LIBRARY = Library(
    Patch(
        "transformer_engine",
        "way for Transformer Engine to graph an instrumented model",
        (Wrap(_GRAPHS, "_make_graphed_callables", Reporter.lift_hooks, Reporter.put_hooks_back),),
        Reporter,
        only_with=_GRAPHS,
    ),
    narrow_dtype=_narrow_dtype,
    versions=Versions("transformer-engine", "2.1", "2.21"),
)
