"""The one cache of what a call comes to: its tokens, its FLOPs and their dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import TypeVar

from otel_train.core.work import Count, Work
from otel_train.probe.analysis import contents, tokens
from otel_train.probe.analysis.batches import Inputs
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.analysis.ownership import Ownership
from otel_train.probe.analysis.tokens import Shape
from otel_train.probe.forwards.calls import Call, TrackedForward
from otel_train.probe.forwards.counting import FlopCounting
from otel_train.probe.forwards.estimate import FlopEstimate
from otel_train.probe.forwards.substitutes import EndedCall
from otel_train.probe.recorder import Recorder

T = TypeVar("T")

MAX_PLANS = 1024
MAX_ESTIMATES = 512


class ForwardPlan:
    """What holds for every call with the same key that makes the same lookups."""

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


class Plans:
    """A call's key is its module, its modes and the signature of its arguments."""

    def __init__(self, counting: FlopCounting, recorder: Recorder, ownership: Ownership) -> None:
        self.by_key: dict[Hashable, ForwardPlan] = {}
        # Each may know the tokens of a later pipeline stage, which is given no ids. It gives
        # their shape, and whether the call's arguments alone decide that.
        self.stage_shapes: list[Callable[[HookedModule, Inputs], tuple[Shape, bool] | None]] = []
        self._counting = counting
        self._estimates: dict[Hashable, FlopEstimate] = {}
        self._recorder = recorder
        self._ownership = ownership

    def clear(self) -> None:
        self.by_key.clear()
        self._estimates.clear()

    def _forget(self, estimate: FlopEstimate) -> None:
        for key in [key for key, plan in self.by_key.copy().items() if plan.estimate is estimate]:
            self.by_key.pop(key, None)

    def _estimate(self, call: Call, inputs: Inputs) -> FlopEstimate:
        assert call.key is not None
        key = call.key[:-1], inputs.structure
        if (estimate := self._estimates.get(key)) is None:
            estimate = self._counting.new_estimate(call, self._forget)
            _keep(self._estimates, key, estimate, MAX_ESTIMATES)
        return estimate

    def begin(self, call: Call) -> None:
        """For a call that has no plan, or whose plan is due to be checked."""
        inputs = Inputs(call.hooked.names, call.args, call.kwargs)
        estimate = self._estimate(call, inputs)
        if call.plan is None:
            estimate.calls += 1
        self._counting.begin(call, estimate, inputs)

    def end(self, call: Call, output: object) -> ForwardPlan:
        """For a call that had no plan, was watched, or has gone another way than its plan."""
        hooked, inputs = call.hooked, Inputs(call.hooked.names, call.args, call.kwargs)
        shapes, is_settled = self._token_shapes(call, inputs)
        if hooked.batch_first is None and call.watch is not None:
            leading = shapes[0] if shapes else inputs.leading_sizes()
            hooked.batch_first = call.watch.counter.is_batch_first(leading)
        plan = ForwardPlan(call, inputs, self._estimate(call, inputs), shapes)
        if not is_settled:
            plan.lookups = None
        length = plan.length or call.forward.length
        if (module := hooked.module()) is None:
            return plan
        ended = EndedCall(
            call, module, inputs, shapes, length, output, self._recorder, self._ownership
        )
        plan.count, holds = self._counting.end(ended, plan.estimate, output)
        if holds:
            if call.plan is not None and plan.count is call.plan.count:
                plan.path, plan.other_paths = call.plan.path, call.plan.other_paths
            _keep(self.by_key, call.key, plan, MAX_PLANS)
        return plan

    def _token_shapes(self, call: Call, inputs: Inputs) -> tuple[list[Shape], bool]:
        hooked = call.hooked
        if not hooked.whole and not hooked.has_embedding:
            return [], True
        if hooked.is_stage or not call.embedded:
            for find in self.stage_shapes:
                if (found := find(hooked, inputs)) is not None:
                    return [found[0]], found[1]
        return tokens.token_shapes(hooked, inputs, [*(call.embedded or call.other_lookups)]), True


def _keep(cache: dict[Hashable, T], key: Hashable, value: T, limit: int) -> None:
    cache[key] = value
    if len(cache) > limit:
        cache.pop(next(iter(cache)), None)
