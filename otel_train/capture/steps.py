"""Ends a step when the model is updated, however many optimizers take part."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from otel_train.capture import private
from otel_train.capture.drafts import Activity, Draft
from otel_train.capture.late import Scalar
from otel_train.capture.losses import Losses
from otel_train.capture.optimizers import GroupLabels, is_per_parameter
from otel_train.capture.ownership import FOREIGN, Ownership
from otel_train.capture.patches import Args, Kwargs, Patches, wrapped
from otel_train.capture.recorder import Recorder


class Steps:
    def __init__(
        self, recorder: Recorder, patches: Patches, losses: Losses, ownership: Ownership
    ) -> None:
        self._recorder = recorder
        self._losses = losses
        self._ownership = ownership
        self._manual = False
        self._held = 0
        self._trainer_resume: Activity = "other"
        self._last: Draft | None = None
        # The ids of the optimizers that have taken part in the last step.
        self._round: set[int] = set()
        self._inside: int | None = None
        self._resume: Activity | None = None
        self._stepped_in_backward = False
        self._groups = GroupLabels()

        before, after = patches.guard(self._before), patches.guard(self._after)
        mailbox = recorder.mailbox

        self._closure_done = patches.guard(self._after_closure)

        def pre_hook(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Any:
            return None if is_dynamo_compiling() else before(optimizer, args, kwargs)

        def post_hook(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
            if is_dynamo_compiling():
                mailbox.post("optimizer", optimizer)
            else:
                after(optimizer)

        private.skip_frames(pre_hook, callees=True)
        private.skip_frames(post_hook, callees=True)
        patches.on_undo(register_optimizer_step_pre_hook(pre_hook).remove)
        patches.on_undo(register_optimizer_step_post_hook(post_hook).remove)
        for owner in (Optimizer, torch.nn.Module):
            patches.wrap(owner, "zero_grad", before=self._on_zero_grad)
        recorder.on_mail["optimizer"] = self._on_compiled_step
        losses.on_backward_end.append(self._after_backward)

    def _before(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Any:
        """Gives the step's arguments anew if there is a closure to follow, else None."""
        if self._losses.in_backward:
            return None
        recorder = self._recorder
        recorder.read_mail()
        if self._ownership.role(optimizer) is FOREIGN:
            return None
        if self._resume is None:
            self._resume = recorder.switch("optimizer")
        self._inside, self._losses.repeating = id(optimizer), False
        if kwargs and callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": wrapped(closure, None, self._closure_done, None)}
        if len(args) == 2 and callable(args[1]) and not isinstance(args[1], torch.nn.Module):
            return (args[0], wrapped(args[1], None, self._closure_done, None)), kwargs
        return None

    def _after_closure(self, *_: Any) -> None:
        self._losses.repeating = self._inside is not None

    def _on_compiled_step(self, optimizer: Optimizer) -> None:
        self._inside = id(optimizer)
        self._updated(optimizer)

    def _after(self, optimizer: Optimizer) -> None:
        if (captured := self._recorder.captured) is not None:
            self._leave()
            captured.append(partial(self._on_replay, weakref.ref(optimizer)))
        elif not self._losses.in_backward:
            self._recorder.read_mail()
            self._updated(optimizer)
        elif self._ownership.role(optimizer) is not FOREIGN:
            if not self._stepped_in_backward or not is_per_parameter(optimizer):
                self._note_rates(optimizer)
            self._stepped_in_backward = True

    def _on_replay(self, reference: weakref.ref[Optimizer]) -> None:
        if (optimizer := reference()) is not None:
            self._on_compiled_step(optimizer)

    def _leave(self) -> None:
        self._inside, self._losses.repeating = None, False
        if self._resume is not None:
            self._recorder.switch(self._resume)
            self._resume = None

    def _updated(self, optimizer: Optimizer, skipped: bool = False) -> None:
        recorder, key = self._recorder, id(optimizer)
        begun = self._inside == key
        known_ours = begun and self._resume is not None  # to the hook before the step
        self._leave()
        if not known_ours and self._ownership.role(optimizer) is FOREIGN:
            if not recorder.sighted:
                self._losses.discard()
            return
        # With no backward to go by, a step begins where an optimizer comes round again. The hooks
        # fire twice where one step() calls its parent's, but only the first time has `begun`.
        again = not recorder.sighted and begun and (key in self._round or not self._round)
        if self._manual or self._held or recorder.worked or again:
            self._note_rates(optimizer)
            # A fused optimizer is called even for a step that it skips on the device.
            found_inf = 1.0 if skipped else vars(optimizer).get("found_inf")
            if found_inf is not None:
                recorder.draft.skipped = recorder.stage(found_inf)
            if not self._manual and not self._held:
                self._round = {key}
                self._last = recorder.end_step()
        elif key not in self._round:
            self._round.add(key)
            if rates := self._rates(optimizer, later=True):
                recorder.submit_scalars("learning_rates", rates)

    def skip(self, optimizer: Optimizer) -> None:
        """The gradient scaler is done with a step. If it is still open, it skipped."""
        self._recorder.read_mail()
        stepped = (self._manual or self._held) and id(optimizer) in self._round
        if self._recorder.worked and not stepped:
            self._updated(optimizer, skipped=True)

    def _after_backward(self) -> None:
        if self._stepped_in_backward:
            self._stepped_in_backward = False
            if not self._manual:
                self._last = self._recorder.end_step()

    def _on_zero_grad(self, args: Args, kwargs: Kwargs) -> None:
        if not self._losses.loss.terms and self._inside is None:
            return
        if self._manual or self._held or self._losses.in_backward:
            return
        self._recorder.read_mail()
        if self._inside is None:
            self._losses.loss.zeroed |= self._ownership.covers_model(args[0])
        elif isinstance(args[0], Optimizer) or self._ownership.covers_model(args[0]):
            self._losses.repeating = bool(self._losses.loss.terms)

    def _note_rates(self, optimizer: Optimizer) -> None:
        draft = self._recorder.draft
        rates = self._rates(optimizer)
        draft.learning_rates = draft.learning_rates | rates if draft.learning_rates else rates
        if self._manual or self._held:
            self._round.add(id(optimizer))

    def _rates(self, optimizer: Optimizer, later: bool = False) -> dict[str, Scalar]:
        if later and is_per_parameter(optimizer) and self._groups.has_per_parameter:
            return {}
        rates: dict[str, Scalar] = {}
        groups = iter(optimizer.param_groups)
        for label in self._groups.of(optimizer):
            if type(rate := next(groups).get("lr")) is float:
                rates[label] = rate
            elif isinstance(rate, (float, int)) or (isinstance(rate, Tensor) and rate.numel() == 1):
                rates[label] = self._recorder.stage(rate)
        return rates

    def hold(self) -> None:
        """A trainer's own step begins, and will have more to say after its optimizers are done."""
        self._held += 1
        if self._held == 1:
            self._round, self._trainer_resume = set(), self._recorder.switch("optimizer")

    def release(self, *, completed: bool, skipped: bool) -> None:
        recorder, self._held = self._recorder, self._held - 1
        if self._held:
            return
        recorder.switch(self._trainer_resume)
        if completed and not self._manual:
            recorder.draft.skipped = 1.0 if skipped else recorder.draft.skipped
            self._last = recorder.end_step()

    def step_by_hand(self) -> None:
        recorder, last = self._recorder, self._last
        recorder.read_mail()
        first, self._manual = not self._manual, True
        self._round = set()
        if first and last is not None and not recorder.worked:
            # An optimizer has just ended this very step. What was recorded since belongs to it.
            last.overrides = {**(last.overrides or {}), **(recorder.draft.overrides or {})}
            recorder.draft.overrides = None
            recorder.backlog.hold(last)
        else:
            recorder.end_step()
