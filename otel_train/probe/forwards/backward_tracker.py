"""Tells the interpreter of each forward that a backward reaches.

A hook on the forward's output shows that in any loop, but is the dearest thing that we do in a
step. Most loops call backward on a loss that lies a few autograd nodes above the forward just
made. Once a loop has kept to that for a while, those few nodes are followed and no hook is set.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from otel_train.core import events
from otel_train.probe.analysis.batches import tensors_in
from otel_train.probe.analysis.ownership import Ownership
from otel_train.probe.compat import private, stack
from otel_train.probe.forwards.calls import Call, TrackedForward
from otel_train.probe.patching import Patcher
from otel_train.probe.recorder import Recorder, ThreadState
from otel_train.probe.step_clock import StepClock

_MAX_OUTPUT_HOOKS = 16
_MAX_AWAITED = 4096
MAX_LOSS_NODES = 32
_PLAIN_PASSES_TO_TRUST = 8


class BackwardTracker:
    """The training thread tells it of forwards and backwards. Autograd's thread calls `reach`."""

    def __init__(
        self,
        recorder: Recorder,
        clock: StepClock,
        patcher: Patcher,
        ownership: Ownership,
        explain_bypass: Callable[[], object],
    ) -> None:
        self._recorder = recorder
        self._ownership = ownership
        self._clock = clock
        self._explain_bypass = explain_bypass
        self._on_gradient = patcher.guard(self.reach)
        self.latest: TrackedForward | None = None  # the last that a backward has reached
        self.hooks: deque[tuple[Any, TrackedForward]] = deque(maxlen=_MAX_AWAITED)
        # How many backwards in a row were found, by following their nodes, to reach one forward.
        self._plain_passes = 0
        # From inside this step's forwards that also returned a loss, which may take their place.
        self.inner_losses: events.Terms = ()

    def await_backward(self, forward: TrackedForward, output: Any) -> None:
        state = forward.thread
        if state.awaits_backward:
            self._plain_passes = 0
        elif forward.first_node is not None and state.unhooked is None:
            forward.last_node, state.newest = private.next_node_number(), forward
            if self._plain_passes >= _PLAIN_PASSES_TO_TRUST and torch.is_grad_enabled():
                state.unhooked, state.awaits_backward = forward, True
                return
        state.awaits_backward = True
        hook = partial(self._on_gradient, forward)
        if not torch.is_grad_enabled():  # inside a reentrant checkpoint, whose node stands in
            if (node := stack.outermost_function_node()) is None:
                self.presume(forward)
            else:
                self.hooks.append((node.register_prehook(hook), forward))
            return
        if isinstance(output, Tensor):
            outputs: Sequence[Tensor] = (output,)
        else:
            found = tensors_in(output)
            outputs = needing = [tensor for _, tensor in found if tensor.requires_grad]
            # The first are the loss and logits; the last, the top layer's states.
            del needing[_MAX_OUTPUT_HOOKS // 2 : -_MAX_OUTPUT_HOOKS // 2]
            if not found:
                self.presume(forward)
        for tensor in outputs:
            # The base's node, since an in-place change to a view cuts the view's own node out.
            if (node := private.base_of(tensor).grad_fn or tensor.grad_fn) is not None:
                self.hooks.append((node.register_prehook(hook), forward))

    def finish_unusual(self, call: Call, output: Any) -> None:
        """For a call that ran inside a backward, or that had one inside it."""
        forward, note = call.forward, self._recorder.note
        if call.is_replay:
            forward.differentiated = True
            self._clock.note_gradient(forward)
            return
        self.await_backward(forward, output)
        losses = [t for _, t in tensors_in(output) if t.numel() == 1 and t.requires_grad]
        if any(loss.grad_fn is None for loss in losses):
            self.presume(forward)  # it has handed that loss out again, for the script's backward
        else:
            note(events.BACKWARD_BEGIN)
            self.reach(forward)
            note(events.BACKWARD_END, call.inner_loss)
            if losses and call.inner_loss:
                self.inner_losses += call.inner_loss

    def follow(self, state: ThreadState, roots: Any, inputs: Any = None) -> None:
        """Before a backward. With `inputs`, it runs only what leads to those tensors."""
        forward, followed, is_found = state.unhooked or state.newest, state.followed, False
        may_reach = (forward or followed) and (inputs is None or self._holds_ours(inputs))
        if may_reach and forward is not None:
            is_near = private.next_node_number() - forward.last_node <= MAX_LOSS_NODES
            nodes = forward.first_node or 0, forward.last_node
            if (is_near or forward is state.unhooked) and leads_to(roots, *nodes):
                is_found = is_near and forward is state.newest and inputs is None
                if forward is state.unhooked:
                    state.unhooked, state.followed = None, nodes
                    self.reach(forward)
        # With a retained graph, a later backward may go through that forward too.
        if may_reach and followed and not is_found and leads_to(roots, *followed):
            self.reach(None)
        state.newest = None
        self._plain_passes = self._plain_passes + 1 if is_found else 0

    @property
    def is_plain(self) -> bool:
        """Whether the loop keeps to one backward for each forward, on a loss just above it."""
        return self._plain_passes >= _PLAIN_PASSES_TO_TRUST

    def _holds_ours(self, inputs: Any) -> bool:
        tensors = [tensor for _, tensor in tensors_in(inputs)]
        return bool(tensors) and self._ownership.owns_any(tensors)

    def presume(self, forward: TrackedForward) -> None:
        """A backward might reach it without our hearing, so the thread's next one is taken to."""
        state = forward.thread
        presumed, state.awaits_backward = state.presumed, True
        # In eval mode only the last can be training's; earlier ones were eval with gradients on.
        if presumed and (presumed[-1] is forward or not presumed[-1].training):
            presumed = presumed[:-1]
        if len(presumed) < _MAX_AWAITED:
            state.presumed = (*presumed, forward)

    def unhook(self) -> None:
        while self.hooks:
            handle, forward = self.hooks.popleft()
            if handle.hooks_dict_ref() is not None and not forward.differentiated:
                self.presume(forward)
            handle.remove()

    def reach_presumed(self, state: ThreadState) -> None:
        presumed, state.presumed = state.presumed, ()
        for forward in presumed:
            self.reach(forward)

    def reach(self, forward: TrackedForward | None, _: Any = None) -> None:
        """On CUDA this runs on autograd's thread. With None, only the model as such is reached."""
        if forward is not None:
            if not forward.thread.has_trained:
                self._recorder.adopt(forward.thread)
            if forward.differentiated or forward.superseded:
                forward = None
            else:
                forward.differentiated, self.latest = True, forward
                if forward.lead is None:
                    self._explain_bypass()
        self._clock.note_gradient(forward)


def leads_to(roots: Any, first: int, last: int) -> bool:
    """Autograd numbers its nodes as it makes them, so a forward's own form one range."""
    if type(roots) is Tensor:
        waiting = [roots.grad_fn]
    else:
        roots = roots if isinstance(roots, tuple | list) else [roots]
        waiting = [getattr(root, "grad_fn", None) for root in roots]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is None:
            continue
        if (number := private.node_number(node)) < last:
            if number >= first:
                return True
        elif node not in seen:
            seen.add(node)
            for earlier, _ in node.next_functions:
                waiting.append(earlier)
    return False
