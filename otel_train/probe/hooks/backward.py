"""The backward's time, and the loss that it is called on."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from otel_train.core.events import Terms
from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap, argument
from otel_train.probe.probe import Probe


def _before(probe: Probe, args: Args, kwargs: Kwargs) -> tuple[Any, ...] | None:
    if (state := probe.begin_backward()) is None:
        return None
    if len(args) == 6:  # as torch's own function passes them on
        roots, weights, _, _, _, inputs = args
    else:
        places = (0, "tensors"), (1, "grad_tensors"), (5, "inputs")
        roots, weights, inputs = (argument(args, kwargs, *place) for place in places)
    if not probe.clock.updates:
        probe.ownership.note_backward(roots, follows_forward=state.awaits_backward)
    probe.forwards.backwards.follow(state, roots, inputs)
    return state, roots, weights


def _before_grad(probe: Probe, args: Args, kwargs: Kwargs) -> None:
    if (state := probe.recorder.threads.state).unhooked is not None:
        probe.forwards.backwards.follow(state, argument(args, kwargs, 0, "outputs"))


def _after(probe: Probe, begun: tuple[Any, ...] | None, result: Any) -> None:
    if begun is not None:
        state, roots, weights = begun
        if result is RAISED:
            probe.errors.note_raised("backward")
            probe.end_backward(state, None)
        elif weights is None and type(roots) is Tensor and roots.numel() == 1:  # loss.backward()
            probe.end_backward(state, ((probe.recorder.stage(roots), 1.0),))
        else:
            probe.end_backward(state, _terms(probe, roots, weights))


def _terms(probe: Probe, roots: Any, weights: Any) -> Terms:
    roots = roots if isinstance(roots, (tuple, list)) else (roots,)
    weights = weights if isinstance(weights, (tuple, list)) else (weights,) * len(roots)
    stage = probe.recorder.stage
    # Anything larger is an activation, as in a pipeline stage before the last.
    return tuple(
        (stage(root), 1.0 if weight is None else stage(weight))
        for root, weight in zip(roots, weights, strict=False)
        if isinstance(root, Tensor) and root.numel() == 1
    )


PATCH = Patch(
    "backward",
    "loss, busy time or time in backward",
    (
        Wrap("torch.autograd", "backward", _before, _after),
        Wrap("torch.autograd", "grad", _before_grad),
    ),
    withholds=("loss", "busy", "backward"),
)
