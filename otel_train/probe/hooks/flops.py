"""Allows a forward to be counted. probe/analysis/flops does the work."""

from __future__ import annotations

from otel_train.core.patches import Patch
from otel_train.probe.compat import private
from otel_train.probe.probe import Probe


def _allow(probe: Probe) -> None:
    if private.can_count_flops:
        probe.forwards.counting.is_allowed = True
    else:
        probe.patcher.leave_out(PATCH, "this torch does not number autograd's nodes")


PATCH = Patch(
    "flops",
    "FLOPs or MFU, unless you pass flops_per_token=",
    hooks=_allow,
    also="during a few forwards only: a `TorchFunctionMode`, Dynamo's `_maybe_set_eval_frame`, "
    "and the name `Exception` in `torch.nn.modules.module`; and one run of compiled code on fake "
    "tensors",
)
