"""What the Python stack shows of torch's work in progress, by the names of torch's frames."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from otel_train.core.subclasses import subclasses_of

DYNAMO = "torch._dynamo.eval_frame"


def frames() -> Iterator[FrameType]:
    """The caller's stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def under_compile() -> bool:
    """Whether the caller runs, untraced, below a function from torch.compile."""
    return any(
        "callback" in frame.f_code.co_freevars and frame.f_globals.get("__name__") == DYNAMO
        for frame in frames()
    )


def module_of(frame: FrameType) -> torch.nn.Module | None:
    """The module that the frame is calling, if it is a frame of Module.__call__."""
    return frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None


def running_modules() -> list[torch.nn.Module]:
    """The modules whose calls are in progress on this thread, innermost first."""
    return [module for frame in frames() if (module := module_of(frame)) is not None]


def call_arguments(module: torch.nn.Module) -> list[Any]:
    """What a running module was called with."""
    for frame in frames():
        if module_of(frame) is module:
            return [*frame.f_locals["args"], *frame.f_locals["kwargs"].values()]
    return []


def compiled_call(frame: FrameType) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The function and its arguments, if this is the frame of a function from torch.compile."""
    values = frame.f_locals if "callback" in frame.f_code.co_freevars else {}
    if not {"fn", "args", "kwargs"} <= values.keys():
        return None
    return values["fn"], values["args"], values["kwargs"]


def outermost_function_node() -> Any:
    """The autograd node of the outermost custom Function whose forward is running."""
    node = None
    for frame in frames():
        if _function_of(frame.f_code) and frame.f_code.co_varnames:
            node = frame.f_locals.get(frame.f_code.co_varnames[0])
    return node if isinstance(node, torch.autograd.function.BackwardCFunction) else None


def whereabouts() -> tuple[torch.nn.Module | None, list[tuple[str, FrameType]]]:
    """The innermost running module, and the custom Functions running inside it, by name."""
    functions: list[tuple[str, FrameType]] = []
    for frame in frames():
        if (module := module_of(frame)) is not None:
            return module, functions
        if (name := _function_of(frame.f_code)) is not None:
            functions.append((name, frame))
    return None, functions


def arguments_of(frame: FrameType) -> dict[str, Any]:
    """A running function's named arguments, in their order, as they now stand."""
    code, values = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {name: values.get(name) for name in names}


@functools.lru_cache(4096)
def _function_of(code: CodeType) -> str | None:
    """The custom Function whose forward this is. From torch 2.14, `apply` leaves no frame."""
    for cls in subclasses_of(torch.autograd.Function):
        forward: Any = vars(cls).get("forward")
        if getattr(inspect.unwrap(forward), "__code__", None) == code:
            return cls.__name__
    return None


def in_recomputation() -> bool:
    """Inside a backward: whether a checkpoint or a custom Function called us, and not a hook."""
    for frame in frames():
        module = frame.f_globals.get("__name__", "")
        if module == "torch.autograd.graph" and frame.f_code.co_name == "_engine_run_backward":
            break
        if module == "torch.autograd.function" or re.search("checkpoint|remat|recompute", module):
            return True
    return False


def in_optimizer_step() -> bool:
    scope = vars(sys.modules["torch.optim.optimizer"])
    return any(f.f_globals is scope and "wrapper" in f.f_code.co_name for f in frames())
