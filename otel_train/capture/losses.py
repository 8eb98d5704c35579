"""The step's loss: what `backward` was called on, with loss scaling undone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from otel_train.capture import private
from otel_train.capture.drafts import Activity, Draft
from otel_train.capture.forwards import Forwards
from otel_train.capture.late import Scalar, value_of
from otel_train.capture.patches import RAISED, Args, Kwargs, Patches, argument
from otel_train.capture.recorder import Recorder

_MAX_TERMS = 65536


class Loss:
    """A step's loss in parts, some of which may still be on the device."""

    scale: Scalar = None
    # A trainer gave its own losses, so those that reach backward are ignored.
    declared = False
    unscaled = False
    # The gradients were zeroed. The script may have kept them, but not if it starts over.
    zeroed = False
    # No backward had yet been seen to reach the model, so these were only taken to.
    guessed = False
    # If there are any, the terms are a sum over this many tokens.
    token_counts: tuple[Scalar, ...] = ()

    def __init__(self) -> None:
        self.terms: list[tuple[Scalar, Scalar]] = []  # value and weight

    def value(self) -> float | None:
        total = 0.0
        for term, weight in self.terms:
            number, factor = value_of(term), value_of(weight)
            if number is None or factor is None:
                return None
            total += number * factor
        scale = 1.0 if self.unscaled or self.scale is None else value_of(self.scale)
        if self.token_counts:
            counts = [value_of(count) for count in self.token_counts]
            scale = None if None in counts else sum(filter(None, counts))
        return total / scale if self.terms and scale else None


class Losses:
    def __init__(self, recorder: Recorder, patches: Patches, forwards: Forwards) -> None:
        self._recorder = recorder
        self._forwards = forwards
        self.loss = Loss()
        self.in_backward = False
        # While True, backward is called on a loss that is counted elsewhere: in a closure's first
        # evaluation, or in the total of a chunked loss.
        self.repeating = False
        self.on_backward_end: list[Callable[[], object]] = []
        self.on_backward_begin: Callable[[Any], object] = lambda _: None
        self.on_backward_return: Callable[[], object] = lambda: None
        self.on_discard: Callable[[], object] = lambda: None
        self._scale: Scalar = None
        patches.wrap(torch.autograd, "backward", "loss", before=self.begin, after=self.end)
        recorder.on_step_end.append(self._end_step)

    def scaled_by(self, scale: Any) -> None:
        """Every backward of ours in this step is on a loss multiplied by `scale`."""
        if (captured := self._recorder.captured) is not None:
            captured.append(partial(self.scaled_by, scale))
        elif self._scale is None and scale is not None:
            self._scale = self._recorder.stage(scale)

    def declare(self, value: Any, weight: float, *, unscaled: bool = True) -> None:
        if not self.loss.declared:
            self.loss.declared, self.loss.terms = True, []
        if value is not None:
            self.loss.unscaled = unscaled
            self._add(value, weight)

    def discard(self) -> None:
        """The gradients so far were thrown away, so their loss and norm are not this step's."""
        self.loss.terms, self.loss.zeroed = [], False
        self.on_discard()

    def begin(self, args: Args, kwargs: Kwargs) -> tuple[Activity, Any, Any] | None:
        if private.in_backward():  # a reentrant checkpoint's own backward
            return None
        roots = args[0] if args else kwargs.get("tensors")
        self.on_backward_begin(roots)
        if self.in_backward:  # a trainer's, which we have followed from further out
            return None
        recorder = self._recorder
        recorder.thread = get_ident()
        recorder.read_mail()
        recorder.reached = False
        self._forwards.before_backward()
        self.in_backward = True
        return recorder.hold("backward"), roots, argument(args, kwargs, 1, "grad_tensors")

    def end(self, token: tuple[Activity, Any, Any] | None, result: Any) -> None:
        if token is None:
            return
        recorder, (previous, roots, weights) = self._recorder, token
        self.in_backward = False
        self.on_backward_return()
        recorder.release(previous)
        if result is RAISED:
            return
        if recorder.reached or not recorder.sighted:
            if not self.repeating and not self.loss.declared:
                if self.loss.guessed and recorder.sighted:
                    self.discard()
                self.loss.guessed = not recorder.sighted
                self._add_roots(roots, weights)
            for finish in self.on_backward_end:
                finish()
        elif not recorder.worked:
            self._scale = None  # it was another model's

    def _add_roots(self, roots: Any, weights: Any) -> None:
        if weights is None and type(roots) is Tensor:  # loss.backward()
            if roots.numel() == 1:
                self._add(roots, 1.0)
            return
        roots = roots if isinstance(roots, (tuple, list)) else (roots,)
        weights = weights if isinstance(weights, (tuple, list)) else (weights,) * len(roots)
        for root, weight in zip(roots, weights, strict=False):
            # Anything larger is an activation, as in a pipeline stage before the last.
            if isinstance(root, Tensor) and root.numel() == 1:
                self._add(root, 1.0 if weight is None else weight)

    def _add(self, value: Any, weight: Any) -> None:
        if self.loss.zeroed:
            self.discard()
        terms, stage = self.loss.terms, self._recorder.stage
        if (captured := self._recorder.captured) is not None:
            # Each replay writes its loss to the same memory.
            captured.append(partial(self._add, value.detach(), weight))
        elif len(terms) < _MAX_TERMS:
            terms.append((stage(value), weight if type(weight) is float else stage(weight)))
        else:
            terms[-1] = None, None

    def _end_step(self, draft: Draft) -> None:
        self.loss.scale, self._scale = self._scale, None
        draft.loss, self.loss = self.loss, Loss()
