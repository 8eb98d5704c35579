"""The parallel state of libraries that keep their own, where the script has imported them."""

from __future__ import annotations

import sys

from torch import nn

from otel_train.capture.layout import meshes
from otel_train.capture.layout.evidence import Evidence

_MEGATRON = {
    "dp": "get_data_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "tp": "get_tensor_model_parallel_group",
    "cp": "get_context_parallel_group",
    "ep": "get_expert_model_parallel_group",
}
_FAIRSCALE = {
    "dp": "get_data_parallel_group",
    "pp": "get_pipeline_parallel_group",
    "tp": "get_model_parallel_group",
    "cp": "get_context_parallel_group",
}
_STATES = {
    "megatron.core.parallel_state": _MEGATRON,
    "fairscale.nn.model_parallel.initialize": _FAIRSCALE,
}
_NANOTRON = {"dp": "dp_pg", "pp": "pp_pg", "tp": "tp_pg", "cp": "cp_pg"}


def from_parallel_state(evidence: Evidence, modules: list[nn.Module]) -> None:
    for name, getters in _STATES.items():
        state = sys.modules.get(name)
        if state is not None and state.model_parallel_is_initialized():
            groups = {role: getattr(state, g)() for role, g in getters.items() if hasattr(state, g)}
            _add(evidence, name.partition(".")[0], groups)
    for module in modules:
        if hasattr(context := vars(module).get("parallel_context"), "dp_pg"):
            _add(evidence, "nanotron", {r: getattr(context, a, None) for r, a in _NANOTRON.items()})


def _add(evidence: Evidence, source: str, groups: dict[str, object]) -> None:
    evidence.add_source(source)
    evidence.holds_parameters = True
    for role, group in groups.items():
        # Megatron keeps a list where a rank is in several pipelines.
        for each in group[:1] if isinstance(group, list) else [group]:
            if each is not None:
                evidence.roles[role].append(meshes.ranks_of(each))
