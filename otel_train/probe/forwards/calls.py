"""What is kept of a call, of the forward that it belongs to, and of calls like it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

from otel_train.core.events import Forward, Terms
from otel_train.core.patches import Args, Kwargs
from otel_train.core.work import Count, Work
from otel_train.probe.analysis import contents, tokens
from otel_train.probe.analysis.batches import Inputs
from otel_train.probe.analysis.flops.watch import Watch
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.analysis.tokens import Shape
from otel_train.probe.compat import stack
from otel_train.probe.forwards.estimate import FlopEstimate
from otel_train.probe.recorder import ThreadState


class TrackedForward(Forward):
    """A forward, with what only the probe needs to know. Its thread and autograd's fill it in."""

    thread: ThreadState
    lead: HookedModule | None = None  # the module that was called first
    # The shapes looked up, while it has run nothing but embeddings; and whether a call of the
    # model has since taken their place.
    lookups: Sequence[Shape] | None = None
    superseded = False
    # The range of the autograd nodes that it made, if it is one whole call.
    first_node: int | None = None
    last_node = 0
    # If a CUDA graph has captured it: what counts the values of each replay's batch.
    recounts: tuple[Callable[[Forward], object], ...] = ()

    def replayed(self) -> TrackedForward:
        """A copy with the padding, labels and documents that its inputs now hold."""
        forward = copy.copy(self)
        forward.recounts = ()
        for recount in self.recounts:
            recount(forward)
        return forward


class Call:
    """One run of a hooked module, from its first hook to its last. Only its thread uses it."""

    # Most calls set few of these, so the defaults are the class's.
    traced = False
    # How many calls of the same module are running inside this one.
    depth = 0
    # None if its work is not counted, as in eval.
    key: tuple[Any, ...] | None = None
    plan: ForwardPlan | None = None
    # Autograd's number for its first node and, once it has ended, how many nodes it made.
    first_node = path = 0
    watch: Watch | None = None
    # The shapes of the ids that reached the token embedding.
    embedded: tuple[Shape, ...] = ()
    # Looked up without gradients, or by the script just before the call. A last resort.
    other_lookups: tuple[Shape, ...] = ()
    # The dtype of the autocast that is on as it begins, and as it looks its tokens up.
    autocast: Any = None
    autocast_inside: Any = None
    # Gradient caching has called it from inside a backward.
    is_replay = False
    # What backward has been called on inside it.
    inner_loss: Terms | None = None

    def __init__(
        self, hooked: HookedModule, forward: TrackedForward, grad: bool, args: Args, kwargs: Kwargs
    ) -> None:
        self.hooked = hooked
        self.forward = forward
        self.grad = grad
        self.args = args
        self.kwargs = kwargs

    def add_lookup(self, shape: Shape, autocast: Any) -> None:
        if self.key is None:
            return
        self.embedded += (shape,)
        if autocast is not None:
            self.autocast_inside = autocast
        if (lookups := self.forward.lookups) is not None and self.forward.lead is not None:
            self.forward.lookups = [*lookups, shape]


class ForwardPlan:
    """What holds for every call with the same key and lookups. The training thread uses it."""

    def __init__(
        self, call: Call, inputs: Inputs, estimate: FlopEstimate, shapes: list[Shape]
    ) -> None:
        hooked = call.hooked
        self.estimate = estimate
        self.count = Count()
        self.path = call.path
        # The work of calls that went another way, by their paths. None if it is not known.
        self.other_paths: dict[int, Work | None] = {}
        # None if the lookups and the arguments do not settle the tokens.
        self.lookups: object = call.embedded, call.other_lookups
        self.shapes = shapes
        self.tokens = self.length = None
        if shapes:
            self.tokens = sum(map(math.prod, shapes))
            self.samples, self.length = tokens.rows_and_length(shapes[0], hooked.batch_first)
        else:
            self.samples = tokens.samples_without_tokens(hooked, inputs, call.args)
        # Masks, labels and documents must be counted anew in each call.
        has_values = bool(shapes) and call.grad and contents.has_values(inputs)
        self.has_values = has_values or bool(inputs.block_masks)

    def add_to(self, forward: TrackedForward, grad: bool) -> None:
        if grad and not forward.grad:
            forward.grad, forward.tokens = True, None  # those were a teacher's tokens
        if forward.tokens is None:
            if self.tokens is not None or forward.samples is None:
                forward.samples, forward.length = self.samples, self.length
            forward.tokens = self.tokens
        elif grad and self.tokens:
            forward.tokens += self.tokens
        forward.counts += (self.count,)


def whole_forward(state: ThreadState, hooked: HookedModule, first_node: int) -> TrackedForward:
    """One that is a single call of the model, in training mode and with gradients."""
    forward = TrackedForward()
    forward.thread, forward.lead, forward.counts_batch = state, hooked, hooked.counts_batch
    forward.first_node = first_node
    return forward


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
    """Begin a call. Parts that the script calls one after another make up one forward."""
    forward: TrackedForward | None = state.round
    handed: tuple[Shape, ...] = ()
    if forward is not None and forward.lookups and hooked.has_embedding and not hooked.is_lookup:
        # The script looked the embeddings up itself, to hand them to the model.
        handed = tuple(forward.lookups)
        forward.lookups, forward.superseded = None, True
        forward = None
    if forward is not None and forward.generating and grad:
        forward = None  # training may begin with another part than generation did
    if hooked.whole or forward is None or forward.lead is hooked or forward.training != training:
        forward = new_forward(state, hooked, training, grad)
    if not hooked.is_lookup:
        forward.lookups = None
    state.round = None if hooked.whole else forward
    call = Call(hooked, forward, grad, args, kwargs)
    call.other_lookups = handed
    return call
