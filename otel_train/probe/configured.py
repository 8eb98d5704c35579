"""Copies the settings of the trainer and the optimizers, which tell runs apart in the run log."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from otel_train.core.config import read_found_config
from otel_train.core.facts import FactSheet
from otel_train.core.interruptions import tolerating
from otel_train.probe.analysis.optimizers import Optimizers
from otel_train.probe.patching import Patcher
from otel_train.probe.running_trainers import read_settings
from otel_train.probe.step_clock import StepClock

# These steps show every optimizer twice, and so which of its values a schedule moves.
_STEPS_READ = 3
_MAX_OPTIMIZERS = 8

# A copy of each parameter group, without its parameters.
Groups = list[dict[str, Any]]


class ConfiguredSettings:
    """The training thread uses it, in the first steps of the run and of each later trainer."""

    def __init__(
        self, facts: FactSheet, clock: StepClock, patcher: Patcher, optimizers: Optimizers
    ) -> None:
        self.read_trainer = patcher.guard(self._read_trainer)
        self._facts = facts
        self._clock = clock
        self._optimizers = optimizers
        self._read_in: set[int] = set()  # by the number of steps that had ended
        self._first_groups: dict[int, Groups] = {}  # by the optimizer's id
        self._after_update = patcher.guard(self._read_optimizers)
        clock.after_update.add(self._after_update)

    def _read_trainer(self) -> None:
        if (settings := read_settings()) is None:
            return
        self._facts.learn(trainer_settings=read_found_config(settings))
        if self._after_update not in self._clock.after_update.all:
            self._read_in, self._first_groups = set(), {}
            self._clock.after_update.add(self._after_update)

    def _read_optimizers(self) -> None:
        if self._clock.steps in self._read_in:
            return
        self._read_in.add(self._clock.steps)
        if len(self._read_in) == _STEPS_READ:
            self._clock.after_update.remove(self._after_update)
        found: list[dict[str, Any]] = []
        for optimizer in self._optimizers.ours():
            groups = [_on_host(group) for group in optimizer.param_groups]
            earlier = self._first_groups.setdefault(id(optimizer), groups)
            settings = _settings_of(optimizer, groups, None if earlier is groups else earlier)
            if settings not in found and len(found) < _MAX_OPTIMIZERS:
                found.append(settings)
        # A wrapper that has no hyperparameters of its own says nothing beside those inside it.
        if found := [settings for settings in found if len(settings) > 1] or found:
            self._facts.learn(optimizer_settings=tuple(map(read_found_config, found)))


def _on_host(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the values on a device, since reading one would wait for it."""
    found = {}
    for name, value in values.items():
        items = list(value) if isinstance(value, list | tuple) else [value]
        tensors = [item for item in items if isinstance(item, Tensor)]
        if name == "params" or not all(t.is_cpu and t.numel() == 1 for t in tensors):
            continue
        items = [item.item() if isinstance(item, Tensor) else item for item in items]
        if all(isinstance(item, int | float | str | None) for item in items):
            found[name] = items if isinstance(value, list | tuple) else items[0]
    return found


def _settings_of(optimizer: Optimizer, groups: Groups, earlier: Groups | None) -> dict[str, Any]:
    """A hyperparameter in which the groups differ is a list of its values."""
    defaults = _on_host(getattr(optimizer, "defaults", {}))
    settings: dict[str, Any] = {"class": type(optimizer).__name__}
    for name in dict.fromkeys(["lr", *defaults]):
        values = _distinct(groups, name)
        has_moved = earlier is not None and values != _distinct(earlier, name)
        if name != "lr":
            values = [defaults[name]] if has_moved else values
        elif scheduled := _distinct(groups, "max_lr") or _distinct(groups, "initial_lr"):
            values = scheduled  # a scheduler has noted the rate that it scales
        elif "lr" in defaults and values != [defaults["lr"]]:
            # Either the groups were given rates of their own, or the loop sets them by hand.
            if len(values) == 1 and (has_moved or _was_given_rate(optimizer, defaults["lr"])):
                values = [defaults["lr"]]
            elif has_moved or earlier is None:
                values = []
        if values:
            settings[name] = values[0] if len(values) == 1 else values
    return settings


def _distinct(groups: Groups, name: str) -> list[Any]:
    values: list[Any] = []
    for group in groups:
        if name in group and group[name] not in values:
            values.append(group[name])
    return values


def _was_given_rate(optimizer: Optimizer, rate: object) -> bool:
    """Whether that is another rate than its class would have chosen."""
    with tolerating(KeyError, TypeError, ValueError):
        return bool(inspect.signature(type(optimizer)).parameters["lr"].default != rate)
    return False
