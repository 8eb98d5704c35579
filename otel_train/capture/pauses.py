"""Time spent waiting for data and writing checkpoints."""

from __future__ import annotations

import io
from time import perf_counter
from typing import Any

import torch

from otel_train.capture.drafts import Activity
from otel_train.capture.patches import RAISED, Args, Kwargs, Patches, argument
from otel_train.capture.recorder import Recorder

# The inner function of torch.distributed.checkpoint also sees a `save` imported by name.
_SAVERS = (
    ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict"),
    ("safetensors.torch", "save_file"),
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained"),
    ("transformers.trainer", "Trainer._save_checkpoint"),
    ("peft.peft_model", "PeftModel.save_pretrained"),
    ("accelerate.accelerator", "Accelerator.save_state"),
    ("accelerate.accelerator", "Accelerator.save_model"),
    ("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint"),
    ("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint"),
    ("lightning.fabric.fabric", "Fabric.save"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine.save_checkpoint"),
)
_ELSEWHERE = "elsewhere"


class Pauses:
    def __init__(self, recorder: Recorder, patches: Patches) -> None:
        self._recorder = recorder
        self._saving = 0
        waits: dict[str, Any] = {"before": self.begin_wait, "after": self.end_wait}
        loader = torch.utils.data.dataloader
        patches.wrap(getattr(loader, "_BaseDataLoaderIter", None), "__next__", "data time", **waits)
        patches.wrap(loader.DataLoader, "__iter__", **waits)
        patches.wrap(torch, "save", before=self._begin_torch_save, after=self._end_save)
        # Pickle finds a function by its module and name, and must find this same one.
        original, torch.serialization.save = torch.serialization.save, torch.save
        patches.on_undo(lambda: setattr(torch.serialization, "save", original))
        for module, path in _SAVERS:
            patches.wrap_when_imported(
                module, path, "", before=self._begin_save, after=self._end_save
            )
        # Only the staging of an asynchronous save holds training up. Its writing is seen above.
        patches.wrap_when_imported(
            "torch.distributed.checkpoint",
            "async_save",
            "",
            before=self._begin_save,
            after=lambda token, _: self._end_save(token, RAISED),
        )

    def begin_wait(self, *_: Any) -> Activity | None:
        recorder = self._recorder
        if not recorder.on_training_thread():  # a prefetching thread's wait holds nobody up
            return None
        recorder.read_mail()
        return recorder.switch("data")

    def end_wait(self, previous: Activity | None, _: Any = None) -> None:
        if previous is not None:
            self._recorder.switch(previous)

    def begin_phase(self, name: str) -> Activity:
        """For run.phase, whose word overrules whatever runs inside it."""
        recorder = self._recorder
        if not recorder.on_training_thread():
            return _ELSEWHERE
        recorder.read_mail()
        self._saving += name == "checkpoint"
        return recorder.hold(name)

    def end_phase(self, name: str, previous: Activity | None, completed: bool) -> None:
        if previous is None:
            return
        if previous is not _ELSEWHERE:
            self._saving -= name == "checkpoint"
            self._recorder.release(previous)
        # One file of a larger checkpoint does not make that checkpoint whole.
        if name == "checkpoint" and completed and (previous is _ELSEWHERE or not self._saving):
            self._recorder.last_checkpoint_at = perf_counter()

    def _begin_torch_save(self, args: Args, kwargs: Kwargs) -> Activity | None:
        # Pickling a tensor calls torch.save on a buffer, and a lone tensor is no checkpoint.
        saved, target = argument(args, kwargs, 0, "obj"), argument(args, kwargs, 1, "f")
        if isinstance(target, io.BytesIO) or isinstance(saved, torch.Tensor):
            return None
        return self._begin_save(args, kwargs)

    def _begin_save(self, args: Args, kwargs: Kwargs) -> Activity:
        return self.begin_phase("checkpoint")

    def _end_save(self, previous: Activity | None, result: Any) -> None:
        self.end_phase("checkpoint", previous, result is not RAISED)
