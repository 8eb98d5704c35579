"""Finds each call's FLOPs once for each input shape, by the best means that the call allows."""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import nn

from otel_train.capture.batches import Inputs, is_integral
from otel_train.capture.drafts import Draft, Forward
from otel_train.capture.entries import Entry
from otel_train.capture.flops import bypass, twin, watch
from otel_train.capture.flops.counter import Counter
from otel_train.capture.flops.fit import Fit, Sizes
from otel_train.capture.flops.formula import Formula, is_from_a_known_library
from otel_train.capture.flops.trainable import Trainable
from otel_train.capture.flops.work import Count, Uncountable, Work, sliding_window
from otel_train.capture.patches import Args, Kwargs
from otel_train.capture.recorder import Recorder
from otel_train.capture.tokens import rows_and_length

MAX_SHAPES = 1024
MAX_KINDS = 512
MAX_TWIN_RUNS = 32
# A count is checked against the live forward at calls 4, 16, 64 and so on.
_RECHECK_FACTOR = 4
_MAX_SURPRISES = 3
_VARIES = "its work changes from call to call at one input shape"
_BYPASSED = "the script runs some of its layers without calling it; call model(...) itself"


class Call:
    """One call of an entry, from its first hook to its second."""

    args: Args = ()
    kwargs: Kwargs | None = None
    inputs: Inputs | None = None
    shapes: list[tuple[int, ...]] | None = None
    output_size: int | None = None
    kind: _Kind | None = None
    count: Count | None = None
    watch: watch.Watch | None = None
    # Its arguments' signature, and the routine that it follows so far.
    signature: Hashable | None = None
    routine: Any = None
    dtype_outside: Any = None
    looked_up: tuple[Any, ...] = ()
    # Made without gradients, or by the script just before the call. A last resort.
    other_lookups: tuple[tuple[int, ...], ...] = ()

    def __init__(self, entry: Entry, forward: Forward, grad: bool, traced: bool) -> None:
        self.entry = entry
        self.forward = forward
        self.grad = grad
        self.traced = traced
        self.embedded: list[tuple[int, ...]] = []


class _Kind:
    """The calls of one entry that differ only in their sizes."""

    def __init__(self) -> None:
        self.counts: OrderedDict[Sizes, Count] = OrderedDict()
        self.fit = Fit()
        self.obstacle: str | None = None
        self.formula: Formula | None = None
        self.hopeless = False
        self.calls = self.surprises = self.twin_runs = 0
        self.recheck_at = _RECHECK_FACTOR

    def find(self, sizes: Sizes) -> Count | None:
        if (count := self.counts.get(sizes)) is not None:
            return count
        work = self.fit.predict(sizes)
        return None if work is None else self.keep(sizes, Count(work))

    def keep(self, sizes: Sizes, count: Count) -> Count:
        self.counts[sizes] = count
        if len(self.counts) > MAX_SHAPES:
            self.counts.popitem(last=False)
        return count


class Precedent(NamedTuple):
    """What a call's count rested on."""

    kind: _Kind | None
    found: Count | None
    surprises: int
    trainable: weakref.ref[Trainable]  # which holds the parameters
    flags: int


class Ledger:
    def __init__(self, recorder: Recorder, *, enabled: bool) -> None:
        self._recorder = recorder
        self._enabled = enabled
        # True while a twin runs: it may reach live modules, whose hooks must then do nothing.
        self.busy = False
        self.on_trainable_change: Callable[[], object] = lambda: None
        self._kinds: OrderedDict[Hashable, _Kind] = OrderedDict()
        self._unsettled: list[tuple[Counter, Callable[[], None]]] = []
        self._windows: dict[Entry, set[int | None]] = {}
        self._trainable: weakref.WeakKeyDictionary[nn.Module, Trainable]
        self._trainable = weakref.WeakKeyDictionary()

    def windows(self, entry: Entry) -> set[int | None]:
        if entry not in self._windows:
            module = entry.module()
            parts = () if module is None else module.modules()
            self._windows[entry] = {None, *map(sliding_window, parts)}
        return self._windows[entry] if self._enabled else set()

    def begin(self, call: Call) -> None:
        module, inputs = call.entry.module(), call.inputs
        if module is None or inputs is None:
            return
        if (trainable := self._trainable.get(module)) is None:
            trainable = self._trainable[module] = Trainable(module)
        if trainable.changed():
            self.on_trainable_change()
        if not self._enabled:
            return
        # With the dtype, since a count says which one its products ran in.
        mode = call.grad, call.forward.training, call.dtype_outside
        key = (call.entry, *mode, trainable.signature, inputs.structure)
        if (kind := self._kinds.get(key)) is None:
            kind = self._kinds[key] = _Kind()
            if len(self._kinds) > MAX_KINDS:
                self._kinds.popitem(last=False)
            if not call.entry.whole and not call.traced and bypass.caller_multiplies(call.entry):
                kind.hopeless = True
                self._explain(call.entry, _BYPASSED)
        call.kind = kind
        kind.calls += 1
        if kind.obstacle is not None or kind.hopeless:
            return
        call.count = kind.find(inputs.sizes)
        if call.count is None or (kind.calls >= kind.recheck_at and call.count.work is not None):
            kind.obstacle = watch.COMPILED if call.traced else watch.obstacle(module)
            call.watch = None if kind.obstacle else watch.Watch()

    def precedent(self, call: Call) -> Precedent | None:
        """None unless a like call is sure to get the same count."""
        kind, module = call.kind, call.entry.module()
        trainable = None if module is None else self._trainable.get(module)
        if call.watch is not None or trainable is None or len(call.forward.counts) != 1:
            return None
        if kind is not None and not kind.hopeless and call.forward.counts[0].work is None:
            return None
        surprises = kind.surprises if kind else 0
        return Precedent(kind, call.count, surprises, weakref.ref(trainable), trainable.signature)

    def follow(self, call: Call, precedent: Precedent) -> bool:
        """In place of `begin`, if the precedent still holds and no recheck is due."""
        kind, count, surprises, reference, flags = precedent
        if (trainable := reference()) is None:
            return False
        if trainable.changed():
            self.on_trainable_change()
        if trainable.signature != flags or (kind is None) == self._enabled:
            return False
        if kind is not None:
            is_watchable = kind.obstacle is None and not kind.hopeless
            if kind.surprises != surprises or (is_watchable and kind.calls + 1 >= kind.recheck_at):
                return False
            kind.calls += 1
        call.kind, call.count = kind, count
        return True

    def end(self, call: Call) -> None:
        count = Count()
        call.forward.counts += (count,)  # stands if anything below fails
        kind, inputs = call.kind, call.inputs
        if kind is None or inputs is None or kind.hopeless:
            return
        if call.watch is not None:
            kind.obstacle = call.watch.counter.problem()
        if kind.obstacle is not None:
            try:
                count.work = self._without_watching(call, kind, inputs)
            except Uncountable as reason:
                kind.hopeless = True
                self._explain(call.entry, f"{kind.obstacle}, and {reason}")
        elif call.watch is not None:
            self._settle_later(call, kind, inputs.sizes, kind.keep(inputs.sizes, count))
        elif call.count is not None:
            call.forward.counts = (*call.forward.counts[:-1], call.count)

    def _settle_later(self, call: Call, kind: _Kind, sizes: Sizes, count: Count) -> None:
        assert call.watch is not None
        counter, forward, expected = call.watch.counter, call.forward, call.count
        length = _length(call)
        if expected is not None:
            kind.recheck_at = kind.calls * _RECHECK_FACTOR

        def settle() -> None:
            work = count.work = counter.work(length, backward_seen=forward.differentiated)
            if not forward.differentiated and expected is not None:
                count.work = expected.work  # an eval with gradients on is no fair check
                return
            if (
                expected
                and expected.work
                and not math.isclose(expected.work.total, work.total, rel_tol=0.005)
            ):
                kind.surprises += 1
                kind.counts, kind.fit, kind.recheck_at = OrderedDict({sizes: count}), Fit(), 0
                if kind.surprises >= _MAX_SURPRISES:
                    kind.obstacle, kind.hopeless = _VARIES, True
                    self._explain(forward.lead, _VARIES)
            kind.fit.add(sizes, work)

        self._unsettled.append((counter, settle))
        if len(self._unsettled) > MAX_KINDS:
            self._unsettled.pop(0)[1]()

    def unhook(self) -> None:
        for counter, _ in self._unsettled:
            counter.unhook()

    def settle(self, _: Draft | None = None) -> None:
        """Finish the counts that waited to see which products a backward would reach."""
        while self._unsettled:
            self._unsettled.pop(0)[1]()

    def _without_watching(self, call: Call, kind: _Kind, inputs: Inputs) -> Work:
        module = call.entry.module()
        assert module is not None
        shapes = call.shapes or []
        if kind.formula is not None and len(shapes) == 1:
            return kind.formula.work(math.prod(shapes[0]), _length(call) or 0)
        sizes = (*inputs.sizes, *(size for shape in shapes for size in shape))
        if kind.twin_runs and (count := kind.find(sizes)) is not None and count.work is not None:
            return count.work
        means = [self._by_formula, self._by_twin]
        if not is_from_a_known_library(module) or kind.twin_runs:
            means.reverse()
        # The twin would meet the same fused kernel, or would run another rank's part of the work.
        if call.watch is not None and kind.obstacle != watch.COMPILED:
            means = [self._by_formula]
        reasons = []
        for count_by in means:
            try:
                return count_by(call, kind, module, sizes)
            except Uncountable as reason:
                reasons.append(str(reason))
        raise Uncountable(" and ".join(dict.fromkeys(reasons)))

    def _by_formula(self, call: Call, kind: _Kind, module: nn.Module, sizes: Sizes) -> Work:
        shapes, inputs = call.shapes or [], call.inputs
        if len(shapes) != 1 or inputs is None or not call.grad:
            raise Uncountable("it has no single token input")
        layout = self._recorder.facts.layout
        kind.formula = Formula(
            module,
            is_stage=call.entry.is_stage or (layout is not None and layout.pp.size > 1),
            output_width=call.output_size and call.output_size // max(math.prod(shapes[0]), 1),
            input_needs_grad=(call.entry.is_stage and not call.entry.has_embedding)
            or any(t.requires_grad and not is_integral(t) for t in inputs.tensors),
        )
        return kind.formula.work(math.prod(shapes[0]), _length(call) or 0)

    def _by_twin(self, call: Call, kind: _Kind, module: nn.Module, sizes: Sizes) -> Work:
        if (call.entry.sequence_shards or 1) > 1:
            raise Uncountable("it is given only a part of each sequence")
        if kind.twin_runs >= MAX_TWIN_RUNS:
            raise Uncountable(f"{MAX_TWIN_RUNS} input shapes have shown no pattern")
        if not kind.twin_runs:
            kind.counts, kind.fit = OrderedDict(), Fit()
        self.busy = True
        try:
            work = twin.count(module, call.args, call.kwargs or {}, _length(call), call.grad)
        finally:
            self.busy = False
        kind.twin_runs += 1
        kind.keep(sizes, Count(work))
        kind.fit.add(sizes, work)
        return work

    def bypassed(self, forward: Forward, entry: Entry) -> None:
        forward.counts += (Count(),)
        self._explain(entry, _BYPASSED)

    def check_parts(self, entries: list[Entry], draft: Draft) -> None:
        if draft.forwards and bypass.trained_unseen(entries):
            self._enabled = False
            self.bypassed(draft.forwards[-1], entries[0])

    def _explain(self, entry: Entry, reason: str) -> None:
        if self._enabled or reason is _BYPASSED:
            self._recorder.faults.unknown(
                "flops",
                f"No FLOPs or MFU: {type(entry.module()).__name__} cannot be counted, as "
                f"{reason}. Pass flops_per_token=.",
            )


def _length(call: Call) -> int | None:
    if call.shapes:
        return rows_and_length(call.shapes[0], call.entry.batch_first)[1]
    return call.forward.length
