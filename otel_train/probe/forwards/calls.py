"""One call of the model or of a part, and the forward that it belongs to."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from otel_train.core.events import Forward, Terms
from otel_train.core.patches import Args, Kwargs
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.analysis.tokens import Shape
from otel_train.probe.recorder import ThreadState

if TYPE_CHECKING:
    from otel_train.probe.analysis.flops.watch import Watch
    from otel_train.probe.forwards.plans import ForwardPlan


class TrackedForward(Forward):
    """With what only the probe needs to know of it."""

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
    """From its first hook to its second."""

    def __init__(
        self, hooked: HookedModule, forward: TrackedForward, grad: bool, args: Args, kwargs: Kwargs
    ) -> None:
        self.hooked = hooked
        self.forward = forward
        self.grad = grad
        self.args = args
        self.kwargs = kwargs
        self.traced = False
        # How many calls of the same module are running inside this one.
        self.depth = 0
        # None if its work is not counted, as in eval.
        self.key: tuple[Any, ...] | None = None
        self.plan: ForwardPlan | None = None
        # Autograd's number for its first node and, once it has ended, how many nodes it made.
        self.first_node = self.path = 0
        self.watch: Watch | None = None
        # The shapes of the ids that reached the token embedding.
        self.embedded: tuple[Shape, ...] = ()
        # Looked up without gradients, or by the script just before the call. A last resort.
        self.other_lookups: tuple[Shape, ...] = ()

    # The dtype of the autocast that is on as it begins, and as it looks its tokens up.
    autocast: Any = None
    autocast_inside: Any = None
    # Gradient caching has called it from inside a backward.
    is_replay = False
    # What backward has been called on inside it.
    inner_loss: Terms | None = None
