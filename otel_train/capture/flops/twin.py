"""Counts a forward that cannot be watched, by running a twin of the model on fake tensors."""

from __future__ import annotations

import copy
import logging
import random
import sys
import types
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from otel_train import messages
from otel_train.capture import model as structure
from otel_train.capture import private
from otel_train.capture.batches import Shaped, map_tensors, tensors_in
from otel_train.capture.flops import outside
from otel_train.capture.flops.counter import Counter
from otel_train.capture.flops.work import Uncountable, Work
from otel_train.capture.patches import Args, Kwargs

_MAX_DEPTH = 4
# Patches of forward close over the live module, and Lightning's logging reaches its trainer.
_DROPPED = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")
_CLEARED = ("_trainer", "_fabric")


def _is_part_of_forward(hook: Any) -> bool:
    """Norms remake a weight in a hook, and transformers collects hidden states in one."""
    package = str(getattr(hook, "__module__", "")).partition(".")[0]
    return package == "transformers" or structure.is_a(hook, "WeightNorm", "SpectralNorm")


class _Builder:
    """Copies modules without their data, hooks, wrappers or sharding."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._weights = structure.weights([model])
        self._device = device
        self._copies: dict[Any, Any] = {}

    def tensor(self, like: Shaped) -> Tensor:
        # One float type for all, as autocast and FSDP's casts are left out.
        dtype = torch.float32 if like.dtype.is_floating_point else like.dtype
        device = self._device
        return torch.empty(like.shape, dtype=dtype, device=device, requires_grad=like.requires_grad)

    def module(self, live: nn.Module) -> nn.Module:
        live = structure.unwrap(live.module if isinstance(live, nn.DataParallel) else live)
        if isinstance(live, torch.jit.ScriptModule):
            raise Uncountable(f"{live.original_name} is TorchScript")
        if id(live) in self._copies:
            return self._copies[id(live)]  # type: ignore[no-any-return]
        twin = self._copies[id(live)] = object.__new__(structure.original_class(live))
        own = self._weights.get(id(live), {})
        for name, value in vars(live).items():
            if name in _DROPPED or name in own:
                continue
            if name.startswith("_") and "hooks" in name and isinstance(value, dict):
                kept = {k: v for k, v in value.items() if _is_part_of_forward(v)}
                vars(twin)[name] = OrderedDict(kept)
            elif value is private.parameter_table(live):
                vars(twin)[name] = {key: None for key in value if value[key] is None}
            else:
                vars(twin)[name] = None if name in _CLEARED else self.value(value)
        for name, weight in own.items():
            if weight.key not in self._copies:
                data = torch.empty(weight.shape, dtype=torch.float32, device=self._device)
                self._copies[weight.key] = nn.Parameter(data, weight.trainable)
            private.parameter_table(twin)[name] = self._copies[weight.key]
        return twin

    def value(self, value: Any, depth: int = 0) -> Any:
        """A copy deep enough that what forward writes to stays off the live model."""
        if isinstance(value, nn.Module):
            return self.module(value)
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            return self.tensor(value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self.module(value.__self__))
        if depth > _MAX_DEPTH or callable(value) or isinstance(value, types.ModuleType):
            return value
        if type(value) in (list, tuple):
            return type(value)(self.value(item, depth + 1) for item in value)
        try:
            twin = copy.copy(value)
        except Exception:
            return value  # a process group, a file or a lock
        if twin is not value:
            self._copies[id(value)] = twin
            fields = twin if isinstance(twin, dict) else getattr(twin, "__dict__", {})
            if fields is not getattr(value, "__dict__", None):
                fields.update({key: self.value(item, depth + 1) for key, item in fields.items()})
        return twin


@contextmanager
def _undisturbed(module: nn.Module, device: torch.device) -> Iterator[None]:
    """The model's code runs once more. It must leave no trace, and compile nothing."""
    with ExitStack() as stack:
        stack.enter_context(outside.put_back(module))
        stack.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        fake_log = logging.getLogger("torch._subclasses.fake_tensor")
        stack.callback(setattr, fake_log, "disabled", fake_log.disabled)
        fake_log.disabled = True
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        # Saved-tensor hooks of the script's, as under checkpoint(), must not meet fake tensors.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: _))
        yield


def count(module: nn.Module, args: Args, kwargs: Kwargs, length: int | None, grad: bool) -> Work:
    device = next((p.device for p in module.parameters()), torch.device("cpu"))
    counter = Counter(live=False)
    try:
        with _undisturbed(module, device), private.fake_tensor_mode(), torch.set_grad_enabled(grad):
            builder = _Builder(module, device)
            twin = builder.module(module)
            fake_args, fake_kwargs = map_tensors((args, kwargs), builder.tensor)
            with counter:
                output = twin(*fake_args, **fake_kwargs)
            counter.check_output(output)
            outputs: list[tuple[Any, Any]] = []
            tensors_in(output, outputs)
            losses = [tensor for name, tensor in outputs if name == "loss"]
            counter.reach_from(losses or [tensor for _, tensor in outputs])
    except Uncountable:
        raise
    except Exception as error:
        cause = messages.describe(error)
        raise Uncountable(f"its forward does not run on fake tensors ({cause})") from None
    if (problem := counter.problem()) is not None:
        raise Uncountable(problem)
    work = counter.work(length, backward_seen=bool(outputs))
    return work._replace(ambiguous=not structure.declares_sharding(module))
