"""The gradient norm, where the script computes one."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import clip_grad

from otel_train.core import events
from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap, argument
from otel_train.probe.compat import stack
from otel_train.probe.probe import Probe


class ClippingHooks:
    """One run's callbacks around the functions that clip, on the thread that calls them."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._recorder = probe.recorder
        self._compiled = probe.recorder.compiled
        self._ownership = probe.ownership
        self._has_layer_stats = probe.settings.layer_stats_every is not None
        self._last_clip: tuple[int, weakref.ref[Any]] | None = None
        self._unscaled = probe.optimizers.unscaled
        # Whether `clip_grad_norm_` is taking the norm that it goes on to clip with.
        self._clips_with_own_norm = False
        # The last norm from `get_total_norm`, if the scaler had yet to unscale its gradients.
        self._scaled_total: weakref.ref[Any] | None = None

    def _gradients(self) -> Iterator[Tensor | None]:
        return (p.grad for model in self._ownership.models() for p in model.parameters())

    def _note(self, kind: str, key: Hashable, norm: Any) -> None:
        if norm is not None:
            self._recorder.note(kind, (key, self._recorder.stage(norm)))

    def _note_whole(self, norm: Any) -> None:
        self._note(self._unscaled.kind_of_norm(self._gradients()), events.WHOLE_MODEL, norm)

    def before_any_clip(self, args: Args, kwargs: Kwargs) -> Args:
        self._probe.clock.begin_change()
        return args

    def traced_clip_by_value(self, args: Args, kwargs: Kwargs) -> None:
        if self._has_layer_stats:
            self._compiled.post(self._after_traced_clip, None)

    def _after_traced_clip(self, norm: Any) -> None:
        self._probe.clock.after_compiled_change.notify()
        self._note_whole(norm)

    def before_clip(self, args: Args, kwargs: Kwargs) -> None:
        self.before_any_clip(args, kwargs)
        is_own_norm, self._clips_with_own_norm = self._clips_with_own_norm, False
        if self._recorder.flush_pending().trains:
            parameters = argument(args, kwargs, 0, "parameters")
            self._clip(parameters, argument(args, kwargs, 2, "total_norm"), is_own_norm)

    def traced_clip(self, args: Args, kwargs: Kwargs) -> None:
        self._compiled.post(self._after_traced_clip, argument(args, kwargs, 2, "total_norm"))

    def before_old_clip(self, args: Args, kwargs: Kwargs) -> Any:
        """Its parameters. Until `model.parameters()` is used up, it shows whose they are."""
        self.before_any_clip(args, kwargs)
        parameters = argument(args, kwargs, 0, "parameters")
        frame = getattr(parameters, "gi_frame", None)
        owner = frame.f_locals.get("self") if frame else None
        return list(owner.parameters()) if isinstance(owner, nn.Module) else parameters

    def after_old_clip(self, parameters: Any, norm: Any) -> None:
        if norm is not RAISED and self._recorder.flush_pending().trains:
            self._clip(parameters, norm, True)

    def _clip(self, parameters: Any, norm: Any, is_own_norm: bool) -> None:
        last, updates = self._last_clip, self._probe.clock.updates
        if last is not None and last[0] == updates and last[1]() is norm:
            return  # one norm for all, applied to the parameters a set at a time
        self._last_clip = (updates, weakref.ref(norm)) if isinstance(norm, Tensor) else None
        if isinstance(parameters, Tensor):
            parameters = [parameters]
        key: Hashable = events.WHOLE_MODEL
        gradients: Iterable[Tensor | None]
        if not isinstance(parameters, list | tuple):  # looking into a generator would use it up
            gradients = self._gradients()
        elif parameters and self._is_ours(parameters):
            key = id(next((p for p in parameters if p.requires_grad), None))
            gradients = (p.grad for p in parameters)
        else:
            return
        kind = self._unscaled.kind_of_norm(gradients)
        was_scaled = self._scaled_total is not None and self._scaled_total() is norm
        if not is_own_norm and (was_scaled or kind != events.NORM):
            kind = events.MIXED_NORM  # the script may have divided it by the scale, or may not
        self._note(kind, key, norm)

    def _is_ours(self, parameters: Sequence[Any]) -> bool:
        return (
            self._probe.optimizers.has_master
            or self._ownership.owns_any(parameters)
            or (not self._probe.clock.updates and not isinstance(parameters[0], nn.Parameter))
        )

    def before_total(self, args: Args, kwargs: Kwargs) -> tuple[str, bool] | None:
        """The norm's kind of event, and whether it is of our gradients and not, say, weights."""
        callers = (frame.f_code.co_name for frame in islice(stack.frames(), 8))
        self._clips_with_own_norm = "clip_grad_norm_" in callers
        tensors = argument(args, kwargs, 0, "tensors")
        if self._clips_with_own_norm or not isinstance(tensors, list | tuple) or not tensors:
            return None
        self._recorder.flush_pending()
        first = next((gradient for gradient in self._gradients() if gradient is not None), None)
        return self._unscaled.kind_of_norm(tensors), tensors[0] is first

    def after_total(self, begun: tuple[str, bool] | None, norm: Any) -> None:
        if begun is not None and norm is not RAISED:
            kind, is_of_gradients = begun
            if kind != events.NORM:
                self._scaled_total = weakref.ref(norm)
            if is_of_gradients:
                self._note(kind, events.UNCLIPPED, norm)

    def after_fsdp(self, args: Args, norm: Any) -> None:
        if norm is not RAISED and self._ownership.holds_model(args[0]):
            self._recorder.flush_pending()
            self._note_whole(norm)


_Hooks, _MODULE = ClippingHooks, clip_grad.__name__
_TORCHS = (
    Wrap(_MODULE, "_clip_grads_with_norm_", _Hooks.before_clip, traced=_Hooks.traced_clip),
    Wrap(_MODULE, "_get_total_norm", _Hooks.before_total, _Hooks.after_total),
)
# Before torch 2.6, one function did both.
_OLDER_TORCHS = (Wrap(_MODULE, "clip_grad_norm_", _Hooks.before_old_clip, _Hooks.after_old_clip),)
_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel"

PATCH = Patch(
    "clipping",
    "gradient norm",
    (
        *(_TORCHS if hasattr(clip_grad, "_clip_grads_with_norm_") else _OLDER_TORCHS),
        Wrap(
            _FSDP,
            "FullyShardedDataParallel.clip_grad_norm_",
            _Hooks.before_any_clip,
            _Hooks.after_fsdp,
        ),
        Wrap(
            _MODULE, "clip_grad_value_", _Hooks.before_any_clip, traced=_Hooks.traced_clip_by_value
        ),
    ),
    ClippingHooks,
)
