"""The short way through a step that repeats the last one.

A light step checks only that each forward, backward and update is like the last, and appends the
events that the detailed code would. At the first thing that differs it hands over to that code, in
the state in which that would have been by then. So the step's figures are the same either way.
"""

from __future__ import annotations

import copy
from time import perf_counter
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.optim import Optimizer

from otel_train.core.events import ENTER, LEAVE, OPTIMIZER_BEGIN, Update
from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.patches import Args, Kwargs
from otel_train.probe.analysis.batches import signature
from otel_train.probe.analysis.changes import ModelChanges
from otel_train.probe.analysis.optimizers import Optimizers, OptimizerState
from otel_train.probe.analysis.precision import autocast_dtype
from otel_train.probe.compat import private
from otel_train.probe.device.selection import DeviceSelection
from otel_train.probe.forwards.backward_tracker import MAX_LOSS_NODES, leads_to
from otel_train.probe.forwards.calls import Call, ForwardPlan, whole_forward
from otel_train.probe.recorder import Recorder, ThreadState
from otel_train.probe.step_clock import StepClock

# Where a thread is in a light step.
BEFORE_FORWARD = "before forward"
IN_FORWARD = "in forward"
BEFORE_BACKWARD = "before backward"
IN_BACKWARD = "in backward"
HAS_GRADIENTS = "has gradients"  # so another forward may come, or the update
IN_UPDATE = "in update"

# Makes a NamedTuple without its constructor, which is written in Python.
_new_tuple = tuple.__new__


class UsualCall:
    """A plain call of the whole model that kept to its plan. It holds none of its tensors."""

    def __init__(self, call: Call, plan: ForwardPlan, key: tuple[Any, ...]) -> None:
        self.hooked, self.plan, self.estimate, self.key = call.hooked, plan, plan.estimate, key
        self.signature, self.autocast = key[-1], call.autocast
        self.embedded, self.path = call.embedded, call.path
        self.forward = call.forward  # which stands for each of its repeats


class LightSteps:
    """The hooks offer it their work first. Where it gives False, they go on to the detailed code.

    Only the thread that trains gets past the first check. The hooks on the model and on optimizers
    call it without a guard, so those methods catch their own errors.
    """

    # Of the last call and update. They are set before any thread is in a light step.
    _call: UsualCall
    _optimizer: OptimizerState

    def __init__(
        self,
        recorder: Recorder,
        clock: StepClock,
        optimizers: Optimizers,
        devices: DeviceSelection,
    ) -> None:
        self._recorder = recorder
        self._threads = recorder.threads
        self._compiled = recorder.compiled
        self._faults = recorder.faults
        self._clock = clock
        self.changes = ModelChanges()  # which the detailed code looks for too
        self._optimizers = optimizers
        self._devices = devices
        # The latest detailed call, until anything casts doubt on it. Any thread clears it.
        self.usual: UsualCall | None = None
        # Of the call in progress, or of the last one.
        self._arguments: tuple[Args, Kwargs] | None = None
        self._embedded: tuple[Any, ...] = ()
        self._first_node = self._last_node = 0
        self._followed = 0, 0  # the nodes of the last forward that a backward has reached
        self.begin_call = private.without_dynamo(self._begin_call)
        self.look_up = private.without_dynamo(self._look_up)
        self.end_call = private.without_dynamo(self._end_call)
        self.begin_update = private.without_dynamo(self._begin_update)
        self.end_update = private.without_dynamo(self._end_update)
        clock.before_light_step.add(self._begin_step)
        recorder.leaving_light_step.add(self._hand_over)

    def _begin_step(self, optimizer: int) -> None:
        state, usual = self._threads.state, self.usual
        if usual is None or usual.forward.thread is not state:
            return
        if (tracked := self._optimizers.plain(optimizer)) is not None and state.trains:
            self._call, self._optimizer, state.light = usual, tracked, BEFORE_FORWARD

    def _hand_over(self, state: ThreadState) -> None:
        place, state.light, usual = state.light, None, self._call
        state.followed = None if place is BEFORE_FORWARD else self._followed
        if place is IN_FORWARD and self._arguments is not None:
            (args, kwargs), self._arguments = self._arguments, None
            forward = whole_forward(state, usual.hooked, self._first_node)
            call = state.call = Call(usual.hooked, forward, True, args, kwargs)
            call.key, call.plan, call.autocast = usual.key, usual.plan, usual.autocast
            call.first_node, call.embedded = self._first_node, self._embedded
            self._recorder.note(ENTER, forward)  # which ends the one that stood in for it
        elif place is BEFORE_BACKWARD:
            forward = state.newest = state.unhooked = copy.copy(usual.forward)
            forward.first_node, forward.last_node = self._first_node, self._last_node
            forward.differentiated = False
        elif place is IN_UPDATE and state.optimizer is not None:
            self._optimizer.began_at = self._optimizers.steps

    def _fail(self, error: Exception) -> bool:
        self.usual = None
        self._clock.allow_light_steps(False)
        self._faults.failed("capture", "a light step", error)
        return False

    # The forward.

    def _begin_call(self, hooked: object, module: nn.Module, args: Args, kwargs: Kwargs) -> bool:
        state = self._threads.state
        if (place := state.light) is not BEFORE_FORWARD and place is not HAS_GRADIENTS:
            return place is IN_FORWARD and hooked is not self._call.hooked  # a part of the model
        usual = self._call
        if usual is not self.usual or hooked is not usual.hooked or self._compiled.has_news:
            return False
        try:
            is_training = module.training and is_grad_enabled() and not private.is_no_batch()
            if not (is_training and self._faults.active):
                return False
            autocast = autocast_dtype(self._devices.type) if private.any_autocast() else None
            if autocast is not usual.autocast or signature(args, kwargs) != usual.signature:
                return False
            estimate = usual.estimate
            if estimate.calls + 1 >= estimate.recheck_at:
                return False
            if perf_counter() >= self.changes.due_at and not self.changes.are_none():
                return False
            estimate.calls += 1
            self._arguments, self._embedded = (args, kwargs), ()
            self._first_node, state.light = private.next_node_number(), IN_FORWARD
            if (device_clock := self._recorder.device_clock) is not None:
                device_clock.follow_stream()
            self._clock.begin_forward(usual.forward, True)
        except Exception as error:
            pass_on_interruption()
            return self._fail(error)
        return True

    def _look_up(self, args: Args) -> bool:
        if self._threads.state.light is not IN_FORWARD or not args or type(args[0]) is not Tensor:
            return False
        if args[0].is_nested or not is_grad_enabled():
            return False
        self._embedded += (args[0].shape,)
        return True

    def _end_call(self, hooked: object, output: object) -> bool:
        state = self._threads.state
        if state.light is not IN_FORWARD:
            return False
        if hooked is not (usual := self._call).hooked:
            return True
        self._last_node = private.next_node_number()
        if self._last_node - self._first_node != usual.path or self._embedded != usual.embedded:
            return False
        if output is None or self._compiled.has_news or not is_grad_enabled():
            return False
        state.light, state.awaits_backward, self._arguments = BEFORE_BACKWARD, True, None
        try:
            self._recorder.append((LEAVE, self._recorder.now_within(), usual.forward))
            for subscriber in self._clock.after_forward.all:
                subscriber()
        except Exception as error:
            pass_on_interruption()
            self._fail(error)
        return True

    # The backward.

    def begin_backward(self, state: ThreadState, roots: Any) -> bool:
        """For a thread that is `BEFORE_BACKWARD`, and a backward that is given no `inputs`."""
        if private.next_node_number() - self._last_node > MAX_LOSS_NODES or self._compiled.has_news:
            return False
        nodes = self._first_node, self._last_node
        if not leads_to(roots, *nodes):
            return False
        state.light, state.awaits_backward, self._followed = IN_BACKWARD, False, nodes
        self._clock.begin_light_backward(self._call.forward)
        return True

    # The update.

    def _begin_update(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> bool:
        state = self._threads.state
        if state.light is not HAS_GRADIENTS or kwargs or len(args) != 1 or self._compiled.has_news:
            return False
        tracked = self._optimizer
        try:
            if tracked.alive() is not optimizer or not self._faults.active:
                return False
            if tracked.state_id != id(optimizer.__dict__.get("state")):
                return False
            state.light, state.optimizer = IN_UPDATE, id(optimizer)
            self._recorder.append((OPTIMIZER_BEGIN, self._recorder.now(), None))
            for subscriber in self._clock.before_change.all:
                subscriber()
        except Exception as error:
            pass_on_interruption()
            self._fail(error)
        return True

    def _end_update(self, optimizer: Optimizer) -> bool:
        state = self._threads.state
        if state.light is not IN_UPDATE or state.optimizer != id(optimizer):
            return False
        holder, clock, rates = self._optimizer.holder, self._clock, {}
        try:
            groups = optimizer.param_groups
            if holder.groups != id(groups) or len(groups) != len(holder.labels):
                return False
            if self._compiled.has_news or "found_inf" in optimizer.__dict__:
                return False
            for index, label in enumerate(holder.labels):
                rate = rates[label] = groups[index].get("lr")
                if type(rate) is not float:
                    return False
            update = _new_tuple(Update, (rates, None))
            holder.stepped_after, state.optimizer, state.light = clock.arrivals, None, None
            clock.end_light_step(update)
        except Exception as error:
            pass_on_interruption()
            self._fail(error)
            return state.light is None  # or the detailed code can still end the step
        state.light = BEFORE_FORWARD if clock.may_be_light else None
        return True
