"""Follows each call of the model, and has its tokens and FLOPs filled in from a plan."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from torch import is_grad_enabled

from otel_train.core.events import ENTER, LEAVE, Forward
from otel_train.core.patches import Args, Kwargs
from otel_train.core.settings import Settings
from otel_train.core.work import Count
from otel_train.probe.analysis import contents, precision
from otel_train.probe.analysis.batches import (
    Inputs,
    map_tensors,
    signature,
    tensors_in,
    without_floats,
)
from otel_train.probe.analysis.changes import ModelChanges
from otel_train.probe.analysis.flops import audit, watch
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.analysis.ownership import Ownership
from otel_train.probe.analysis.tokens import Shape
from otel_train.probe.compat import private, stack
from otel_train.probe.device.selection import DeviceSelection
from otel_train.probe.forwards.backward_tracker import BackwardTracker
from otel_train.probe.forwards.calls import Call, TrackedForward
from otel_train.probe.forwards.counting import FlopCounting
from otel_train.probe.forwards.estimate import Method
from otel_train.probe.forwards.hooked_modules import HookedModules
from otel_train.probe.forwards.lookups import Lookups
from otel_train.probe.forwards.module_hooks import Callbacks, ModuleHooks
from otel_train.probe.forwards.plans import ForwardPlan, Plans
from otel_train.probe.forwards.rounds import join_round
from otel_train.probe.library import declared
from otel_train.probe.ooms import BatchShapes
from otel_train.probe.patching import Patcher
from otel_train.probe.recorder import Recorder, ThreadState

FORWARDS_BEFORE_WARNING = 200


class ForwardTracker:
    """A call like an earlier one costs one look-up. The rest is for calls that are unusual."""

    def __init__(
        self,
        recorder: Recorder,
        patcher: Patcher,
        ownership: Ownership,
        devices: DeviceSelection,
        settings: Settings,
    ) -> None:
        self._recorder = recorder
        self._ownership = ownership
        self._devices = devices
        self.changes = ModelChanges()
        guard = patcher.guard
        self.backwards = BackwardTracker(recorder, patcher, ownership, self._note_bypass)
        lookups = Lookups(recorder, self.backwards, self._resting_part, self._begin, self._end)
        callbacks = guard(self._begin), guard(self._end), guard(lookups.note)
        self.modules = HookedModules(Callbacks(*callbacks, recorder.compiled))
        self.counting = counting = FlopCounting(recorder, ownership, settings, self.changes.hurry)
        self.plans = plans = Plans(counting, recorder, ownership)
        self.on_unusual_call: Callable[[], object] = lambda: None
        self.on_model_change: Callable[[], object] = lambda: None
        self.next_call_is_unusual = True
        self._declared_batch: Shape | None = None
        self._forwards_left = FORWARDS_BEFORE_WARNING  # and 0 from the first update on
        self._begin_plan = guard(plans.begin, "flops")
        self._end_plan = guard(plans.end, "flops")
        self._settle_counts = guard(counting.settle, "flops")
        self.on_error: Callable[[str], object] = lambda _: None  # given the phase
        self.batch_shapes = BatchShapes()
        self.signature: tuple[Any, ...] = ()  # of the call that began the last counted forward
        self._parts = devices.parts
        self._before_forward = guard(devices.before_forward, "device")
        self._after_forward = guard(devices.after_forward, "device")
        plans.stage_shapes.append(self._shape_from_library)
        recorder.on_post.update(
            enter=self._begin_traced, leave=self._end_traced, embed=lookups.note_shape
        )
        patcher.on_undo(self.modules.remove)
        patcher.on_undo(watch.remove_stopped)
        patcher.on_undo(lambda: self._close(recorder.threads.state))

    def follow_models(self) -> None:
        """The models, or the layers in them, are no longer those that the plans were made for."""
        self.plans.clear()
        self.modules.scan()
        self.changes.follow(self._ownership.models())
        self.next_call_is_unusual = True

    def _resting_part(self, embedding: Any) -> HookedModule | None:
        return self.modules.resting(embedding)

    def declare_batch(self, shape: Shape) -> None:
        self._declared_batch = shape

    # As a call begins.

    def _begin(self, hooked: HookedModule, args: Args, kwargs: Kwargs) -> None:
        recorder = self._recorder
        state = recorder.threads.state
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
        self, hooks: ModuleHooks, training: bool, autocasts: list[Any], args: Any, kwargs: Kwargs
    ) -> None:
        state, hooked = self._recorder.threads.state, hooks.subject
        if state.call is None:
            if self.next_call_is_unusual:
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
        recorder, plan = self._recorder, None
        if hooked.whole and grad and training and state.round is None:
            forward = TrackedForward()
            forward.thread, forward.lead, forward.counts_batch = state, hooked, hooked.counts_batch
            call = state.call = Call(hooked, forward, grad, args, kwargs)
            call.first_node = forward.first_node = private.next_node_number()
        else:
            call = state.call = join_round(state, hooked, training, grad, args, kwargs)
            forward, call.first_node = call.forward, private.next_node_number()
        call.traced, call.autocast = traced, autocast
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
                self.signature = key[-1]
            if plan is None or self.next_call_is_unusual:
                plan = self._prepare(state, call, key)
        elif hooked.whole:
            self.modules.note_call(hooked)
        if state.trains:
            if recorder.device_clock is not None and recorder.captured is None:
                recorder.device_clock.follow_stream()
                if self._parts.is_measuring and grad and not traced:
                    self._before_forward()
            if not traced:
                recorder.append((ENTER, recorder.now(), forward))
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
        hooked, self.next_call_is_unusual = call.hooked, False
        hooked.called = True
        if call.forward.lead is hooked:
            self.batch_shapes.note(key[-1])
            self.on_unusual_call()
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
        if state.trains or not self.backwards.arrivals:
            self._devices.choose([tensor.device for _, tensor in tensors_in((args, kwargs))])

    def _look_for_changes(self) -> None:
        has_new_layers, has_thawed = self.changes.check()
        if has_new_layers:
            self.follow_models()
            self.changes.check()
        if has_new_layers or has_thawed:
            self.on_model_change()

    def _note_bypass(self, forward: TrackedForward) -> None:
        self.counting.explain(self.modules.all[0])

    # As it ends.

    def _end(self, hooked: HookedModule, output: Any) -> None:
        recorder = self._recorder
        state = recorder.threads.state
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
            self.on_error("forward" if call.grad else "eval")
        elif call.key is not None:
            self._fill_in(state, call, output)
            if call.is_replay or call.inner_loss is not None:
                self.backwards.finish_unusual(call, output)
            elif call.grad:
                self.backwards.await_backward(call.forward, output)

    def _end_traced(self, hooks: ModuleHooks) -> None:
        state = self._recorder.threads.state
        call = state.call
        if call is None or call.hooked is not hooks.subject:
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
        recorder = self._recorder
        if plan.has_values and recorder.captured is None:
            inputs = Inputs(call.hooked.names, call.args, call.kwargs)
            self._count_values(call.hooked, plan, inputs, call.forward)
        elif plan.has_values:
            # Counting takes a few small kernels, which must not become part of the script's graph.
            given = map_tensors((call.args, call.kwargs), without_floats)
            inputs = Inputs(call.hooked.names, *given)
            count = partial(self._count_values, call.hooked, plan, inputs, is_replay=True)
            call.forward.recounts += (count,)
        if recorder.device_clock is not None and state.trains and call.grad:
            self._after_forward()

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

    def _shape_from_library(
        self, hooked: HookedModule, inputs: Inputs
    ) -> tuple[Shape, bool] | None:
        if self._declared_batch and hooked.whole and "input_ids" not in inputs.named:
            hooked.is_stage = True
            return self._declared_batch, False
        for read in declared("stage_input"):
            if (given := read(hooked.module())) is not None:
                hooked.is_stage, hooked.sequence_shards = True, given.sequence_shards
                return given.shape and (given.shape, False)
        return None

    # What other hooks tell it.

    def stop_counting_flops(self) -> None:
        """A graph is replayed, whose products a forward that is being watched will not show."""
        call = self._recorder.threads.state.call
        if call is not None and call.watch is not None:
            call.watch.counter.failure = watch.COMPILED

    def before_backward(self, state: ThreadState) -> None:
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

    def before_update(self, state: ThreadState) -> None:
        if state.call is not None:
            self._close(state)
        state.round, state.muted, self._forwards_left = None, False, 0
        if state.presumed:
            self.backwards.reach_presumed(state)
        self.backwards.hooks.clear()
        self.backwards.inner_losses = ()
        state.unhooked = state.newest = None
        if watch.watches.all:
            watch.remove_stopped()
        if self.counting.unsettled:
            self._settle_counts()

    def check_parts(self) -> None:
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
