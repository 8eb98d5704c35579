"""Counts a forward into the step once a backward reaches its output."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from otel_train.capture import private
from otel_train.capture.batches import tensors_in
from otel_train.capture.drafts import Forward
from otel_train.capture.patches import Patches
from otel_train.capture.recorder import Recorder

_MAX_OUTPUT_HOOKS = 16
_MAX_AWAITED = 4096


class Reach:
    def __init__(
        self, recorder: Recorder, patches: Patches, on_bypassed: Callable[[Forward], object]
    ) -> None:
        self._recorder = recorder
        self._on_bypassed = on_bypassed
        self._on_gradient = patches.guard(self._differentiate)
        # Forwards whose output we could not hook, such as compiled ones.
        self.presumed: list[Forward] = []
        self.hooks: deque[tuple[Any, Forward]] = deque(maxlen=_MAX_AWAITED)

    def await_backward(self, forward: Forward, output: Any) -> None:
        hook = partial(self._on_gradient, forward)
        if not torch.is_grad_enabled():  # inside a reentrant checkpoint, whose node stands in
            if (node := private.outermost_function_node()) is None:
                self.presume(forward)
            else:
                self.hooks.append((node.register_prehook(hook), forward))
            return
        if isinstance(output, Tensor):
            outputs: Sequence[Tensor] = (output,)
        else:
            found: list[tuple[Any, Any]] = []
            tensors_in(output, found)
            outputs = needing = [tensor for _, tensor in found if tensor.requires_grad]
            # The first are the loss and logits; the last, the top layer's states.
            del needing[_MAX_OUTPUT_HOOKS // 2 : -_MAX_OUTPUT_HOOKS // 2]
            if not found:
                self.presume(forward)
        for tensor in outputs:
            # The base's node, since an in-place change to a view cuts the view's own node out.
            if (node := private.base_of(tensor).grad_fn or tensor.grad_fn) is not None:
                self.hooks.append((node.register_prehook(hook), forward))

    def presume(self, forward: Forward) -> None:
        """A backward might reach it without our hearing, so the next one is taken to."""
        presumed = self.presumed
        # In eval mode only the last can be training's; earlier ones were eval with gradients on.
        if presumed and (presumed[-1] is forward or not presumed[-1].training):
            presumed.pop()
        if len(presumed) < _MAX_AWAITED:
            presumed.append(forward)

    def unhook(self) -> None:
        while self.hooks:
            handle, forward = self.hooks.popleft()
            if handle.hooks_dict_ref() is not None and not forward.differentiated:
                self.presume(forward)
            handle.remove()

    def count_presumed(self) -> None:
        for forward in self.presumed:
            self._differentiate(forward)
        self.presumed.clear()

    def arrive(self) -> None:
        """The backward in progress is our model's."""
        recorder = self._recorder
        recorder.reached = True
        if recorder.captured is None:
            recorder.worked = recorder.sighted = True

    def _differentiate(self, forward: Forward, _: Any = None) -> None:
        recorder = self._recorder
        self.arrive()
        if recorder.captured is not None:
            if not forward.differentiated:
                forward.differentiated = True
                recorder.captured.append(partial(self._replay, forward))
        elif not forward.differentiated and not forward.superseded:
            forward.differentiated = True
            if forward.lead is None:
                self._on_bypassed(forward)
            recorder.draft.forwards.append(forward)

    def _replay(self, forward: Forward) -> None:
        forward.differentiated = False
        self._differentiate(forward)
