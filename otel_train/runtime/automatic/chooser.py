"""Finds the model that gets trained: the one whose parameters an optimizer is given."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

import otel_train
from otel_train.core.faults import Faults
from otel_train.core.patches import RAISED, Args, Patch, Wrap
from otel_train.core.weak import WeakIdentitySet
from otel_train.probe.analysis import structure
from otel_train.probe.patching import Patcher
from otel_train.runtime.automatic.candidates import models_of, size_of


class Chooser:
    def __init__(self, faults: Faults, meter_provider: Any) -> None:
        self._meter_provider = meter_provider
        self._faults = faults
        self._class_name = os.environ.get("OTEL_TRAIN_MODEL", "").strip() or None
        self._patcher = Patcher(faults)
        self._run: otel_train.Run | None = None
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._optimizers: WeakIdentitySet[Optimizer] = WeakIdentitySet()
        self._patcher.install(PATCH, self)

    def _is_ours_to_choose(self) -> bool:
        """Not once the script has called `instrument` itself."""
        return otel_train.current() in (None, self._run)

    def _is_named(self, model: nn.Module) -> bool:
        return self._class_name is not None and structure.is_a(model, self._class_name)

    def _awaits_named(self, chosen: nn.Module | None) -> bool:
        return self._class_name is not None and not (chosen is not None and self._is_named(chosen))

    def _built(self, args: Args, result: Any) -> None:
        if result is RAISED or not self._is_ours_to_choose():
            return
        self._optimizers.add(args[0])
        run, chosen = otel_train.current(), self._model()
        if run is not None and run._session.trains(args[0]) and not self._awaits_named(chosen):
            return
        if not (models := models_of(args[0], self._class_name)):
            return
        if run is None or chosen is None:
            self._choose(models)
        elif self._is_named(models[0]) != self._is_named(chosen):
            if self._is_named(models[0]):
                self._choose(models)
        elif run._provisional:
            if size_of(models[0]) > size_of(chosen):  # of a GAN's two models, the larger
                self._choose(models)
        elif structure.name_of(structure.unwrap(models[0])) == structure.name_of(chosen):
            self._choose(models)  # the next fold or trial

    def _after_backward(self, *_: Any) -> None:
        """If another model has gradients before ours has even run, the choice was wrong."""
        run = self._run
        if run is None or not self._is_ours_to_choose():
            return
        if self._class_name is not None and (chosen := self._model()) is not None:
            if self._is_named(chosen):
                return
            self._faults.warn_once(
                "model",
                f"OTEL_TRAIN_MODEL is {self._class_name!r}, but no module of that class has "
                f"parameters in an optimizer. Reporting {structure.name_of(chosen)} instead.",
            )
        if run._session.has_run:
            return
        for optimizer in list(self._optimizers):
            if any(p.grad is not None for g in optimizer.param_groups for p in g["params"]):
                self._optimizers.discard(optimizer)
                if not run._session.trains(optimizer) and (models := models_of(optimizer, None)):
                    self._choose(models)
                    return

    def _choose(self, models: list[nn.Module]) -> None:
        self._run = otel_train.instrument(models, meter_provider=self._meter_provider)
        self._run._automatic = True
        self._model = weakref.ref(structure.unwrap(models[0]))

    def close(self) -> None:
        self._patcher.undo()
        if self._run is not None:
            self._run.close()


# It is what `otel-train run` consists of, so it is not among those that can be turned off.
PATCH = Patch(
    "run",
    "choice of a model",
    (
        Wrap("torch.optim.optimizer", "Optimizer.__init__", after=Chooser._built),
        # Not an optimizer hook: a run adds its own, which torch forbids while it calls them.
        Wrap("torch.autograd", "backward", after=Chooser._after_backward),
    ),
)
