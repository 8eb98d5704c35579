"""Follows each call of the model, and has its tokens and FLOPs filled in from a plan."""

from __future__ import annotations

import math
import sys
from time import perf_counter
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from otel_train.core.events import LEAVE
from otel_train.core.patches import Args, Kwargs
from otel_train.core.settings import Settings
from otel_train.core.work import Count
from otel_train.probe.analysis import precision, tokens
from otel_train.probe.analysis.batches import (
    signature,
    tensors_in,
)
from otel_train.probe.analysis.flops import audit, watch
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.analysis.ownership import Ownership
from otel_train.probe.analysis.tokens import Shape
from otel_train.probe.compat import private, stack
from otel_train.probe.device.selection import DeviceSelection
from otel_train.probe.errors import Errors
from otel_train.probe.forwards.backward_tracker import BackwardTracker
from otel_train.probe.forwards.calls import (
    Call,
    ForwardPlan,
    join_round,
    new_forward,
    whole_forward,
)
from otel_train.probe.forwards.counting import FlopCounting
from otel_train.probe.forwards.hooked_modules import HookedModules
from otel_train.probe.forwards.module_hooks import Callbacks, ModuleHooks
from otel_train.probe.forwards.plans import Plans
from otel_train.probe.forwards.rollouts import Rollouts
from otel_train.probe.light_steps import LightSteps, UsualCall
from otel_train.probe.patching import Patcher
from otel_train.probe.recorder import Recorder, ThreadState
from otel_train.probe.step_clock import StepClock
from otel_train.probe.surroundings import Surroundings

FORWARDS_BEFORE_WARNING = 200
_MAX_LOOKUPS = 4096


class ForwardTracker:
    """Outside light steps the hooks on the model call it, on whichever thread runs the model.

    A call goes through `_begin`, `_look_up` and `_end`. One that is like an earlier call costs one
    look-up of its plan, and most of the other methods are for calls that are not.
    """

    def __init__(
        self,
        recorder: Recorder,
        clock: StepClock,
        patcher: Patcher,
        ownership: Ownership,
        surroundings: Surroundings,
        devices: DeviceSelection,
        errors: Errors,
        light: LightSteps,
        settings: Settings,
    ) -> None:
        self._recorder = recorder
        self._clock = clock
        self._ownership = ownership
        self._devices = devices
        self._errors = errors
        self._batch_shapes = errors.ooms.batch_shapes
        self._forwards_left = FORWARDS_BEFORE_WARNING  # and 0 from the first update on
        self._light = light
        self._next_call_is_unusual = True
        self._rollouts = Rollouts()

        guard = patcher.guard
        eager = Callbacks(guard(self._begin), guard(self._end), guard(self._look_up))
        traced = Callbacks(self._begin_traced, self._end_traced, self._look_up_traced)
        self.modules = HookedModules(light, eager, traced, recorder.compiled)
        self.changes = light.changes
        self.counting = FlopCounting(recorder, ownership, settings, self.changes)
        self.plans = Plans(self.counting, recorder, ownership)
        self.backwards = BackwardTracker(recorder, clock, patcher, ownership, self._explain_bypass)

        # A failure in one of these loses only what that one gives.
        self.look_at_callers = guard(surroundings.look_at_callers)
        self._count_parameters = guard(surroundings.count_parameters)
        self._begin_plan = guard(self.plans.begin, "flops")
        self._end_plan = guard(self.plans.end, "flops")
        self._settle_counts = guard(self.counting.settle, "flops")

        clock.closing_passes.add(self._close_passes)
        clock.after_first_update.add(guard(self._check_parts))
        patcher.on_undo(self.modules.remove)
        patcher.on_undo(watch.remove_stopped)
        patcher.on_undo(lambda: self._close(recorder.detailed_state()))

    def follow_models(self) -> None:
        """Hook the models anew, since they or their layers are not those that the plans are for."""
        self.plans.clear()
        self.modules.scan()
        self.changes.follow(self._ownership.models())
        self.expect_unusual_call()

    def expect_unusual_call(self) -> None:
        """Have the next call look again at its callers, its device and the hooks."""
        self._next_call_is_unusual, self._light.usual = True, None

    def follow_adapters(self, outer: nn.Module) -> None:
        """If `outer` has been put around a model of ours, it stands for that model from now on."""
        if any(model.wrap_in(outer) for model in self._ownership.references):
            self.modules.wrap_in(outer)
            self.follow_models()
            self._count_parameters()

    def stop_counting_flops(self) -> None:
        """Give up watching this thread's call, since a graph's replay hides its products."""
        call = self._recorder.threads.state.call
        if call is not None and call.watch is not None:
            call.watch.counter.failure = watch.COMPILED

    # As a call begins.

    def _begin(self, hooked: HookedModule, args: Args, kwargs: Kwargs) -> None:
        """Open a call, unless it runs inside another or is no batch."""
        recorder = self._recorder
        state = recorder.detailed_state()
        if (call := state.call) is not None and (
            call.hooked is not hooked or self._is_inside(call)
        ):
            return
        if state.muted or private.is_no_batch():
            # Gradient caching runs the model inside a backward, which that shows to be ours.
            if hooked.whole and private.in_backward() and is_grad_enabled():
                self.backwards.reach(None)
                if not (state.muted or stack.in_recomputation()):
                    self._begin_replay(state, hooked, args, kwargs)
            return
        grad = is_grad_enabled() or private.in_custom_function()
        if not grad and not state.trains:
            return
        if not grad or recorder.compiled.has_news or state.optimizer is not None:
            recorder.flush_pending()
        model: Any = hooked.module() if hooked.whole else hooked.model() or hooked.module()
        autocast = precision.autocast_dtype(self._devices.type) if private.any_autocast() else None
        self._open(state, hooked, model.training, grad, args, kwargs, autocast)

    def _begin_replay(
        self, state: ThreadState, hooked: HookedModule, args: Args, kwargs: Kwargs
    ) -> None:
        """Its first run had no gradients, so this is the one that counts. Its time is backward."""
        trains, state.trains = state.trains, False
        try:
            autocast = precision.autocast_dtype(self._devices.type)
            self._open(state, hooked, True, True, args, kwargs, autocast)
            state.call.is_replay = True
        finally:
            state.trains = trains

    def _is_inside(self, call: Call) -> bool:
        """Whether a module calls itself. If not, its last call was interrupted and never ended."""
        if is_inside := sum(m is call.hooked.module() for m in stack.running_modules()) > 1:
            call.depth += 1
        else:
            self._close(call.forward.thread)
        return is_inside

    def _begin_traced(
        self, hooked: HookedModule, training: bool, autocasts: list[Any], args: Any, kwargs: Kwargs
    ) -> None:
        state = self._recorder.threads.state
        if state.call is None:
            if self._next_call_is_unusual:
                self._choose_device(state, args, kwargs)
            by_device = dict(zip(precision.AUTOCAST_DEVICES, autocasts, strict=True))
            autocast = by_device.get(self._devices.type)
            self._open(state, hooked, training, True, tuple(args), kwargs, autocast, traced=True)
        elif state.call.hooked is hooked:
            state.call.depth += 1

    def _open(
        self,
        state: ThreadState,
        hooked: HookedModule,
        training: bool,
        grad: bool,
        args: Args,
        kwargs: Kwargs,
        autocast: Any,
        traced: bool = False,
    ) -> None:
        """Make the thread's call, and find its plan or else begin to count it."""
        recorder, plan, first_node = self._recorder, None, private.next_node_number()
        self._light.usual = None
        if hooked.whole and grad and training and state.round is None:
            call = Call(hooked, whole_forward(state, hooked, first_node), grad, args, kwargs)
        else:
            call = join_round(state, hooked, training, grad, args, kwargs)
        state.call, forward = call, call.forward
        call.first_node, call.traced, call.autocast = first_node, traced, autocast
        if training and not grad and forward.lead is hooked and not forward.generating:
            self._rollouts.note_untrained(call, self._clock.arrivals)
        # A frozen part that the script runs without gradients is still the step's work.
        is_counted = grad or (training and not hooked.whole and not forward.generating)
        if is_counted:
            changes = self.changes
            if self._forwards_left and training and forward.lead is hooked:
                self._count_down()
            if perf_counter() >= changes.due_at:
                self._look_for_changes()
            key = hooked, grad, training, autocast, changes.trainable, signature(args, kwargs)
            call.key, plan = key, self.plans.by_key.get(key)
            if forward.lead is hooked:
                self._batch_shapes.latest = key[-1]
            if plan is None or self._next_call_is_unusual:
                plan = self._prepare(state, call, key)
        elif hooked.whole:
            self.modules.note_call(hooked)
        if state.trains:
            if recorder.device_clock is not None and recorder.captured is None:
                recorder.device_clock.follow_stream()
            if not traced:
                self._clock.begin_forward(forward, grad)
        if plan is not None:
            call.plan, estimate = plan, plan.estimate
            estimate.calls += 1
            if estimate.calls >= estimate.recheck_at:
                self._begin_plan(call)
        elif is_counted:
            self._begin_plan(call)

    def _count_down(self) -> None:
        self._forwards_left -= 1
        if not self._forwards_left:
            self._recorder.faults.warn_once(
                "no steps",
                f"{FORWARDS_BEFORE_WARNING} training forwards have run and no optimizer step was "
                "seen. Call run.step() after each update of the model.",
            )

    def _prepare(self, state: ThreadState, call: Call, key: tuple[Any, ...]) -> ForwardPlan | None:
        """For a call of a new shape, or one that may come from a new trainer."""
        hooked, self._next_call_is_unusual = call.hooked, False
        hooked.called = True
        if call.grad:
            self._rollouts.note_trained(call)
        if call.forward.lead is hooked:
            self._batch_shapes.note(key[-1])
            self.look_at_callers()
        self._choose_device(state, call.args, call.kwargs)
        # Hooks that Dynamo has traced must stay, or their going would recompile.
        if not call.traced:
            self.modules.repair()
            if hooked.whole or call.grad:
                self.modules.note_call(hooked)
            call.autocast = precision.autocast_dtype(self._devices.type)
        call.key = (*key[:3], call.autocast, *key[4:])
        return self.plans.by_key.get(call.key)

    def _choose_device(self, state: ThreadState, args: Args, kwargs: Kwargs) -> None:
        if state.trains or not self._clock.arrivals:
            self._devices.choose([tensor.device for _, tensor in tensors_in((args, kwargs))])

    def _look_for_changes(self) -> None:
        has_new_layers, has_thawed = self.changes.check()
        if has_new_layers:
            self.follow_models()
            self.changes.check()
        if has_new_layers or has_thawed:
            self._count_parameters()

    # As it looks its tokens up.

    def _look_up(self, hooks: ModuleHooks, args: Args, output: Any) -> None:
        """Note the shape of the ids that have reached a token embedding."""
        recorder = self._recorder
        state = recorder.detailed_state()
        call, ids = state.call, args[0] if args else None
        is_planned = call is not None and call.plan is not None and call.hooked.whole
        if is_planned and type(ids) is Tensor and is_grad_enabled() and not private.in_backward():
            call.embedded += (ids.shape,)
            return
        if not isinstance(output, Tensor) or state.muted:
            return
        if private.is_no_batch() and not (call is not None and call.is_replay):
            return
        if recorder.compiled.has_news:
            recorder.flush_pending()
        shape = tokens.ids_shape(ids) if isinstance(ids, Tensor) else tokens.ids_shape(output, 1)
        if (call := state.call) is None:
            if is_grad_enabled():
                self._look_up_outside_calls(hooks, args, output, shape)
        elif is_grad_enabled() or private.in_custom_function() or not call.grad:
            call.add_lookup(shape, precision.autocast_dtype(output.device.type))
        elif len(call.other_lookups) < _MAX_LOOKUPS:
            # A teacher's, unless the model's only embedding is a frozen one.
            call.other_lookups += (shape,)

    def _look_up_traced(self, shape: Shape, autocast: Any) -> None:
        if (call := self._recorder.threads.state.call) is not None:
            call.add_lookup(shape, autocast)

    def _look_up_outside_calls(
        self, hooks: ModuleHooks, args: Args, output: Tensor, shape: Shape
    ) -> None:
        embedding: Any = hooks.module()
        state = self._recorder.threads.state
        if (hooked := self.modules.resting(embedding)) is not None:
            # It is a part whose own hooks had come off. It runs no product, so none was missed.
            self._begin(hooked, args, {})
            if state.call is not None:
                self._look_up(hooks, args, output)
                self._end(hooked, output)
        elif hooks.subject:
            # The script reached past every hooked module. Its tokens can still be counted.
            forward = state.round = new_forward(state, None, embedding.training, True)
            forward.tokens, forward.lookups = math.prod(shape), [shape]
            forward.samples, forward.length = tokens.rows_and_length(shape, True)
            autocast = precision.autocast_dtype(output.device.type)
            forward.counts = (Count(None, precision.infer(embedding, autocast, None)),)
            self.backwards.await_backward(forward, output)

    def _explain_bypass(self) -> None:
        self.counting.explain(self.modules.all[0])

    # As it ends.

    def _end(self, hooked: HookedModule, output: Any) -> None:
        recorder = self._recorder
        state = recorder.detailed_state()
        if recorder.compiled.has_news and not (state.muted or private.is_no_batch()):
            recorder.flush_pending()
        call = state.call
        if call is None or call.hooked is not hooked:
            return
        if call.depth:
            call.depth -= 1
            return
        self._close(state)
        # A forward that raised has None for its output, and its error is being handled.
        if output is None and sys.exc_info()[1] is not None:
            self._errors.note_raised("forward" if call.grad else "eval")
        elif call.key is not None:
            self._fill_in(state, call, output)
            if call.is_replay or call.inner_loss is not None:
                self.backwards.finish_unusual(call, output)
            elif call.grad:
                self.backwards.await_backward(call.forward, output)
                if state.unhooked is call.forward:
                    self._offer_to_light_steps(call, call.key)

    def _offer_to_light_steps(self, call: Call, key: tuple[Any, ...]) -> None:
        """They may repeat a call that has kept to its plan, and has needed nothing else."""
        plan = call.plan
        if plan is None or plan is not self.plans.by_key.get(key) or plan.has_values:
            return
        if call.watch or call.other_lookups or call.autocast_inside or self.counting.unsettled:
            return
        if call.forward.counts[0] is plan.count and self._recorder.captured is None:
            self._light.usual = UsualCall(call, plan, key)

    def _end_traced(self, hooked: HookedModule) -> None:
        state = self._recorder.threads.state
        call = state.call
        if call is None or call.hooked is not hooked:
            return
        if call.depth:
            call.depth -= 1
            return
        self._close(state)
        if call.key is not None:
            self._fill_in(state, call, None)
            self.backwards.presume(call.forward)

    def _close(self, state: ThreadState) -> None:
        if (call := state.call) is None:
            return
        if call.watch is not None:
            call.watch.stop()
        state.call, recorder = None, self._recorder
        if state.trains and not (call.traced or call.is_replay):
            recorder.append((LEAVE, recorder.now_within(), call.forward))

    def _fill_in(self, state: ThreadState, call: Call, output: Any) -> None:
        """Add the call's tokens and FLOPs to its forward, from its plan if that still holds."""
        plan: ForwardPlan | None = call.plan
        call.path = path = private.next_node_number() - call.first_node
        if (
            plan is None
            or call.watch
            or plan.lookups != (call.embedded, call.other_lookups)
            or (path != plan.path and not plan.estimate.is_same_work(path, plan.path))
        ):
            if state.trains and (made := tensors_in(output)):
                devices = [tensor.device for _, tensor in (*tensors_in(call.args), *made)]
                self._devices.choose(devices, may_leave=call.hooked.whole)
            plan = self._end_plan(call, output)
        if plan is None:
            call.forward.counts += (Count(),)
            return
        plan.add_to(call.forward, call.grad)
        if plan.has_values:
            self.plans.count_values(call, plan)
        if state.trains and call.grad:
            for subscriber in self._clock.after_forward.all:
                subscriber()

    # As a backward or an update comes.

    def before_backward(self, state: ThreadState) -> None:
        state.round = None
        if state.call is not None and state.call.hooked.module() not in stack.running_modules():
            self._close(state)
        if not state.awaits_backward and state.call is None and self.modules.repair():
            self.backwards.reach(None)
            message = "something removed otel-train's hooks from the model. They are back, but "
            self._recorder.faults.warn_once("hooks", message + "one batch was not counted.")
        # Compiled autograd would trace our hooks, or fail on them.
        if (self.backwards.hooks or self.counting.unsettled) and private.compiled_autograd_is_on():
            self.counting.unhook()
            self.backwards.unhook()
        if state.presumed:
            self.backwards.reach_presumed(state)

    def _close_passes(self, state: ThreadState) -> None:
        """At an update, forget the forwards that no backward has reached."""
        if state.call is not None:
            self._close(state)
        state.round, state.muted, self._forwards_left = None, False, 0
        if state.presumed:
            self.backwards.reach_presumed(state)
        self.backwards.hooks.clear()
        self.backwards.inner_losses = ()
        if state.unhooked is not None or not self.backwards.is_plain:
            self._light.usual = None
        state.unhooked = state.newest = state.followed = None
        if watch.watches.all:
            watch.remove_stopped()
        if self.counting.unsettled:
            self._settle_counts()

    def _check_parts(self) -> None:
        """After the first backward: give up on FLOPs if a layer was trained out of our sight."""
        latest, modules, counting = self.backwards.latest, self.modules.all, self.counting
        if latest is None:
            return
        layout = self._recorder.facts.current.layout
        tp = 1 if layout is None else layout.tp.size
        if audit.trained_unseen(modules):
            counting.explain(modules[0])
        elif counting.matrices and (head := audit.uncharged_head(modules, counting.matrices, tp)):
            counting.explain(modules[0], f"{head} gets a gradient, and was never seen to run")
        else:
            return
        latest.counts += (Count(),)
        counting.is_allowed = False
        self.plans.clear()
