"""Notices when the script freezes or thaws parameters, or replaces, resizes or adds layers."""

from __future__ import annotations

import weakref
from time import perf_counter
from typing import Any

from torch import nn

from otel_train.probe.analysis import structure
from otel_train.probe.compat.private import child_table, parameter_table

# Looking may take this part of the training thread's time, however large the model.
CHECK_SHARE = 0.001
# How often the building of other modules may bring a look forward, as a loop may build some.
_LOOKS_FOR_OTHERS = 16


class ModelChanges:
    """Looks at the model now and then, on the thread that runs it. It keeps nothing alive."""

    def __init__(self) -> None:
        self.due_at = 0.0
        # Stands for which parameters require a gradient. None until the first forward.
        self.trainable: int | None = None
        self._models: list[weakref.ref[nn.Module]] = []
        self._modules: dict[int, weakref.ref[nn.Module]] = {}
        self._layers = self._shapes = 0
        self._size: int | None = None
        self._is_restless = False
        self._looks_for_others_left = _LOOKS_FOR_OTHERS

    def follow(self, models: list[nn.Module]) -> None:
        self._models = list(map(weakref.ref, models))
        modules = (module for model in models for module in model.modules())
        self._modules = {id(m): weakref.ref(m) for m in modules if _holds_anything(m)}
        self._layers, _, self._shapes = self._read()
        self.trainable, self._size, self.due_at = None, None, 0.0

    def hurry(self) -> None:
        self.due_at = 0.0

    def note_new_child(self, parent: nn.Module, child: nn.Module | None) -> None:
        """A layer that is built elsewhere may then be put into the model with no hook called."""
        if not self.due_at or not (child is None or _holds_anything(child)):
            return
        if id(parent) in self._modules:
            self.hurry()
        elif self._looks_for_others_left:
            self._looks_for_others_left -= 1
            self.hurry()

    def _read(self) -> tuple[int, int, int]:
        layers: list[int] = []
        flags: list[bool] = []
        shapes: list[Any] = []
        for reference in self._modules.values():
            if (module := reference()) is None:
                layers.append(0)
                continue
            for parameter in parameter_table(module).values():
                flags.append(parameter is not None and parameter.requires_grad)
                if type(parameter) is nn.Parameter:
                    shapes.append(parameter.shape)
            for child in child_table(module).values():
                if child is not None and (parameter_table(child) or child_table(child)):
                    layers.append(id(child))
        return hash(tuple(layers)), hash(tuple(flags)), hash(tuple(shapes))

    def are_none(self) -> bool:
        """Look, and give True if nothing has changed. Otherwise `check` is still due."""
        started = perf_counter()
        if self._is_restless or self._read() != (self._layers, self.trainable, self._shapes):
            return False
        self.due_at = started + (perf_counter() - started) / CHECK_SHARE
        return True

    def check(self) -> tuple[bool, bool]:
        """Whether the layers have changed, and whether the trainable parameters have."""
        started = perf_counter()
        layers, trainable, shapes = self._read()
        has_thawed = self.trainable not in (None, trainable)
        self.trainable = trainable
        # Sharding changes shapes all the time, so only a change in the true size counts.
        is_resized = (self._size is None or shapes != self._shapes) and self._has_new_size()
        self._shapes = shapes
        # A script that has frozen or thawed once may do so at every step, as a GAN does.
        self._is_restless |= has_thawed and layers == self._layers
        if not self._is_restless:
            self.due_at = started + (perf_counter() - started) / CHECK_SHARE
        return layers != self._layers or is_resized, has_thawed

    def _has_new_size(self) -> bool:
        models = [model for reference in self._models if (model := reference()) is not None]
        before, self._size = self._size, structure.count_parameters(models, 1)[0]
        return before not in (None, self._size)


def _holds_anything(module: nn.Module) -> bool:
    """A forward may make itself a new loss or activation each time, which changes nothing."""
    return bool(parameter_table(module) or child_table(module))
