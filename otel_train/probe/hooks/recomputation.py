"""Marks the forwards that activation checkpointing runs again inside a backward."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from otel_train.core import events
from otel_train.core.patches import Patch, Wrap
from otel_train.probe.compat import private
from otel_train.probe.probe import Probe

_TORCH = "torch.utils.checkpoint"
_ENGINE = "transformer_engine.pytorch.distributed"
_MEGATRON = "megatron.core.activation_policy.recompute.checkpointing"
_OLDER_MEGATRON = "megatron.core.tensor_parallel.random"

# Each of these runs a forward again, and then perhaps calls backward on its result.
_FUNCTIONS = (
    (_TORCH, "CheckpointFunction.backward"),
    (_MEGATRON, "CheckpointFunction.backward"),
    (_MEGATRON, "_RecomputeRegion.rebuild"),
    (_OLDER_MEGATRON, "CheckpointFunction.backward"),
    (_OLDER_MEGATRON, "CheckpointWithoutOutput._recompute"),
    ("deepspeed.runtime.activation_checkpointing.checkpointing", "CheckpointFunction.backward"),
    (_ENGINE, "_CheckpointFunction.backward"),
)


class RecomputationHooks:
    """One run's callbacks, on whichever thread runs its backward.

    Only the outermost recomputation is marked. In a light step none is timed.
    """

    def __init__(self, probe: Probe) -> None:
        self._recorder, self._clock, self._patcher = probe.recorder, probe.clock, probe.patcher
        # Once some of it cannot be seen, the rest would be a wrong number.
        self._is_hidden = False
        self._noted_step: int | None = None
        self._is_open = False
        self._contexts = 0  # that are open, inside the one that is being timed or with it
        self._task: int | None = None  # the backward in which a function is being timed
        self._follows_backward = False

    def _begin(self) -> bool:
        """Whether it is timed."""
        clock, recorder = self._clock, self._recorder
        self._is_hidden |= recorder.captured is not None
        if self._is_hidden or self._is_open or not clock.is_in_backward:
            return False
        if clock.may_be_light:
            if self._noted_step != clock.steps:
                self._noted_step = clock.steps
                recorder.note(events.RECOMPUTE_BEGIN)
            return False
        if not private.in_backward() or private.in_fake_trace():
            return False
        recorder.append((events.RECOMPUTE_BEGIN, recorder.now_within(), None))
        self._is_open = True
        return True

    def _end(self) -> None:
        self._is_open, self._task = False, None
        self._recorder.append((events.RECOMPUTE_END, self._recorder.now_within(), None))

    def before_context(self, *_: Any) -> None:
        if self._contexts or self._begin():
            self._contexts += 1

    def after_context(self, *_: Any) -> None:
        if self._contexts:
            self._contexts -= 1
            if not self._contexts:
                self._end()

    def before_function(self, *_: Any) -> int | None:
        if not self._begin():
            return None
        if not self._follows_backward:
            self._follows_backward = True
            self._patcher.wrap(torch.autograd, PATCH, _BACKWARD, self)
        self._task = private.graph_task_id()
        return self._task

    def before_backward(self, *_: Any) -> None:
        if self._task is not None and self._task == private.graph_task_id():
            self._end()

    def after_function(self, task: int | None, _: Any) -> None:
        if task is not None and task == self._task:
            self._end()

    def before_compiling(self, *_: Any) -> None:
        """Dynamo has taken a checkpoint into a graph, whose backward will recompute unseen."""
        self._is_hidden |= torch.is_grad_enabled()


_Hooks = RecomputationHooks
_BACKWARD = Wrap("torch.autograd", "backward", _Hooks.before_backward)


def _wraps() -> Iterator[Wrap]:
    for module, path in _FUNCTIONS:
        callbacks = _Hooks.before_function, _Hooks.after_function
        yield Wrap(module, path, *callbacks, optional=module != _TORCH)
    # A checkpoint that is not reentrant runs the forward inside this context.
    for module in (_TORCH, _ENGINE):
        path, optional = "_recomputation_hook", module != _TORCH
        yield Wrap(module, f"{path}.__enter__", _Hooks.before_context, optional=optional)
        yield Wrap(module, f"{path}.__exit__", after=_Hooks.after_context, optional=optional)
    path = "TagActivationCheckpoint.__call__"
    yield Wrap("torch._higher_order_ops.wrap", path, _Hooks.before_compiling, optional=True)


PATCH = Patch(
    "recomputation",
    "time in recomputation, which then counts as other compute",
    tuple(_wraps()),
    RecomputationHooks,
    also="under a reentrant checkpoint, `torch.autograd.backward`",
)
