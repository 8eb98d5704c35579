"""torchao runs FP8 and FP4 inside tensor subclasses, which show their original dtype."""

from __future__ import annotations

import re

from torch import nn

from otel_train.core.versions import Versions
from otel_train.probe.library import Library

# torchtitan has layers of its own around torchao's kernels, and names them in the same way.
_PACKAGES = ("torchao.", "torchtitan.")
_DTYPES = {"float4": re.compile("FP4"), "float8": re.compile("Float8|FP8")}
# These only round or watch their values, and multiply in the wide dtype.
_IMITATION = re.compile("FakeQuant|Observed|QDQ")


def _narrow_dtype(module: nn.Module) -> str | None:
    if getattr(vars(module).get("config"), "emulate", False):
        return None
    kinds = *type(module).__mro__, *map(type, module.parameters(recurse=False))
    names = " ".join(kind.__name__ for kind in kinds if kind.__module__.startswith(_PACKAGES))
    if _IMITATION.search(names):
        return None
    return next((dtype for dtype, pattern in _DTYPES.items() if pattern.search(names)), None)


LIBRARY = Library(
    narrow_dtype=_narrow_dtype,
    versions=Versions("torchao", "0.7", "0.18"),
)
