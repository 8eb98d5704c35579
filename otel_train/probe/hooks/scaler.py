"""The gradient scaler's loss scale, when it takes that off, and the steps that it skips."""

from __future__ import annotations

from typing import Any

import torch

from otel_train.core import events
from otel_train.core.events import Update
from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap, argument
from otel_train.core.subclasses import subclasses_of
from otel_train.core.weak import WeakIdentitySet
from otel_train.probe.analysis.learning_rates import rule_for
from otel_train.probe.analysis.optimizers import Role
from otel_train.probe.compat import private
from otel_train.probe.probe import Probe

_MODULE = "torch.amp.grad_scaler"


class ScalerHooks:
    """One run's callbacks around a scaler's methods, on the thread that calls them."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._recorder = probe.recorder
        self._compiled = probe.recorder.compiled
        self._subclasses: WeakIdentitySet[type] = WeakIdentitySet()
        self._unscaled = probe.optimizers.unscaled
        self._has_updated = False
        self.follow_subclasses()
        sharded = "torch.distributed.fsdp.sharded_grad_scaler"
        probe.patcher.when_imported(sharded, self.follow_subclasses)

    def follow_subclasses(self, *_: Any) -> None:
        """ShardedGradScaler and others override these methods without calling their parent's."""
        for cls in subclasses_of(torch.amp.GradScaler):
            if cls not in self._subclasses:
                self._subclasses.add(cls)
                for wrap in _METHODS:
                    if wrap.path.rpartition(".")[2] in vars(cls):
                        self._probe.patcher.wrap(cls, PATCH, wrap, self)

    def after_scale(self, args: Args, _: Any) -> None:
        state = self._recorder.flush_pending()
        if state.trains or state.awaits_backward:
            self._note_scale(args[0])

    def traced_scale(self, args: Args, kwargs: Kwargs) -> None:
        self._compiled.post(self._note_scale, args[0])

    def _note_scale(self, scaler: Any) -> None:
        if scaler.is_enabled():
            if self._has_updated:
                self._has_updated = False
                self._unscaled.clear()
            scale = private.loss_scale_of(scaler)
            if scale is not None:
                self._recorder.note(events.LOSS_SCALE, self._recorder.stage(scale))
            elif not hasattr(scaler, "_scale"):
                self._probe.patcher.leave_out(PATCH, "this GradScaler keeps its scale elsewhere")

    def before_unscale(self, args: Args, kwargs: Kwargs) -> None:
        if self._recorder.flush_pending().trains:
            self._probe.clock.begin_change()
            self._note_unscale(args[0], argument(args, kwargs, 1, "optimizer"))

    def _after_traced_unscale(self, scaler: Any, optimizer: Any) -> None:
        self._probe.clock.after_compiled_change.notify()
        self._note_unscale(scaler, optimizer)

    def traced_unscale(self, args: Args, kwargs: Kwargs) -> None:
        self._compiled.post(
            self._after_traced_unscale, args[0], argument(args, kwargs, 1, "optimizer")
        )

    def _note_unscale(self, scaler: Any, optimizer: Any) -> None:
        if scaler.is_enabled() and hasattr(optimizer, "param_groups"):
            tracked = self._probe.optimizers.find(optimizer, True)
            is_whole_model = tracked is not None and tracked.role is not Role.PART
            self._unscaled.add(optimizer, is_whole_model=is_whole_model)
            if tracked is not None:
                self._recorder.note(events.UNSCALE)

    def before_update(self, args: Args, kwargs: Kwargs) -> None:
        self._recorder.flush_pending()
        self._note_update()

    def traced_update(self, args: Args, kwargs: Kwargs) -> None:
        self._compiled.post(self._note_update)

    def _note_update(self) -> None:
        """The gradients stay unscaled until the scaler is given its next loss."""
        self._has_updated = True

    def before_step(self, args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
        # A fused optimizer unscales as it steps, with no call of `unscale_`.
        self.before_unscale(args, kwargs)
        return args[0], argument(args, kwargs, 1, "optimizer"), self._probe.clock.updates

    def after_step(self, begun: tuple[Any, ...] | None, result: Any) -> None:
        """If the optimizer has not stepped by now, the scaler has skipped it."""
        if begun is None or result is RAISED:
            return
        (scaler, optimizer, updates), probe = begun, self._probe
        trains = self._recorder.flush_pending().trains
        if (
            probe.clock.updates != updates
            or self._recorder.captured is not None
            or not scaler.is_enabled()
        ):
            return
        if hasattr(optimizer, "param_groups") and (
            tracked := probe.optimizers.find(optimizer, trains)
        ):
            backwards = probe.clock.arrivals
            rates = probe.optimizers.learning_rates(tracked, optimizer, backwards)
            # One that works its own rate out has not done so for this step.
            if tracked.rule or (tracked.state_id is None and rule_for(optimizer, [])):
                rates = {}
            probe.clock.end_optimizer(id(optimizer), Update(rates, skipped=1.0), has_begun=False)


_Hooks = ScalerHooks
_METHODS = (
    Wrap(_MODULE, "GradScaler.scale", None, _Hooks.after_scale, _Hooks.traced_scale),
    Wrap(_MODULE, "GradScaler.unscale_", _Hooks.before_unscale, traced=_Hooks.traced_unscale),
    Wrap(_MODULE, "GradScaler.step", _Hooks.before_step, _Hooks.after_step),
    Wrap(_MODULE, "GradScaler.update", _Hooks.before_update, traced=_Hooks.traced_update),
)

PATCH = Patch(
    "scaler",
    "loss, loss scale or count of skipped steps",
    (*_METHODS, Wrap(_MODULE, "GradScaler.__init__", after=_Hooks.follow_subclasses)),
    ScalerHooks,
    also="those methods of its subclasses",
    withholds=("loss", "skipped steps"),
)
