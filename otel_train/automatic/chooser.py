"""Finds the model that gets trained: the one whose parameters an optimizer is given."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import otel_train
from otel_train.capture import model as structure
from otel_train.capture.patches import RAISED, Args, Patches
from otel_train.faults import Faults


def models_of(optimizer: Optimizer) -> list[nn.Module]:
    """The outermost modules that hold the optimizer's parameters, largest first."""
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    # One scan of the heap, at set-up. A module that is still being built has no tables yet.
    modules = [
        m for m in gc.get_objects() if issubclass(type(m), nn.Module) and "_modules" in vars(m)
    ]
    children = {id(child) for module in modules for child in module.children()}
    found: list[nn.Module] = []
    roots = [module for module in modules if id(module) not in children]
    for root in sorted(roots, key=_size, reverse=True):
        if own := held.intersection(map(id, root.parameters())):
            found.append(root)
            held -= own
    return found


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


class Chooser:
    def __init__(self, faults: Faults, meter_provider: Any) -> None:
        self._meter_provider = meter_provider
        self._patches = patches = Patches(faults)
        self._run: otel_train.Run | None = None
        self._model: weakref.ref[nn.Module] | None = None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        patches.wrap(Optimizer, "__init__", after=self._built)
        # Not an optimizer hook: a run adds its own, which torch forbids while it calls them.
        patches.wrap(torch.autograd, "backward", after=self._after_backward)

    def _is_ours_to_choose(self) -> bool:
        """Not once the script has called `instrument` itself."""
        return otel_train.current() in (None, self._run)

    def _built(self, args: Args, result: Any) -> None:
        if result is RAISED or not self._is_ours_to_choose():
            return
        self._optimizers.add(args[0])
        run, chosen = otel_train.current(), self._model() if self._model else None
        if run is not None and run._session.trains(args[0]):
            return
        if not (models := models_of(args[0])):
            return
        if run is None or chosen is None:
            self._choose(models)
        elif run._provisional:
            if _size(models[0]) > _size(chosen):  # of a GAN's two models, the larger
                self._choose(models)
        elif structure.name_of(structure.unwrap(models[0])) == structure.name_of(chosen):
            self._choose(models)  # the next fold or trial

    def _after_backward(self, *_: Any) -> None:
        """If another model has gradients before ours has even run, the choice was wrong."""
        run = self._run
        if run is None or run._session.has_run or not self._is_ours_to_choose():
            return
        for optimizer in list(self._optimizers):
            if any(p.grad is not None for g in optimizer.param_groups for p in g["params"]):
                self._optimizers.discard(optimizer)
                if not run._session.trains(optimizer) and (models := models_of(optimizer)):
                    self._choose(models)
                    return

    def _choose(self, models: list[nn.Module]) -> None:
        self._run = otel_train.instrument(models, meter_provider=self._meter_provider)
        self._run._automatic = True
        self._model = weakref.ref(structure.unwrap(models[0]))

    def close(self) -> None:
        self._patches.undo()
        if self._run is not None:
            self._run.close()
