"""Time spent in torch's own ways of writing a checkpoint."""

from __future__ import annotations

import io

from torch import Tensor

from otel_train.core.patches import Args, Kwargs, Patch, Wrap, argument
from otel_train.probe.reporter import Reporter, saver

_DISTRIBUTED = "torch.distributed.checkpoint.state_dict_saver"


def _before_save(report: Reporter, args: Args, kwargs: Kwargs) -> bool | None:
    # Pickling a tensor calls torch.save on a buffer, and a lone tensor is no checkpoint.
    saved, target = argument(args, kwargs, 0, "obj"), argument(args, kwargs, 1, "f")
    if isinstance(target, io.BytesIO) or isinstance(saved, Tensor):
        return None
    return report.begin_checkpoint()


PATCH = Patch(
    "checkpoint",
    "time in torch's checkpoints, which then counts as step time, unless you use run.phase",
    (
        Wrap("torch.serialization", "save", _before_save, Reporter.end_checkpoint),
        saver(_DISTRIBUTED, "_save_state_dict"),
        Wrap(
            _DISTRIBUTED,
            "async_save",
            Reporter.begin_checkpoint,
            Reporter.end_unwritten,
            optional=True,
        ),
    ),
    Reporter,
    withholds=("checkpoint",),
)
