"""Tells the model's optimizers from others, and from the wrappers around them."""

from __future__ import annotations

import enum
import weakref
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from otel_train.core.events import Scalar, derive
from otel_train.probe.analysis.group_labels import GroupLabels, Holder
from otel_train.probe.analysis.learning_rates import Rule, UnknownRate
from otel_train.probe.analysis.loss_scaling import UnscaledGradients
from otel_train.probe.analysis.ownership import Ownership
from otel_train.probe.compat import private
from otel_train.probe.recorder import Captured, Recorder


class Role(enum.Enum):
    """What an optimizer is to our model."""

    FOREIGN = enum.auto()
    PART = enum.auto()  # holds some of our trainable parameters
    WHOLE = enum.auto()  # holds them all
    MASTER = enum.auto()  # holds copies of them, as mixed-precision optimizers do


class OptimizerState:
    """What we keep for an optimizer until it is dropped."""

    def __init__(self, alive: weakref.ref[Optimizer]) -> None:
        self.alive = alive
        self.name = type(alive()).__name__
        self.size = -1  # how many groups it had when its role was found
        self.role = Role.FOREIGN
        self.is_ours = False
        self.holder = Holder()
        # The id of its state when that was last looked at. Loading a state replaces it.
        self.state_id: int | None = None
        self.rule: Rule | None = None
        self.earlier: list[Scalar] = []  # by group, what the rule has read ahead of the step
        # The count of `Optimizers.steps` as its step in progress began, and as its last one ended.
        self.began_at: int | None = None
        self.ended_at = 0


class Optimizers:
    """Every optimizer that has been seen, and its rates. The thread that steps one uses it."""

    def __init__(self, ownership: Ownership, recorder: Recorder) -> None:
        self.has_master = False
        # From the second step on, the model's optimizers have all been seen.
        self.are_all_seen = False
        self.steps = 0  # of all of them together
        self.unscaled = UnscaledGradients()
        self._ownership = ownership
        self._stage = recorder.stage
        self._faults = recorder.faults
        self._tracked: dict[int, OptimizerState] = {}
        self._has_owner = False
        self._labels = GroupLabels()

    def find(self, optimizer: Optimizer, on_training_thread: bool) -> OptimizerState | None:
        """None for another model's."""
        if (tracked := self._tracked.get(id(optimizer))) is None:
            alive = weakref.ref(optimizer, partial(self._tracked.pop, id(optimizer)))
            tracked = self._tracked[id(optimizer)] = OptimizerState(alive)
        if tracked.size != len(optimizer.param_groups):
            if not (tracked.is_ours and tracked.role is Role.MASTER):
                tracked.role = self._classify(optimizer, on_training_thread)
                tracked.is_ours = tracked.role is not Role.FOREIGN
            tracked.size, tracked.holder.groups = len(optimizer.param_groups), None
        return tracked if tracked.is_ours else None

    def plain(self, key: int) -> OptimizerState | None:
        """The optimizer with this id, if each of its groups simply holds a rate that we show."""
        tracked = self._tracked.get(key)
        if tracked is None or tracked.rule is not None or None in tracked.holder.labels:
            return None
        return tracked

    def ours(self) -> list[Optimizer]:
        alive = (tracked.alive() for tracked in list(self._tracked.values()) if tracked.is_ours)
        return [optimizer for optimizer in alive if optimizer is not None]

    def covers_model(self, optimizer: Optimizer) -> bool:
        """Whether its `zero_grad` throws all our gradients away."""
        return (tracked := self.find(optimizer, True)) is not None and tracked.role is Role.WHOLE

    def module_covers_model(self, module: nn.Module) -> bool:
        # Beside master weights, the model's gradients are only on their way to those.
        is_single = len(self._ownership.models()) == 1
        return not self.has_master and is_single and self._ownership.holds_model(module)

    @staticmethod
    def is_per_parameter(optimizer: Optimizer) -> bool:
        groups = optimizer.param_groups
        return len(groups) == 1 and len(groups[0]["params"]) == 1

    def learning_rates(
        self, tracked: OptimizerState, optimizer: Optimizer, backwards: int
    ) -> dict[str, Scalar]:
        """By the label of each group, after a step. `backwards` have reached the model so far."""
        holder, groups = tracked.holder, optimizer.param_groups
        holder.stepped_after = backwards
        if holder.groups != id(groups):
            self._label(tracked, optimizer)
        tracked.began_at = None
        tracked.ended_at = self.steps = self.steps + 1
        if tracked.rule is not None:
            return self._rates_by_rule(tracked, tracked.rule, optimizer)
        rates: dict[str, Scalar] = {}
        for label, group in zip(holder.labels, groups, strict=False):
            if label is None:
                continue
            if type(rate := group.get("lr")) is float:
                rates[label] = rate
            elif isinstance(rate, (float, int)) or (isinstance(rate, Tensor) and rate.numel() == 1):
                rates[label] = self._stage(rate)
            else:
                rates[label] = None
                self._explain_no_rate(f"{tracked.name} has no number for its lr")
        return rates

    def _explain_no_rate(self, cause: str) -> None:
        advice = 'If you know the rate, publish it with run.log({"lr": ...}).'
        self._faults.unknown("learning rate", f"No learning rate: {cause}. {advice}")

    def read_ahead(self, tracked: OptimizerState, optimizer: Optimizer) -> None:
        """Take the values that the next step will use for its rates, and then replace."""
        if tracked.rule is not None and (read := tracked.rule.before) is not None:
            tracked.earlier = [self._stage(read(optimizer, g)) for g in optimizer.param_groups]

    def _rates_by_rule(
        self, tracked: OptimizerState, rule: Rule, optimizer: Optimizer
    ) -> dict[str, Scalar]:
        rates: dict[str, Scalar] = {}
        for index, label in enumerate(tracked.holder.labels):
            if label is None:
                continue
            earlier = tracked.earlier[index] if index < len(tracked.earlier) else None
            try:
                rates[label] = self._work_out(rule, optimizer, index, earlier)
            except UnknownRate as reason:
                rates[label] = None
                self._explain_no_rate(f"{tracked.name} {reason}")
        return rates

    def _work_out(self, rule: Rule, optimizer: Optimizer, index: int, earlier: Scalar) -> Scalar:
        try:
            function, values = rule.formula(optimizer, optimizer.param_groups[index], earlier)
        except (KeyError, TypeError):
            raise UnknownRate("adapts its rate in a way that otel-train does not know") from None
        staged = [self._stage(v) if isinstance(v, Tensor | int) else v for v in values]
        if any(isinstance(value, Captured) for value in staged):
            raise UnknownRate("works its rate out inside a CUDA graph")
        return derive(function, *staged)

    def _label(self, tracked: OptimizerState, optimizer: Optimizer) -> None:
        holder, groups = tracked.holder, optimizer.param_groups
        holder.has_returned = holder.was_replaced
        if private.in_backward() and self.is_per_parameter(optimizer):
            holder.labels = [self._labels.label("each parameter")]
        else:
            delegated = self._delegated_groups(tracked, optimizer)
            holder.labels = [
                None if index in delegated else self._labels.claim(holder, index, group)
                for index, group in enumerate(groups)
            ]
        holder.groups = id(groups)

    def _delegated_groups(self, tracked: OptimizerState, optimizer: Optimizer) -> set[int]:
        """A wrapper's groups that an optimizer inside it updates. That one gives their rates."""
        if (began_at := tracked.began_at) is None:  # its step was compiled, or skipped
            inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
        else:
            stepped = (k.alive() for k in list(self._tracked.values()) if k.ended_at > began_at)
            inner = [other for other in stepped if other is not None]
        groups, delegated = optimizer.param_groups, set[int]()
        for other in inner:
            held = {id(p) for group in other.param_groups for p in group["params"]}
            shared = {i for i, g in enumerate(groups) if not held.isdisjoint(map(id, g["params"]))}
            # A shard of the wrapper has all its groups, though some may be empty on this rank.
            is_shard = shared and len(other.param_groups) == len(groups)
            delegated.update(range(len(groups)) if is_shard else shared)
        return delegated

    def _classify(self, optimizer: Optimizer, on_training_thread: bool) -> Role:
        ownership = self._ownership
        held = [p for group in optimizer.param_groups for p in group["params"]]
        if not held or not ownership.models():
            return Role.FOREIGN
        if not ownership.is_known(held[0]):
            ownership.refresh()
        ours = [parameter for parameter in held if ownership.is_known(parameter)]
        if trainable := sum(parameter.requires_grad for parameter in ours):
            self._note_owner()
            return Role.WHOLE if trainable >= ownership.trainable_count else Role.PART
        if ours:
            return Role.PART
        if self._has_owner or not on_training_thread or not self._could_be_copies(held):
            return Role.FOREIGN
        self.has_master = True
        return Role.MASTER

    def _note_owner(self) -> None:
        """An optimizer holds the model's own parameters, so none holds copies of them."""
        for tracked in list(self._tracked.values()) if self.has_master else ():
            tracked.is_ours &= tracked.role is not Role.MASTER
        self._has_owner, self.has_master = True, False

    def _could_be_copies(self, held: list[Any]) -> bool:
        if self.are_all_seen and any(k.role is Role.MASTER for k in list(self._tracked.values())):
            return False
        largest = max(held, key=lambda p: p.numel())
        is_sharded = private.is_flat(largest) or hasattr(largest, "placements")
        # A few loose numbers, such as a learned temperature, are no copy of a model.
        if largest.numel() < 2 or (is_sharded and isinstance(largest, nn.Parameter)):
            return False
        return self._ownership.leaves.isdisjoint(map(id, held))
