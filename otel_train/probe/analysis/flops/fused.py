"""Notices the fused kernels whose cost is not known."""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from otel_train.probe.analysis import structure
from otel_train.probe.analysis.flops.kernels import ATTENTION
from otel_train.probe.analysis.flops.lineage import Lineage, tensors_among
from otel_train.probe.compat import private, stack

_HEAVY = re.compile(r"gemm|matmul|mm(\b|_)|linear|conv(?!er)|moe|scan|ssd|delta", re.I)
_LIGHT = re.compile(r"norm|rot|rope|pad|loss|permut", re.I)


class Function(NamedTuple):
    """A custom autograd Function whose forward is running."""

    name: str
    frame: FrameType

    def arguments(self) -> dict[str, Any]:
        return stack.arguments_of(self.frame)

    def matrices_needing_grad(self) -> list[bool]:
        """For each of its inputs that could be a side of a product."""
        context, *inputs = *self.arguments().values(), None
        flags = getattr(context, "needs_input_grad", ())
        pairs = zip(inputs, flags, strict=False)
        return [flag for value, flag in pairs if isinstance(value, Tensor) and value.dim() > 1]


def whereabouts() -> tuple[nn.Module | None, Function | None]:
    """The innermost running module, and the custom Function that it has called, if any."""
    module, functions = stack.whereabouts()
    own = (Function(*found) for found in functions if "checkpoint" not in found[0].lower())
    return module, next(own, None)


class UnknownKernels:
    """Notes custom kernels that do heavy work with no product seen, on the counting thread."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._suspects: dict[tuple[int, str], str] = {}
        self._cleared: set[tuple[int, str]] = set()

    def see_operator(self, name: str, arguments: Mapping[str, Any]) -> None:
        """For an operator from outside torch."""
        module, _ = whereabouts()
        if module is not None and self._is_heavy(name, arguments, module):
            self._suspects.setdefault((id(module), name), f"the operator {name} is not known")

    def see_function(self, module: nn.Module, function: Function) -> None:
        key = id(module), function.name
        if self._is_heavy(function.name, function.arguments(), module):
            where = f"{function.name} in {type(module).__name__}"
            self._suspects.setdefault(key, f"{where} runs a fused kernel")

    def see_product(self, module: nn.Module | None, function: Function | None) -> None:
        if function is not None:
            self._cleared.add((id(module), function.name))

    def _is_heavy(self, name: str, arguments: Mapping[str, Any], module: nn.Module) -> bool:
        """By its name, or as it takes both a matrix of weights and data."""
        if not _LIGHT.search(name) and (_HEAVY.search(name) or ATTENTION.search(name)):
            return True
        tensors = [tensor for tensor in tensors_among(arguments.values()) if tensor.dim() > 1]
        data = [t for t in tensors if t.is_floating_point() and not self._lineage.is_weight(t)]
        matrices = [t for t in tensors if isinstance(private.base_of(t), nn.Parameter)]
        # A weight with a value for each head and channel is applied element by element.
        ends = {tensor.shape[-2:] for tensor in data if tensor.dim() > 3}
        if structure.is_embedding(module) or all(matrix.shape in ends for matrix in matrices):
            self._lineage.use(matrices)
            return False
        return bool(data)

    def hides_attention(self) -> bool:
        return any(ATTENTION.search(name) for _, name in self._suspects.keys() - self._cleared)

    def problem(self) -> str | None:
        return next((why for key, why in self._suspects.items() if key not in self._cleared), None)
