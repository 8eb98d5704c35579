"""Notes the shapes of the ids that reach a model's token embedding."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled

from otel_train.core.patches import Args, Kwargs
from otel_train.core.work import Count
from otel_train.probe.analysis import precision, tokens
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.analysis.tokens import Shape
from otel_train.probe.compat import private
from otel_train.probe.forwards.backward_tracker import BackwardTracker
from otel_train.probe.forwards.module_hooks import ModuleHooks
from otel_train.probe.forwards.rounds import new_forward
from otel_train.probe.recorder import Recorder

_MAX_LOOKUPS = 4096


class Lookups:
    """An embedding may also be a part of its own, whose call `begin` and `end` then stand for."""

    def __init__(
        self,
        recorder: Recorder,
        backwards: BackwardTracker,
        resting_part: Callable[[Any], HookedModule | None],
        begin: Callable[[HookedModule, Args, Kwargs], None],
        end: Callable[[HookedModule, Any], None],
    ) -> None:
        self._recorder = recorder
        self._backwards = backwards
        self._resting_part = resting_part
        self._begin, self._end = begin, end

    def note(self, hooks: ModuleHooks, args: Args, output: Any) -> None:
        recorder = self._recorder
        state = recorder.threads.state
        call, ids = state.call, args[0] if args else None
        is_planned = call is not None and call.plan is not None and call.hooked.whole
        if is_planned and type(ids) is Tensor and is_grad_enabled() and not private.in_backward():
            call.embedded += (ids.shape,)
            return
        is_replay = call is not None and call.is_replay
        if (
            not isinstance(output, Tensor)
            or state.muted
            or (private.is_no_batch() and not is_replay)
        ):
            return
        if recorder.compiled.has_news:
            recorder.flush_pending()
        shape = tokens.ids_shape(ids) if isinstance(ids, Tensor) else tokens.ids_shape(output, 1)
        if (call := state.call) is None:
            if is_grad_enabled():
                self._look_up_outside_calls(hooks, args, output, shape)
        elif is_grad_enabled() or private.in_custom_function() or not call.grad:
            self.note_shape(shape, precision.autocast_dtype(output.device.type))
        elif len(call.other_lookups) < _MAX_LOOKUPS:
            # A teacher's, unless the model's only embedding is a frozen one.
            call.other_lookups += (shape,)

    def note_shape(self, shape: Shape, autocast: Any) -> None:
        call = self._recorder.threads.state.call
        if call is None or call.key is None:
            return
        call.embedded += (shape,)
        if autocast is not None:
            call.autocast_inside = autocast
        if (lookups := call.forward.lookups) is not None and call.forward.lead is not None:
            call.forward.lookups = [*lookups, shape]

    def _look_up_outside_calls(
        self, hooks: ModuleHooks, args: Args, output: Tensor, shape: Shape
    ) -> None:
        embedding: Any = hooks.module()
        state = self._recorder.threads.state
        if (hooked := self._resting_part(embedding)) is not None:
            # It is a part whose own hooks had come off. It runs no product, so none was missed.
            self._begin(hooked, args, {})
            if state.call is not None:
                self.note(hooks, args, output)
                self._end(hooked, output)
            return
        if not hooks.subject:
            return
        # The script reached past every hooked module. Its tokens can still be counted.
        forward = state.round = new_forward(state, None, embedding.training, True)
        forward.tokens, forward.lookups = math.prod(shape), [shape]
        forward.samples, forward.length = tokens.rows_and_length(shape, True)
        autocast = precision.autocast_dtype(output.device.type)
        forward.counts = (Count(None, precision.infer(embedding, autocast, None)),)
        self._backwards.await_backward(forward, output)
