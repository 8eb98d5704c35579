"""torchao runs FP8 inside tensor subclasses, which look like their original dtype from outside."""

from __future__ import annotations

import re

from torch import nn

from otel_train.core.versions import Versions
from otel_train.probe.library import Library

_FP8 = re.compile(r"Float8|FP8")


def _runs_in_fp8(module: nn.Module) -> bool:
    if getattr(vars(module).get("config"), "emulate", False):
        return False
    kinds = type(module), *map(type, module.parameters(recurse=False))
    return any(k.__module__.startswith("torchao.") and _FP8.search(k.__name__) for k in kinds)


LIBRARY = Library(
    runs_in_fp8=_runs_in_fp8,
    versions=Versions("torchao", "0.7", "0.18"),
)
