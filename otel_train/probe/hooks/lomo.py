"""Optimizers that update the weights in their own `fused_backward`, and have no `step`.

LOMO and AdaLomo exist in several packages, and are copied into scripts. So any subclass of torch's
Optimizer that has the method is followed.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from otel_train.core import events
from otel_train.core.events import Update
from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap, argument
from otel_train.core.subclasses import subclasses_of
from otel_train.core.weak import WeakIdentitySet
from otel_train.probe.probe import Probe

_MODULE = "torch.optim.optimizer"


def _has_overflowed(optimizer: Any) -> bool:
    return bool(getattr(getattr(optimizer, "loss_scaler", None), "has_overflow_serial", False))


def _loss_scale(optimizer: Any) -> Any:
    return getattr(getattr(optimizer, "loss_scaler", None) or optimizer, "loss_scale", None)


class LomoHooks:
    """One run's callbacks around such an optimizer's methods, on the training thread."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._recorder = probe.recorder
        self._followed: WeakIdentitySet[type] = WeakIdentitySet()
        for cls in (Optimizer, *subclasses_of(Optimizer)):
            self._follow(cls)

    def after_init(self, args: Args, _: Any) -> None:
        self._follow(type(args[0]))

    def _follow(self, cls: type) -> None:
        for base in cls.__mro__ if hasattr(cls, "fused_backward") else ():
            if base not in self._followed:
                self._followed.add(base)
                for wrap in _METHODS:
                    if isinstance(vars(base).get(wrap.path), FunctionType):
                        self._probe.patcher.wrap(base, PATCH, wrap, self)

    def before_norm(self, args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
        return args[0], argument(args, kwargs, 1, "loss"), _loss_scale(args[0])

    def after_norm(self, begun: tuple[Any, ...] | None, result: Any) -> None:
        """This extra backward finds the norm to clip by. If it overflows, the step is skipped."""
        if begun is not None and result is not RAISED and _has_overflowed(begun[0]):
            optimizer, loss, scale = begun
            self._end_step(optimizer, loss, scale, None)

    def before_update(self, args: Args, kwargs: Kwargs) -> tuple[Any, ...] | None:
        if _has_overflowed(args[0]):
            return None  # it updates nothing, and its step has been counted as skipped
        loss, rate = argument(args, kwargs, 1, "loss"), argument(args, kwargs, 2, "lr")
        return args[0], loss, rate, self._probe.clock.updates

    def after_update(self, begun: tuple[Any, ...] | None, result: Any) -> None:
        if begun is not None and result is not RAISED:
            optimizer, loss, rate, updates = begun
            if updates == self._probe.clock.updates:  # or a parent's method has ended the step
                rate = getattr(optimizer, "lr", rate)
                self._end_step(optimizer, loss, _loss_scale(optimizer), rate)

    def _end_step(self, optimizer: Any, loss: Any, scale: Any, rate: Any) -> None:
        probe, recorder = self._probe, self._recorder
        if (tracked := probe.optimizers.find(optimizer, recorder.flush_pending().trains)) is None:
            return
        if scale:
            recorder.note(events.LOSS_SCALE, recorder.stage(scale))
        # What backward was called on is scaled, and with clipping it was called twice.
        if isinstance(loss, Tensor) and loss.numel() == 1:
            recorder.note(events.TRAINER_LOSS, (((recorder.stage(loss), 1.0),), True))
        backwards = probe.clock.arrivals
        labels = probe.optimizers.learning_rates(tracked, optimizer, backwards)
        # The groups keep the rate that the optimizer was made with.
        rates = {} if rate is None else dict.fromkeys(labels, recorder.stage(rate))
        skipped = float(_has_overflowed(optimizer))
        probe.clock.end_optimizer(id(optimizer), Update(rates, skipped), has_begun=False)


_METHODS = (
    Wrap(_MODULE, "fused_backward", LomoHooks.before_update, LomoHooks.after_update),
    Wrap(_MODULE, "grad_norm", LomoHooks.before_norm, LomoHooks.after_norm),
)

PATCH = Patch(
    "lomo",
    "step with LOMO or AdaLomo, unless you call run.step()",
    (Wrap(_MODULE, "Optimizer.__init__", after=LomoHooks.after_init),),
    LomoHooks,
    also="`fused_backward` and `grad_norm` of optimizers that have the first",
)
