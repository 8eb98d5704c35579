"""Decides where steps end and numbers them, and tells its subscribers where a step has got to."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from otel_train.core import events
from otel_train.core.events import (
    DeviceMark,
    Forward,
    Scalar,
    Terms,
    Time,
    Update,
    derive,
    value_of,
)
from otel_train.core.subscribers import Subscribers
from otel_train.probe.analysis.turns import Turns
from otel_train.probe.recorder import Recorder, ThreadState

FIRST_DETAILED_STEPS = 8
DETAILED_EVERY = 64  # global steps, so that all ranks choose the same ones
_NO_RESUMED_STEP = (
    "No resumed step: the optimizer has stepped before, but keeps no count of its steps, so the "
    "global step starts at 0. Pass start_step=."
)


class StepClock:
    """The hooks advance it, on the training thread and on autograd's. Any thread may read it.

    An update is a step of one of the model's optimizers, a trainer's own step or `run.step()`. The
    first update after a backward has reached the model ends the step. Inside a trainer's step only
    the trainer's counts, and once the script has called `run.step()` only that does. Where
    optimizers take turns, each after a backward of its own, only the first of them ends steps.
    """

    def __init__(self, recorder: Recorder, start_step: int | None) -> None:
        self.steps = 0  # that have ended in this process
        self.updates = 0
        self.arrivals = 0  # how often a backward has reached the model
        # Whether a backward is running, whether an optimizer has stepped inside it, and whether
        # one has ended since the last update.
        self.is_in_backward = self.updated_in_backward = self.has_gradients = False
        # False once the script has given the global step itself.
        self.finds_global_step = start_step is None
        self.may_be_light = False  # of the step in progress

        # Around a forward with gradients. One in compiled code is heard of only after it has run.
        self.before_forward: Subscribers[[]] = Subscribers()
        self.after_forward: Subscribers[[]] = Subscribers()
        self.before_backward: Subscribers[[]] = Subscribers()
        self.after_backward: Subscribers[[]] = Subscribers()  # unless it has raised
        self.after_closure: Subscribers[[]] = Subscribers()
        # The gradients are about to be unscaled, clipped or applied, or compiled code has done so.
        self.before_change: Subscribers[[]] = Subscribers()
        self.after_compiled_change: Subscribers[[]] = Subscribers()
        # An update has run. These come in this order, and all before it ends its step. Only the
        # first also comes while a graph is captured.
        self.closing_passes: Subscribers[[ThreadState]] = Subscribers()
        self.after_first_update: Subscribers[[]] = Subscribers()
        self.after_update: Subscribers[[]] = Subscribers()
        # The optimizer with this id has ended a detailed step, and the next one may be light.
        self.before_light_step: Subscribers[[int]] = Subscribers()

        self._recorder = recorder
        self._step_has_gradients = self._is_by_hand = False
        self._open_backwards = self._open_trainer_steps = 0
        self._allows_light_steps = False
        self._light_until = 0  # the steps up to this one may be light
        self._detailed_until = FIRST_DETAILED_STEPS
        self._earlier_arrivals = 0  # as the outermost backward began
        self._round: set[int] = set()  # the ids of the optimizers that took part in the last step
        self._turns = Turns()
        self._arrivals_at_turn = -1  # as an optimizer last took its turn without ending a step
        self._has_trainer = False  # which counts each turn as a step
        # The global step at our step 0, and at the latest trainer's. A count that an optimizer
        # keeps on the device arrives late.
        self._offset: Scalar = start_step or 0
        self._trainers_offset: Scalar = 0
        self._offset_is_given = self._offset_is_counted = self._has_uncounted_steps = False

    @property
    def global_step(self) -> int | None:
        """That of the last step that has ended. None while a resumed step is on its way."""
        offset = value_of(self._offset)
        return None if offset is None else int(offset) + self.steps

    @property
    def optimizers_end_steps(self) -> bool:
        return not (self._is_by_hand or self._open_trainer_steps)

    def allow_light_steps(self, is_allowed: bool) -> None:
        self._allows_light_steps, self._light_until, self.may_be_light = is_allowed, 0, False

    def keep_next_step_detailed(self) -> None:
        """From an update, before it has ended its step."""
        self._detailed_until = max(self._detailed_until, self.steps + 2)
        self._light_until = 0

    # Forwards and backwards.

    def begin_forward(self, forward: Forward, grad: bool) -> None:
        """No backward or trainer's step can still be running, even if its end was never seen."""
        self._open_backwards = self._open_trainer_steps = 0
        if grad:
            for subscriber in self.before_forward.all:
                subscriber()
        self._recorder.append((events.ENTER, self._recorder.now(), forward))

    def begin_backward(self) -> None:
        for subscriber in self.before_backward.all:
            subscriber()
        self._recorder.append((events.BACKWARD_BEGIN, self._recorder.now(), None))
        if not self._open_backwards:  # or a trainer's has begun further out
            self._earlier_arrivals = self.arrivals
        self._open_backwards += 1
        self.is_in_backward = True

    def note_gradient(self, forward: Forward | None) -> None:
        """A backward has reached that forward or, with None, the model as such."""
        self.arrivals += 1
        self._recorder.append((events.GRADIENT, None, forward))
        if self._recorder.captured is None:
            self._step_has_gradients = True

    def end_backward(self, loss: Terms | None) -> None:
        """`loss` is None if it has raised."""
        self.is_in_backward, self.has_gradients = False, True
        if self._open_backwards:
            self._open_backwards -= 1
        if loss is not None:
            for subscriber in self.after_backward.all:
                subscriber()
        if self.updated_in_backward and not self._open_backwards:
            self.updated_in_backward = False
            reached_model = self.arrivals != self._earlier_arrivals or not self.arrivals
            self._end_updating_backward(loss, reached_model)
        else:
            self._recorder.append((events.BACKWARD_END, self._recorder.now_within(), loss))

    def begin_light_backward(self, forward: Forward) -> None:
        """For one that is inside no other, and is known to reach that forward."""
        for subscriber in self.before_backward.all:
            subscriber()
        recorder = self._recorder
        recorder.append((events.BACKWARD_BEGIN, recorder.now(), None))
        recorder.append((events.GRADIENT, None, forward))
        self._earlier_arrivals = self.arrivals
        self.arrivals += 1
        self._open_backwards = 1
        self.is_in_backward = self._step_has_gradients = True

    # Updates.

    def begin_change(self) -> None:
        """The gradients are about to be unscaled, clipped or applied."""
        if self.before_change.all:
            self._recorder.flush_pending()
            self.before_change.notify()

    def end_optimizer(self, optimizer: int, update: Update, has_begun: bool) -> None:
        """`has_begun` is False for a skipped step, and for one that a subclass's step repeats."""
        if not self._count_update(self.end_optimizer, optimizer, update, has_begun):
            return
        recorder, at = self._recorder, self._recorder.now_within()
        is_new = optimizer not in self._round
        # With no backward to go by, a step ends where an optimizer comes round again.
        is_again = has_begun and not (is_new and self._round)
        if self._is_by_hand or self._open_trainer_steps:
            recorder.append((events.OPTIMIZER_END, at, update))
        elif self._step_has_gradients and is_new and self._follows(update):
            recorder.append((events.OPTIMIZER_END, at, None))
            recorder.note(events.LATER_UPDATE, update)
            # Its loss is dropped at the next backward, unless another optimizer ends a step first.
            recorder.note(events.ZERO_GRAD, (True, True))
            recorder.note(events.FOREIGN_UPDATE)
            self._round.add(optimizer)
            self._arrivals_at_turn = self.arrivals
        elif self._step_has_gradients or (is_again and not self.arrivals):
            recorder.append((events.OPTIMIZER_END, at, update))
            self._turns.note_step(update.learning_rates)
            self._round = {optimizer}
            self._end_step(at)
            if self.may_be_light:
                self.before_light_step.notify(optimizer)
        else:
            recorder.append((events.OPTIMIZER_END, at, None))
            if is_new:
                self._round.add(optimizer)
                recorder.note(events.LATER_UPDATE, update)

    def _follows(self, update: Update) -> bool:
        return not self._has_trainer and self._turns.follows(update.learning_rates, self.steps)

    def end_light_step(self, update: Update) -> None:
        """The optimizer that ended the last step has ended this one, with no forward left over."""
        self.has_gradients = False
        self.updates += 1
        for subscriber in self.after_update.all:
            subscriber()
        recorder = self._recorder
        recorder.append((events.OPTIMIZER_END, at := recorder.now_within(), update))
        self._end_step(at)

    def note_update_in_backward(self, update: Update) -> None:
        """The step then ends with the backward."""
        self.updated_in_backward = True
        self._recorder.note(events.UPDATE, update)

    def _end_updating_backward(self, loss: Terms | None, reached_model: bool) -> None:
        if self._count_update(self._end_updating_backward, loss, reached_model):
            self._recorder.append((events.BACKWARD_END, at := self._recorder.now_within(), loss))
            if reached_model and loss is not None and not self._is_by_hand:
                self._end_step(at)

    def begin_trainer_step(self) -> None:
        """A trainer's own step has more to say after its optimizers are done."""
        self._recorder.detailed_state()
        self._recorder.emit(events.ENTER, "optimizer")
        self._open_trainer_step()

    def _open_trainer_step(self) -> None:
        if self._recorder.captured is None:
            self._open_trainer_steps += 1
        else:
            self._recorder.note(events.DEFERRED, (self._open_trainer_step,))

    def end_trainer_step(self, completed: bool, skipped: bool) -> None:
        if not self._count_update(self.end_trainer_step, completed, skipped):
            return
        recorder = self._recorder
        recorder.append((events.LEAVE, at := recorder.now_within(), "optimizer"))
        self._open_trainer_steps = max(self._open_trainer_steps - 1, 0)
        if not completed or not self.optimizers_end_steps:
            return
        if self.arrivals and not self._step_has_gradients:
            recorder.note(events.FOREIGN_TRAINER_STEP)
            return
        if skipped:
            recorder.note(events.UPDATE, Update({}, skipped=1.0))
        self._end_step(at)

    def step_by_hand(self) -> None:
        self._recorder.flush_pending()
        if not self._count_update(self.step_by_hand):
            return
        is_first, self._is_by_hand = not self._is_by_hand, True
        has_ended = not self._step_has_gradients or self._arrivals_at_turn == self.arrivals
        if is_first and self.steps and has_ended:
            self._recorder.note(events.STEP_CONFIRMED)
        else:
            self._end_step(self._recorder.now_within())

    def _count_update(self, *call: Any) -> bool:
        """False in a graph's capture. `call`, a function and its arguments, then awaits replays."""
        recorder = self._recorder
        state = recorder.detailed_state()
        if not state.has_trained:
            recorder.adopt(state)
        for close in self.closing_passes.all:
            close(state)
        self.has_gradients = False
        if recorder.captured is not None:
            recorder.note(events.DEFERRED, call)
            return False
        self.updates += 1
        if self.updates == 1:
            self.after_first_update.notify()
        for subscriber in self.after_update.all:
            subscriber()
        return True

    def _end_step(self, at: Time | None) -> None:
        # Nothing is called until the event is appended, so no interrupt can come in between.
        self._step_has_gradients = False
        self._open_backwards = self._open_trainer_steps = 0
        self.steps += 1
        self._recorder.append((events.STEP_END, at, self.steps))
        if self.steps >= self._light_until:
            self._choose_detail()
        if type(at) is DeviceMark:
            at.before_light_step = self.may_be_light
        if self._has_uncounted_steps and self.steps == 2:
            self._explain_uncounted_steps()

    def _choose_detail(self) -> None:
        """If the next step may be light, so may all until the next that must be detailed."""
        is_allowed = self._allows_light_steps and self.steps >= self._detailed_until
        if is_allowed and (global_step := self.global_step) is not None:
            self._light_until = self.steps + DETAILED_EVERY - 1 - global_step % DETAILED_EVERY
        self.may_be_light = self.steps < self._light_until

    def replay(self, kind: str, value: Any) -> None:
        """Let an event happen that a CUDA graph has captured."""
        if kind == events.DEFERRED:
            function: Callable[..., object] = value[0]
            function(*value[1:])
        else:
            self._step_has_gradients |= kind == events.GRADIENT
            self._recorder.note(kind, value)

    # The global step. The script's word comes first, then a trainer's, and then an optimizer's.

    def resume(self, global_step: int) -> None:
        self.finds_global_step, self._offset_is_given = False, True
        self._move_offset(global_step - self.steps)

    def begin_trainer(self, steps_done: int | None, total_steps: int | None) -> None:
        """Every trainer counts from 0, while a later one on this model goes on from the last."""
        steps, done, self._has_trainer = self.steps, steps_done or 0, True

        def place_trainer(offset: float, earlier: float) -> float:
            if steps and not done:
                return offset + steps
            # If the latest trainer never got that far, the checkpoint is not one of its own.
            return 0 if earlier + done > offset + steps else earlier

        self._trainers_offset = start = derive(place_trainer, self._offset, self._trainers_offset)
        self._recorder.emit(events.TRAINER_BEGIN, derive(operator.add, start, total_steps))
        if self.finds_global_step and steps_done is not None:
            self._offset_is_given = True
            self._move_offset(derive(operator.add, start, done - steps))

    def note_earlier_steps(self, count: Scalar) -> None:
        """An optimizer's state has that many steps behind it, or None if it has not counted them.

        Only a count that is ahead of ours shows a resume, since optimizers may also be swapped.
        """
        if self._offset_is_given:
            return
        if count is None or not math.isfinite(value_of(count) or 0):
            self._has_uncounted_steps |= self.steps <= 1
            return
        # Where an optimizer follows another, that one has ended the step in question.
        has_ended = bool(self._round and self.steps) and not self._step_has_gradients
        ours = self.steps - 1 if has_ended else self.steps

        def larger_offset(offset: float, theirs: float) -> float:
            return max(offset, int(theirs) - ours) if math.isfinite(theirs) else offset

        self._offset_is_counted = True
        self._move_offset(derive(larger_offset, self._offset, count), moves_last_step=has_ended)

    def _move_offset(self, offset: Scalar, *, moves_last_step: bool = False) -> None:
        self._offset = offset
        self._recorder.queue.append((events.STEP_OFFSET, None, (offset, moves_last_step)))

    def _explain_uncounted_steps(self) -> None:
        if not (self._offset_is_given or self._offset_is_counted):
            self._recorder.faults.unknown("resumed step", _NO_RESUMED_STEP)
