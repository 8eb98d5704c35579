"""Hooks the model's own modules. probe/forwards does the work."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_module_registration_hook

from otel_train.core.patches import Patch
from otel_train.core.users import Undo, Users
from otel_train.probe.analysis import structure
from otel_train.probe.compat import private
from otel_train.probe.probe import Probe
from otel_train.probe.reporter import Reporter, converter

_CONVERTERS = (
    ("torch.jit._recursive", "create_script_module"),
    ("torch.export._trace", "_export"),
    ("torch.cuda.graphs", "make_graphed_callables"),
    ("torch.xpu.graphs", "make_graphed_callables"),
)


def _after_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not is_dynamo_compiling():
        for note in _runs.all:
            note(parent, child)


def _install() -> Undo:
    private.skip_frames(_after_new_child, callees=True)
    return register_module_module_registration_hook(_after_new_child).remove


_runs: Users[Callable[..., object]] = Users(_install)


def _hook_models(probe: Probe) -> Reporter:
    models = probe.ownership.models()
    embedded = [bool(structure.token_embeddings(model)) for model in models]
    first = embedded.index(any(embedded))
    probe.forwards.modules.is_on = True
    for index, model in enumerate(models):
        probe.forwards.modules.add(model, counts_batch=index == first)
    probe.forwards.follow_models()
    probe.patcher.join(_runs, probe.patcher.guard(probe.forwards.changes.note_new_child))
    return Reporter(probe)


PATCH = Patch(
    "forward",
    "tokens, samples, FLOPs, MFU, or time in forward, eval and generate",
    tuple(converter(*place) for place in _CONVERTERS),
    _hook_models,
    also="forward hooks on the model, its direct parts and its token embedding, and torch's global "
    "hook for new submodules",
    withholds=("forward", "eval", "generate"),
)
