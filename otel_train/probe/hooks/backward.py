"""The backward's time, and the loss that it is called on."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from otel_train.core.events import Terms
from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap, argument
from otel_train.probe.compat import private
from otel_train.probe.light_steps import BEFORE_BACKWARD, HAS_GRADIENTS, IN_BACKWARD
from otel_train.probe.probe import Probe


def _before(probe: Probe, args: Args, kwargs: Kwargs) -> tuple[Any, ...] | None:
    own = probe.recorder.threads.state
    is_plain = own.light is BEFORE_BACKWARD and len(args) == 6 and args[5] is None
    if is_plain and private.graph_task_id() == -1 and probe.light.begin_backward(own, args[0]):
        return own, args[0], args[1]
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
    if (state := probe.recorder.detailed_state()).unhooked is not None:
        probe.forwards.backwards.follow(state, argument(args, kwargs, 0, "outputs"))


def _after(probe: Probe, begun: tuple[Any, ...] | None, result: Any) -> None:
    if begun is not None:
        state, roots, weights = begun
        if result is RAISED:
            probe.errors.note_raised("backward")
            probe.end_backward(probe.recorder.detailed_state(), None)
            return
        if weights is None and type(roots) is Tensor and roots.numel() == 1:  # loss.backward()
            loss: Terms = ((probe.recorder.stage(roots), 1.0),)
        else:
            loss = _terms(probe, roots, weights)
        if state.light is IN_BACKWARD:
            state.light = HAS_GRADIENTS
            probe.clock.end_backward(loss)
        else:
            probe.end_backward(state, loss)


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
