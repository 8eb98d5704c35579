"""Finds the dtype that a forward's matmuls run in, where they could not all be seen."""

from __future__ import annotations

import inspect
from collections import Counter
from typing import Any

import torch
from torch import nn

from otel_train.core.work import Precision
from otel_train.probe.analysis import structure
from otel_train.probe.compat import private
from otel_train.probe.library import UNKNOWN_DTYPE, declared

AUTOCAST_DEVICES = ("cuda", "xpu", "cpu")


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type in AUTOCAST_DEVICES and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def autocast_around(module: nn.Module) -> torch.dtype | None:
    """That of an autocast that has been put around this very module's forward, as a decorator."""
    function: Any = vars(module).get("forward")
    while (function := getattr(function, "__func__", function)) is not None:
        held = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
        for value in held.values():
            if isinstance(value, torch.autocast) and private.autocast_is_enabled(value):
                dtype: torch.dtype = value.fast_dtype
                return dtype
        function = getattr(function, "__wrapped__", None)
    return None


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cast_by_fsdp(surroundings: list[nn.Module]) -> torch.dtype | None:
    parts = (part for outer in surroundings for part in outer.modules())
    return next(filter(None, map(private.fsdp_parameter_dtype, parts)), None)


def with_narrow_layers(model: nn.Module, seen: Precision | None) -> Precision | None:
    """Libraries run FP8 and FP4 inside kernels and tensor subclasses, so their layers must tell."""
    sizes: Counter[str | None] = Counter({None: 0})
    weights = structure.weights([model])
    for module in model.modules():
        if not structure.is_embedding(module):
            matrices = [w.size for w in weights.get(id(module), {}).values() if len(w.shape) > 1]
            dtypes = (dtype_of(module) for dtype_of in declared("narrow_dtype"))
            sizes[next(filter(None, dtypes), None)] += sum(matrices)
    if (dtype := max(sizes, key=sizes.__getitem__)) is None:
        return seen
    return None if dtype == UNKNOWN_DTYPE else Precision(dtype)


def infer(
    model: nn.Module, autocast: torch.dtype | None, cast: torch.dtype | None
) -> Precision | None:
    """From the autocast that was seen around it, and from its weights or what they are cast to."""
    if autocast is not None:
        return Precision(name_of(autocast))
    floats = (p for p in model.parameters() if not nn.parameter.is_lazy(p))
    sizes: Counter[torch.dtype] = Counter()
    for parameter in (p for p in floats if p.is_floating_point()):
        sizes[parameter.dtype] += parameter.numel() + 1  # ZeRO-3 has emptied them all
    dtype = cast or max(sizes, key=sizes.__getitem__, default=None)
    # Code of the script's own may run fp32 weights under an autocast that we never saw.
    if dtype is None or (dtype.itemsize > 2 and not structure.is_from_a_known_library(model)):
        return None
    return Precision(name_of(dtype))


def allows_tf32(*, convolutions: bool) -> bool:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    # Once the script has used fp32_precision, reading allow_tf32 may raise.
    for backend in (
        getattr(cudnn, "conv", None) if convolutions else matmul,
        cudnn,
        torch.backends,
    ):
        if (precision := getattr(backend, "fp32_precision", None)) is None:
            return bool((cudnn if convolutions else matmul).allow_tf32)
        if precision != "none":
            return bool(precision == "tf32")
    return False
