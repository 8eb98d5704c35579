"""Tells a rollout or a sampler's loop from the passes without gradients that a step needs."""

from __future__ import annotations

from otel_train.probe.analysis.batches import shape_of, tensors_in
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.forwards.calls import Call, TrackedForward

MIN_FORWARDS = 16


class Rollouts:
    """Marks a long run of training-mode forwards without gradients as generation.

    A teacher's pass, gradient caching and a fixed-point iteration also run without gradients, but
    on the batch that the step then trains on. A frozen encoder is never trained at all. So a run
    counts only if its module has been trained, and never on a batch of that size.

    The thread that trains uses it.
    """

    def __init__(self) -> None:
        self._trained_sizes: dict[HookedModule, set[int | None]] = {}
        self._run: list[TrackedForward] = []  # its first forwards
        self._key: object = None  # what those have in common

    def note_trained(self, call: Call) -> None:
        """For a call with gradients, at least the first of each shape."""
        self._trained_sizes.setdefault(call.hooked, set()).add(_batch_size(call))

    def note_untrained(self, call: Call, backwards: int) -> None:
        """For the first call of a forward without gradients. `backwards` is how many have run."""
        size, trained = _batch_size(call), self._trained_sizes.get(call.hooked)
        if size is None or not trained or size in trained:
            self._key = None
            return
        if (key := (call.hooked, size, backwards)) != self._key:
            self._key, self._run = key, []
        if len(self._run) == MIN_FORWARDS:
            call.forward.generating = True
            return
        self._run.append(call.forward)
        if len(self._run) == MIN_FORWARDS:
            for forward in self._run:
                forward.generating = not forward.grad  # a later part may have had gradients


def _batch_size(call: Call) -> int | None:
    shapes = (shape_of(tensor) for _, tensor in tensors_in((call.args, call.kwargs)))
    return next((shape[0] for shape in shapes if shape), None)
