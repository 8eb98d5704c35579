"""Joins the calls of a model's parts into forwards, where the script bypasses the model itself."""

from __future__ import annotations

from otel_train.core.patches import Args, Kwargs
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.analysis.tokens import Shape
from otel_train.probe.compat import stack
from otel_train.probe.forwards.calls import Call, TrackedForward
from otel_train.probe.recorder import ThreadState


def new_forward(
    state: ThreadState, lead: HookedModule | None, training: bool, grad: bool
) -> TrackedForward:
    forward = TrackedForward()
    forward.thread, forward.lead, forward.training, forward.grad = state, lead, training, grad
    forward.counts_batch = lead is None or lead.counts_batch
    forward.lookups = ()
    if not grad:
        forward.generating = any(f.f_code.co_name == "generate" for f in stack.frames())
    return forward


def join_round(
    state: ThreadState, hooked: HookedModule, training: bool, grad: bool, args: Args, kwargs: Kwargs
) -> Call:
    """Parts that the script calls one after another make up one forward."""
    forward: TrackedForward | None = state.round
    handed: tuple[Shape, ...] = ()
    if forward is not None and forward.lookups and hooked.has_embedding and not hooked.is_lookup:
        # The script looked the embeddings up itself, to hand them to the model.
        handed = tuple(forward.lookups)
        forward.lookups, forward.superseded = None, True
        forward = None
    if hooked.whole or forward is None or forward.lead is hooked or forward.training != training:
        forward = new_forward(state, hooked, training, grad)
    if not hooked.is_lookup:
        forward.lookups = None
    state.round = None if hooked.whole else forward
    call = Call(hooked, forward, grad, args, kwargs)
    call.other_lookups = handed
    return call
