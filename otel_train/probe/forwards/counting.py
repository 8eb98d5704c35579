"""Counts a call's FLOPs and finds their dtype, by the method that its FlopEstimate has reached."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from otel_train.core.settings import Settings
from otel_train.core.work import Count, Uncountable, Work
from otel_train.probe.analysis import precision, structure
from otel_train.probe.analysis.batches import Inputs
from otel_train.probe.analysis.changes import ModelChanges
from otel_train.probe.analysis.flops import audit, outside, watch
from otel_train.probe.analysis.flops.counter import VARIES, Counter
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.analysis.ownership import Ownership
from otel_train.probe.forwards.calls import Call
from otel_train.probe.forwards.estimate import FlopEstimate, Method
from otel_train.probe.forwards.substitutes import OWN_MASK, EndedCall, inferred_precision, spread
from otel_train.probe.recorder import Recorder
from otel_train.probe.running_trainers import read_token_flops

MAX_UNSETTLED = 512
MAX_TWIN_RUNS = 32
_MAX_OTHER_PATHS = 8
_BYPASSED = "the script runs some of its layers without calling it; call model(...) itself"
_OTHER_LOOKUPS = "it looks up other tokens from call to call at one input shape"


class FlopCounting:
    """Counts the calls that have no plan, or whose plan is due a check, on the training thread."""

    def __init__(
        self,
        recorder: Recorder,
        ownership: Ownership,
        settings: Settings,
        changes: ModelChanges,
    ) -> None:
        # Set by the patch that allows a forward to be watched or run on fake tensors.
        self.is_allowed = False
        # Counts that wait to see which of their products a backward reaches.
        self.unsettled: list[tuple[Counter | None, Callable[[], None]]] = []
        # The sizes of the weights in every count so far. None once a call could not be counted.
        self.matrices: set[int] | None = set()
        self._recorder = recorder
        self._ownership = ownership
        self._changes = changes
        # Whether each compiled function that was met is free of products, by its code.
        self._light_regions: dict[Any, bool] = {}
        # With the FLOPs given, a call is still looked at once if the peak needs its dtype.
        self._needs_flops = settings.flops_per_token is None
        self._is_causal = settings.attention == "causal"
        self._needs_dtype = settings.peak_flops is None

    def new_estimate(self, call: Call, forget: Callable[[FlopEstimate], object]) -> FlopEstimate:
        module = call.hooked.module()
        has_experts = module is not None and any(map(structure.holds_experts, module.modules()))
        estimate = FlopEstimate(forget, has_experts=has_experts)
        if not self.is_allowed or not (self._needs_flops or self._needs_dtype):
            self._give_up(call, estimate)
        elif not call.hooked.whole and not call.traced and audit.caller_multiplies(call.hooked):
            self._give_up(call, estimate, _BYPASSED)
        return estimate

    def begin(self, call: Call, estimate: FlopEstimate, inputs: Inputs) -> None:
        """Watch the call, if its count is not known or is due to be checked."""
        module = call.hooked.module()
        if module is None or estimate.method is not Method.OBSERVED:
            return
        if estimate.calls < estimate.recheck_at and _expected(call, estimate, inputs) is not None:
            return
        if obstacle := watch.COMPILED if call.traced else watch.obstacle(module):
            estimate.fall_back(Method.TWIN, obstacle)
        else:
            call.watch = watch.Watch(module)
            call.watch.counter.block_masks = inputs.block_masks
            call.watch.start()

    def end(self, ended: EndedCall, estimate: FlopEstimate, output: Any) -> tuple[Count, bool]:
        """Its count, and whether that also holds for later calls like it."""
        call, plan = ended.call, ended.call.plan
        if plan is not None and plan.shapes != ended.shapes:
            plan = None
        if call.watch is not None and estimate.method is Method.OBSERVED:
            if (count := self._observed(ended, estimate, output)) is not None:
                return count, plan is None
        elif plan is not None and estimate.method is not Method.NONE:
            if call.traced or estimate.is_same_work(call.path, plan.path):
                return plan.count, True
            return self._count_stray(ended, estimate), False
        elif estimate.method is Method.OBSERVED and call.plan is None:
            if estimate.is_new_path(call.path):
                return self._count_stray(ended, estimate), False
            expected = estimate.predict(ended.inputs.sizes)
            return expected or Count(), expected is not None
        elif estimate.method is Method.OBSERVED:
            estimate.fall_back(Method.TWIN, _OTHER_LOOKUPS)
        return self._substitute(ended, estimate), True

    def _observed(self, ended: EndedCall, estimate: FlopEstimate, output: Any) -> Count | None:
        """None if the watch has not seen everything. The estimate has then fallen back."""
        counter, module = ended.seen, ended.module
        assert counter is not None
        counter.check_output(module, output)
        if not all(self._is_light(ended, code) for code in counter.regions):
            counter.failure = watch.COMPILED
        counter.regions.clear()
        if (problem := counter.problem()) == watch.COMPILED:
            ended.seen = None
            estimate.fall_back(Method.TWIN, problem)
            return None
        estimate.precision = precision.with_narrow_layers(module, counter.precision())
        if not self._needs_flops and estimate.precision is not None:
            estimate.fall_back(Method.NONE)
            return None
        try:
            if problem is not None or ended.has_unread_mask():
                raise Uncountable(problem or OWN_MASK)
            counter.work(spread(ended.batch, self._recorder))
        except Uncountable as reason:
            if problem == VARIES:
                self._give_up(ended.call, estimate, VARIES)
            else:  # a twin would meet the same
                estimate.fall_back(Method.FORMULA, str(reason))
            return None
        ended.call.hooked.windows |= counter.windows()
        return self._settle_later(ended, estimate, counter)

    def _is_light(self, ended: EndedCall, code: Any) -> bool:
        assert ended.seen is not None
        if code not in self._light_regions:
            self._light_regions[code] = ended.runs_no_product(ended.seen.regions[code])
        return self._light_regions[code]

    def _settle_later(self, ended: EndedCall, estimate: FlopEstimate, counter: Counter) -> Count:
        call, batch, sizes = ended.call, ended.batch, ended.inputs.sizes
        forward, hooked, path = call.forward, call.hooked, call.path
        count, expected = Count(None, estimate.precision), _expected(call, estimate, ended.inputs)
        planned_path = None if call.plan is None else call.plan.path
        # Arguments with no tensor that we can find do not show their sizes.
        reads_data = counter.reads_data or not ended.inputs.tensors
        # A pass without gradients that is made at random leaves no trace in the call's path.
        if not estimate.has_counts and not reads_data:
            reads_data = outside.decides_at_random(ended.module)
        estimate.schedule(is_check=expected is not None, reads_data=reads_data)

        def settle() -> None:
            before = expected and expected.work
            if before and not forward.differentiated:
                count.work = before  # an eval with gradients on is no fair check
                return
            try:
                spread_batch = spread(batch, self._recorder)
                work = counter.work(spread_batch, backward_seen=forward.differentiated)
            except Uncountable as reason:
                self._withhold(hooked, estimate, str(reason))
                return
            count.work = self._charge(work)
            if before and not estimate.check(work, before, path, planned_path):
                self._doubt(hooked, estimate)
            estimate.add(sizes, path, work)

        self._defer(counter, settle)
        return count

    def _substitute(self, ended: EndedCall, estimate: FlopEstimate) -> Count:
        for method, count_by in ((Method.TWIN, _by_twin), (Method.FORMULA, _by_formula)):
            # A trainer knows its own model better than the formula can guess it.
            if estimate.method is method is Method.FORMULA and self._trainers_figure():
                self._give_up(ended.call, estimate, estimate.reasons[-1])
            if estimate.method is not method:
                continue
            try:
                work = count_by(ended, estimate)
            except Uncountable as reason:
                if method is Method.FORMULA:
                    self._give_up(ended.call, estimate, str(reason))
                else:
                    estimate.fall_back(Method.FORMULA, str(reason))
                continue
            ended.call.hooked.windows |= {term.window for term in work.flops}
            estimate.precision = estimate.precision or inferred_precision(
                ended.call, self._ownership
            )
            if self._needs_flops:
                return Count(self._charge(work), estimate.precision)
            estimate.fall_back(Method.NONE)
        return Count(None, estimate.precision)

    def _count_stray(self, ended: EndedCall, estimate: FlopEstimate) -> Count:
        """The call has taken another path than those that were counted."""
        plan, path, hooked = ended.call.plan, ended.call.path, ended.call.hooked
        others = {} if plan is None else plan.other_paths
        if path not in others or estimate.last_stray_at == estimate.calls - 1:
            estimate.recheck_at = 0
            self._changes.hurry()
        estimate.last_stray_at = estimate.calls
        # A check that has yet to settle may show that this path costs the same.
        if path not in others and len(others) < _MAX_OTHER_PATHS and not self.unsettled:
            others[path] = _twin_on_path(ended, estimate)
        count = Count(others.get(path), estimate.precision)

        def settle() -> None:
            if plan is not None and estimate.is_same_work(path, plan.path):
                count.work = plan.count.work
            elif not self._doubt(hooked, estimate):
                self._recorder.faults.unknown(
                    "some flops",
                    f"No total of FLOPs: a call of {type(hooked.module()).__name__} took another "
                    "way through its code, and was not counted. Such steps have no MFU. "
                    "For a figure at every step, pass flops_per_token=.",
                )

        if count.work is None:
            self.matrices = None
            self._defer(None, settle)
        else:
            self._charge(count.work)
        return count

    def _charge(self, work: Work) -> Work:
        if self.matrices is not None:
            self.matrices |= work.matrices
        return work

    def _doubt(self, hooked: HookedModule, estimate: FlopEstimate) -> bool:
        if varies := estimate.doubt():
            self._withhold(hooked, estimate, VARIES)
        return varies

    def _give_up(self, call: Call, estimate: FlopEstimate, reason: str | None = None) -> None:
        estimate.precision = estimate.precision or inferred_precision(call, self._ownership)
        self._withhold(call.hooked, estimate, reason)

    def _withhold(self, hooked: HookedModule, estimate: FlopEstimate, reason: str | None) -> None:
        estimate.fall_back(Method.NONE, reason)
        self.matrices = None
        if reason is not None:
            self.explain(hooked, ", and ".join(estimate.reasons))

    def _defer(self, counter: Counter | None, settle: Callable[[], None]) -> None:
        self.unsettled.append((counter, settle))
        if len(self.unsettled) > MAX_UNSETTLED:
            self.unsettled.pop(0)[1]()

    def settle(self) -> None:
        while self.unsettled:
            self.unsettled.pop(0)[1]()

    def unhook(self) -> None:
        for counter, _ in self.unsettled:
            if counter is not None:
                counter.unhook()

    def _trainers_figure(self) -> float | None:
        """It charges all of attention, and takes every weight to be trained."""
        facts = self._recorder.facts.current
        is_tuned = (facts.trainable_parameters or 0) < 0.99 * (facts.parameters or 0)
        return None if is_tuned or self._is_causal else read_token_flops()

    def explain(self, hooked: HookedModule, reason: str = _BYPASSED) -> None:
        if not self._needs_flops:
            return
        cause = f"{type(hooked.module()).__name__} cannot be counted, as {reason}"
        if (flops := self._trainers_figure()) is None:
            self._recorder.faults.unknown(
                "flops", f"No FLOPs or MFU: {cause}. Pass flops_per_token=."
            )
        else:
            self._recorder.facts.learn(trainers_token_flops=flops)
            self._recorder.faults.unknown("flops", f"FLOPs and MFU are the trainer's own: {cause}.")


def _expected(call: Call, estimate: FlopEstimate, inputs: Inputs) -> Count | None:
    return estimate.predict(inputs.sizes) if call.plan is None else call.plan.count


def _by_twin(ended: EndedCall, estimate: FlopEstimate) -> Work:
    if (known := estimate.predict(ended.sizes)) is not None and known.work is not None:
        return known.work
    if estimate.twin_runs >= MAX_TWIN_RUNS:
        raise Uncountable(f"{MAX_TWIN_RUNS} input shapes have shown no pattern")
    found = ended.run_twin()
    estimate.twin_runs += 1
    estimate.add(ended.sizes, found.path, found.work)
    estimate.precision = precision.with_narrow_layers(ended.module, found.precision)
    return found.work


def _twin_on_path(ended: EndedCall, estimate: FlopEstimate) -> Work | None:
    """The twin's count, if it goes the same way through the code as the call did."""
    if estimate.twin_runs >= MAX_TWIN_RUNS:
        return None
    try:
        found = ended.run_twin()
    except Uncountable:
        return None
    estimate.twin_runs += 1
    return found.work if found.path == ended.call.path else None


def _by_formula(ended: EndedCall, estimate: FlopEstimate) -> Work:
    if estimate.formula is None or len(ended.shapes) != 1:
        estimate.formula = ended.make_formula()
    if estimate.formula.numbers not in (None, ended.inputs.numbers):
        raise Uncountable("its attention's window may follow an argument that has changed")
    return estimate.formula.work(ended.batch.tokens or 0, ended.batch.length or 0)
