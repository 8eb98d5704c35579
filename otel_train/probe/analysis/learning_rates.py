"""The rate that a step applied, for optimizers that adapt or schedule it themselves.

These algorithms are copied from library to library with their settings' names intact, so each is
known by the keys of its parameter groups. Adam's bias correction, and a scaling of each tensor's
update as in LAMB or Muon, count as the update's direction and not as its rate.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch.optim import Optimizer

from otel_train.probe.analysis.structure import is_a

Group = dict[str, Any]
# A function of numbers, and its arguments. Each of those may be a one-element tensor.
Formula = tuple[Callable[..., float], tuple[Any, ...]]

# Settings that give away a schedule inside an optimizer.
_SCHEDULE = re.compile(r"(num_)?warm_?up(_steps|_iterations|_epoch)?|t_total|t_max|final_lr")


class UnknownRate(Exception):
    """Its text follows the optimizer's name, and says why no one rate can be given."""


class Rule(NamedTuple):
    """How to work out the rate of an optimizer that does not simply apply its `lr`."""

    # Given the optimizer and a group after the step, and what `before` gave for that group.
    formula: Callable[[Any, Group, Any], Formula]
    # Reads a value that the step uses and then replaces.
    before: Callable[[Any, Group], Any] | None = None


def rule_for(optimizer: Optimizer, wrappers: list[Any]) -> Rule | None:
    """None for an optimizer that applies each group's `lr`. `wrappers` are calling its step."""
    group = optimizer.param_groups[0]
    if any(is_a(outer, "TRAC", "Mechanic") for outer in (optimizer, *wrappers)):
        return _unknown("has its updates rescaled by a learning-rate tuner")
    if "scheduled_lr" in group:
        return _stored("scheduled_lr")
    if "weight_lr_power" in group and "warmup_steps" in group:
        return Rule(_warmed_up)
    if "weight_lr_power" in group and "silent_sgd_phase" in group:
        return Rule(_rectified)
    if "d_prev" in group and "prodigy_steps" in group:
        return Rule(_prodigy_plus)
    if is_a(optimizer, "Adafactor") and "beta2_decay" in group:
        return Rule(_torch_adafactor)
    if "d" in group and ("d0" in group or "growth_rate" in group or is_a(optimizer, "DAdaptLion")):
        return Rule(_adapted, lambda _, group: group["d"])
    if "relative_step" in group:
        return Rule(_adafactor)
    if is_a(optimizer, "DoG"):
        return Rule(_distance_over_gradients)
    if is_a(optimizer, "AliG"):
        return _stored("step_size")
    if is_a(optimizer, "Adagrad") and any(g.get("lr_decay") for g in optimizer.param_groups):
        return Rule(_decayed)
    if is_a(optimizer, "ASGD") and "lambd" in group:
        return Rule(lambda _, group, eta: (float, (eta,)), _next_eta)
    if is_a(optimizer, "Rprop"):
        return _unknown("keeps a step size for each weight")
    if group.get("line_search_fn"):
        return _unknown("finds its step sizes by a line search")
    return _schedule_of(optimizer)


def _schedule_of(optimizer: Optimizer) -> Rule | None:
    # Not the groups' keys, among which a script may keep the settings of its own scheduler.
    for name, value in (vars(optimizer) | getattr(optimizer, "defaults", {})).items():
        if _SCHEDULE.fullmatch(str(name)) and isinstance(value, int | float) and value > 0:
            return _unknown(f"has the setting {name}, and may not apply its lr as it stands")
    return None


def _unknown(reason: str) -> Rule:
    def refuse(*_: Any) -> Formula:
        raise UnknownRate(reason)

    return Rule(refuse)


def _stored(key: str) -> Rule:
    return Rule(lambda _, group, __: (float, (group[key],)))


def _product(*factors: float) -> float:
    return math.prod(factors)


def _state_of(optimizer: Any, group: Group) -> dict[str, Any]:
    """That of the group's first parameter to have been updated."""
    return next(filter(None, map(optimizer.state.get, group["params"])), {})


def _steps_of(optimizer: Any, group: Group) -> Any:
    return _state_of(optimizer, group).get("step", group.get("step"))


def _warmed_up(optimizer: Any, group: Group, _: None) -> Formula:
    """Schedule-free optimizers that do not store their rate."""
    steps = group["k"] if "k" in group else group["step"]
    return _product, (group["lr"], min(steps / (group["warmup_steps"] or 1), 1.0))


def _rectifier(beta2: float, step: int) -> float:
    """RAdam's warm-up."""
    longest = 2 / (1 - beta2) - 1
    length = longest - 2 * step * beta2**step / (1 - beta2**step)
    if length <= 4:
        return 0.0
    return math.sqrt(
        (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
    )


def _rectified(optimizer: Any, group: Group, _: None) -> Formula:
    factor = _rectifier(group["betas"][1], group["k"] if "k" in group else group["step"])
    return _product, (group["lr"], factor if factor or group["silent_sgd_phase"] else None)


def _adapted(optimizer: Any, group: Group, d: Any) -> Formula:
    """Prodigy and D-Adaptation step by their estimate `d` times one `lr` for all groups."""
    first, lr = optimizer.param_groups[0], group["lr"]
    if type(lr) is float and lr != first["lr"]:
        allows_zero = is_a(optimizer, "Prodigy", "DAdaptAdam", "DAdaptSGD")
        if not allows_zero or (lr and first["lr"]):
            # The libraries differ in which group's lr they take.
            raise UnknownRate("has groups with different values of lr, and applies one to all")
    # D-Adaptation's SGD divides by the norm of its first gradient.
    norm = first.get("g0_norm", 1.0)
    return _product, (d, lr, group.get("layer_scale", 1.0), 1 / norm if norm else None)


def _prodigy_plus(optimizer: Any, group: Group, _: None) -> Formula:
    """It may have stepped during the backward, so the `d` that it used is looked up afterwards."""
    step = group["k"] - 1

    def used(group: Group) -> Any:
        return group["d" if 0 < group["prodigy_steps"] <= step else "d_prev"]

    d, groups = used(group), optimizer.param_groups
    if group["split_groups"] and group["split_groups_mean"] and step > 1:
        d = len(groups) / sum(1 / used(other) for other in groups)
    factor = _rectifier(group["betas"][1], step) if group["use_bias_correction"] else 1.0
    return _product, (d, group["lr"], factor)


def _capped(cap: float, step: float) -> float:
    return min(cap, 1 / math.sqrt(max(step, 1)))


def _torch_adafactor(optimizer: Any, group: Group, _: None) -> Formula:
    return _capped, (group["lr"], _steps_of(optimizer, group))


def _adafactor(optimizer: Any, group: Group, _: None) -> Formula:
    # timm's, which has `eps_scale`, scales only its relative steps.
    if group.get("scale_parameter") and (group["relative_step"] or "eps_scale" not in group):
        raise UnknownRate("gives each tensor a rate of its own while scale_parameter is on")
    if not group["relative_step"]:
        return float, (group["lr"],)
    return partial(_relative_step, group["warmup_init"]), (_steps_of(optimizer, group),)


def _relative_step(warms_up: bool, step: float) -> float:
    return _capped(1e-6 * step if warms_up else 1e-2, step)


def _distance_over_gradients(optimizer: Any, group: Group, _: None) -> Formula:
    if is_a(optimizer, "LDoG"):
        raise UnknownRate("gives each tensor a rate of its own")
    return float, (group["eta"][0],)


def _decayed(optimizer: Any, group: Group, _: None) -> Formula:
    decay = group["lr_decay"]
    # Adagrad makes state for frozen parameters too, and their count stays at 0.
    trained = {"params": [p for p in group["params"] if p.requires_grad]}
    steps = _steps_of(optimizer, trained)
    return lambda lr, step: lr / (1 + max(step - 1, 0) * decay), (group["lr"], steps)


def _next_eta(optimizer: Any, group: Group) -> Any:
    return _state_of(optimizer, group).get("eta", group["lr"])
