"""The gradient scaler and the gradient norm, where the script uses them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from otel_train.capture import private
from otel_train.capture.drafts import Draft
from otel_train.capture.late import Scalar
from otel_train.capture.losses import Losses
from otel_train.capture.ownership import Ownership
from otel_train.capture.patches import RAISED, Args, Kwargs, Patches, argument
from otel_train.capture.recorder import Recorder
from otel_train.capture.steps import Steps

_MAX_NORMS = 4096
# The key of a norm that was computed but not, or not yet, used to clip.
_UNCLIPPED = -1


def watch_scalers(recorder: Recorder, patches: Patches, losses: Losses, steps: Steps) -> None:
    seen: weakref.WeakSet[type] = weakref.WeakSet()

    def scaled(scaler: Any) -> None:
        if scaler.is_enabled():
            losses.scaled_by(private.loss_scale_of(scaler))

    def after_scale(args: Args, _: Any) -> None:
        recorder.read_mail()
        scaled(args[0])

    def after_step(call: tuple[Any, Any], result: Any) -> None:
        scaler, optimizer = call
        if result is not RAISED and scaler.is_enabled() and hasattr(optimizer, "param_groups"):
            steps.skip(optimizer)

    def wrap(cls: type[Any]) -> None:
        # ShardedGradScaler and others override these without calling their parent.
        if cls not in seen:
            seen.add(cls)
            if "scale" in vars(cls):
                mailbox = recorder.mailbox
                patches.wrap(
                    cls, "scale", after=after_scale, traced=lambda a, _: mailbox.post("scale", a[0])
                )
            if "step" in vars(cls):
                patches.wrap(
                    cls,
                    "step",
                    before=lambda a, k: (a[0], argument(a, k, 1, "optimizer")),
                    after=after_step,
                )
        for subclass in cls.__subclasses__():
            wrap(subclass)

    recorder.on_mail["scale"] = scaled
    wrap(torch.amp.GradScaler)
    patches.wrap(torch.amp.GradScaler, "__init__", after=lambda args, _: wrap(type(args[0])))
    patches.when_imported(
        "torch.distributed.fsdp.sharded_grad_scaler", lambda _: wrap(torch.amp.GradScaler)
    )


class Norms:
    """Keeps the first norm of each set of parameters in a step: a later one is after clipping."""

    def __init__(
        self, recorder: Recorder, patches: Patches, ownership: Ownership, losses: Losses
    ) -> None:
        self._recorder = recorder
        self._ownership = ownership
        self._norms: dict[int | None, Scalar] = {}
        self._last_clip: weakref.ref[Any] | None = None
        mailbox = recorder.mailbox

        def traced(args: Args, kwargs: Kwargs) -> None:
            mailbox.post("norm", argument(args, kwargs, 2, "total_norm"))

        utils = torch.nn.utils
        # The inner function also sees a clip_grad_norm_ that was imported by name before us.
        if hasattr(utils.clip_grad, "_clip_grads_with_norm_"):
            patches.wrap(
                utils.clip_grad, "_clip_grads_with_norm_", before=self._clip, traced=traced
            )
            patches.wrap(utils, "clip_grads_with_norm_", before=self._clip, traced=traced)
            patches.wrap(utils, "get_total_norm", before=self._first_gradient, after=self._returned)
        else:  # before torch 2.6, the inner function is the one in the decorator's closure
            cell = (utils.clip_grad_norm_.__closure__ or [None])[0]
            patches.wrap(cell, "cell_contents", "gradient norm", after=self._clipped)
        patches.wrap_when_imported(
            "torch.distributed.fsdp.fully_sharded_data_parallel",
            "FullyShardedDataParallel.clip_grad_norm_",
            "gradient norm",
            after=self.returned_for_model,
        )
        recorder.on_mail["norm"] = self.note
        recorder.on_step_end.append(self._end_step)
        losses.on_discard = lambda: self._norms.clear()

    def note(self, norm: Any, key: int | None = None) -> None:
        """`key` tells apart sets of parameters. None is the whole model."""
        recorder, norms = self._recorder, self._norms
        if recorder.captured is not None:
            recorder.captured.append(partial(self.note, norm, key))
            return
        if norm is None or not (recorder.worked or not recorder.sighted):
            return
        if norms.get(key) is None and norms.get(None) is None and len(norms) < _MAX_NORMS:
            if key is None:
                norms.clear()
            norms[key] = recorder.stage(norm)

    def returned_for_model(self, _: Any, norm: Any) -> None:
        if norm is not RAISED:
            self.note(norm)

    def _clip(self, args: Args, kwargs: Kwargs) -> None:
        self._recorder.read_mail()
        parameters = argument(args, kwargs, 0, "parameters")
        norm = argument(args, kwargs, 2, "total_norm")
        if self._last_clip is not None and self._last_clip() is norm:
            return  # one norm for all, applied to the parameters a set at a time
        self._last_clip = weakref.ref(norm) if isinstance(norm, torch.Tensor) else None
        if isinstance(parameters, torch.Tensor):
            parameters = [parameters]
        if not isinstance(parameters, list | tuple):  # looking into a generator would use it up
            self.note(norm)
            return
        # A norm handed in from outside may have been summed over pipeline stages since we saw it.
        self._norms.pop(_UNCLIPPED, None)
        if parameters and self._is_ours(parameters):
            self.note(norm, id(next((p for p in parameters if p.requires_grad), None)))

    def _clipped(self, args: Args, norm: Any) -> None:
        parameters = args[0] if args else None
        # A generator has been used up, but whether our backward ran last tells enough.
        if norm is not RAISED and (isinstance(parameters, list | tuple) or self._recorder.reached):
            self._clip((parameters, None, norm), {})

    def _is_ours(self, parameters: Sequence[Any]) -> bool:
        return (
            self._ownership.has_master
            or self._ownership.owns_any(parameters)
            or (not self._recorder.steps and not isinstance(parameters[0], torch.nn.Parameter))
        )

    def _first_gradient(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether get_total_norm is given our gradients, and not, say, the weights."""
        tensors = argument(args, kwargs, 0, "tensors")
        if not isinstance(tensors, list | tuple) or not tensors:
            return False
        gradients = (p.grad for model in self._ownership.models() for p in model.parameters())
        return tensors[0] is next((grad for grad in gradients if grad is not None), None)

    def _returned(self, of_gradients: bool, norm: Any) -> None:
        if of_gradients and norm is not RAISED and not self._norms:
            self.note(norm, _UNCLIPPED)

    def _end_step(self, draft: Draft) -> None:
        self._last_clip = None
        if self._norms:
            draft.grad_norms, self._norms = tuple(self._norms.values()), {}
