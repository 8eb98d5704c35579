"""The one cache of what a call comes to: its tokens, its FLOPs and their dtype."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import TypeVar

from otel_train.core.events import Forward
from otel_train.probe.analysis import contents, tokens
from otel_train.probe.analysis.batches import Inputs, map_tensors, without_floats
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.analysis.ownership import Ownership
from otel_train.probe.analysis.tokens import Shape
from otel_train.probe.forwards.calls import Call, ForwardPlan
from otel_train.probe.forwards.counting import FlopCounting
from otel_train.probe.forwards.estimate import FlopEstimate, Method
from otel_train.probe.forwards.substitutes import EndedCall
from otel_train.probe.library import StageInput, declared
from otel_train.probe.recorder import Recorder

T = TypeVar("T")

MAX_PLANS = 1024
MAX_ESTIMATES = 512


class Plans:
    """Keeps a plan for each key: a call's module, its modes and the signature of its arguments.

    The thread that runs the model uses it.
    """

    def __init__(self, counting: FlopCounting, recorder: Recorder, ownership: Ownership) -> None:
        self.by_key: dict[Hashable, ForwardPlan] = {}
        # Each batch's shape as a trainer has given it, for a pipeline stage that gets no ids.
        self.declared_batch: Shape | None = None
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
        """The shapes of its tokens, and whether its arguments and lookups alone decide them."""
        hooked = call.hooked
        if not hooked.whole and not hooked.has_embedding:
            return [], True
        if hooked.is_stage or not call.embedded:
            if shape := self._shape_from_library(hooked, inputs):
                return [shape], False
            if (shape := tokens.stage_shape(hooked, inputs)) is not None:
                return [shape], True
        return tokens.token_shapes(hooked, inputs, [*(call.embedded or call.other_lookups)]), True

    def _shape_from_library(self, hooked: HookedModule, inputs: Inputs) -> Shape | None:
        if self.declared_batch and hooked.whole and "input_ids" not in inputs.named:
            hooked.is_stage = True
            return self.declared_batch
        for read in declared("stage_input"):
            given: StageInput | None = read(hooked.module())
            if given is not None:
                hooked.is_stage, hooked.sequence_shards = True, given.sequence_shards
                return given.shape
        return None

    def count_values(self, call: Call, plan: ForwardPlan) -> None:
        """Count the padding, labels and documents in a call's arguments, which no plan can hold."""
        hooked = call.hooked
        if self._recorder.captured is None:
            inputs = Inputs(hooked.names, call.args, call.kwargs)
            self._count_values(hooked, plan, inputs, call.forward)
        else:
            # Counting takes a few small kernels, which must not become part of the script's graph.
            inputs = Inputs(hooked.names, *map_tensors((call.args, call.kwargs), without_floats))
            count = partial(self._count_values, hooked, plan, inputs, is_replay=True)
            call.forward.recounts += (count,)

    def _count_values(
        self,
        hooked: HookedModule,
        plan: ForwardPlan,
        inputs: Inputs,
        forward: Forward,
        is_replay: bool = False,
    ) -> None:
        stage = self._recorder.stage
        contents.add_masks(forward, inputs, plan.shapes, stage)
        documents = contents.find_documents(inputs)
        contents.count_documents(forward, inputs, documents, stage)
        if plan.estimate.method is not Method.NONE:
            contents.add_documents(forward, documents, hooked.windows, stage)
            contents.add_block_masks(forward, inputs, stage, are_rewritten=is_replay)


def _keep(cache: dict[Hashable, T], key: Hashable, value: T, limit: int) -> None:
    cache[key] = value
    if len(cache) > limit:
        cache.pop(next(iter(cache)), None)
