"""fairscale keeps a parallel state of its own."""

from __future__ import annotations

from torch import nn

from otel_train.core.versions import Versions
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.library import Library

_GROUPS = {
    "dp": "get_data_parallel_group",
    "pp": "get_pipeline_parallel_group",
    "tp": "get_model_parallel_group",
    "cp": "get_context_parallel_group",
}


def _layout(evidence: Evidence, modules: list[nn.Module]) -> None:
    evidence.add_parallel_state("fairscale.nn.model_parallel.initialize", _GROUPS)


LIBRARY = Library(
    layout=_layout,
    versions=Versions("fairscale", "0.4", "0.4"),
)
