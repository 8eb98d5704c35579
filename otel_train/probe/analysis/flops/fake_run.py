"""Counts a forward that cannot be watched, by running a twin of the model on fake tensors."""

from __future__ import annotations

import copy
import logging
import random
import re
import sys
import types
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from otel_train.core import messages
from otel_train.core.interruptions import pass_on_interruption, tolerating
from otel_train.core.patches import Args, Kwargs
from otel_train.core.work import Precision, Uncountable, Work
from otel_train.probe.analysis import structure
from otel_train.probe.analysis.batches import Inputs, Shaped, map_tensors, tensors_in
from otel_train.probe.analysis.flops import outside
from otel_train.probe.analysis.flops.counter import Counter
from otel_train.probe.analysis.flops.regions import Region
from otel_train.probe.analysis.flops.tallies import Batch
from otel_train.probe.compat import private
from otel_train.probe.library import declared_names

_MAX_DEPTH = 4
# A patch of forward closes over the live module.
_DROPPED = ("forward", private.COMPILED_CALL)
_DTYPE_ERROR = re.compile(r"dtype|scalar type|same type|should be the same", re.I)
_DRAWS = "it makes random choices in Python, so its work may change from call to call"


class Setting(NamedTuple):
    """What the live forward ran under."""

    device: torch.device | None  # if it is an accelerator
    grad: bool
    autocast: torch.dtype | None
    # What its floats are cast to on their way in, as by FSDP's mixed precision.
    cast: torch.dtype | None


class Found(NamedTuple):
    """What a run on fake tensors has counted."""

    work: Work
    precision: Precision | None
    path: int  # how many autograd nodes it made
    counter: Counter


class Failed(Uncountable):
    """A run on fake tensors has failed. It holds what was seen up to then."""

    def __init__(self, reason: str, counter: Counter) -> None:
        super().__init__(reason)
        self.counter = counter


def _is_part_of_forward(hook: Any) -> bool:
    """Norms remake a weight in a hook, and a library may collect hidden states in one."""
    package = str(getattr(hook, "__module__", "")).partition(".")[0]
    return package in declared_names("hook_packages") or structure.is_a(
        hook, "WeightNorm", "SpectralNorm"
    )


class _Builder:
    """Copies modules without data, hooks, wrappers or sharding, on the training thread."""

    def __init__(
        self, models: list[nn.Module], device: torch.device, cast: torch.dtype | None
    ) -> None:
        self._cast = cast
        self._weights = structure.weights(models)
        self._device = device
        self._copies: dict[Any, Any] = {}

    def tensor(self, like: Shaped) -> Tensor:
        dtype = self._cast if self._cast and like.dtype.is_floating_point else like.dtype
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
        live_attributes = declared_names("live_attributes")
        for name, value in vars(live).items():
            if name in _DROPPED or name in own:
                continue
            if name.startswith("_") and "hooks" in name and isinstance(value, dict):
                kept = {k: v for k, v in value.items() if _is_part_of_forward(v)}
                vars(twin)[name] = OrderedDict(kept)
            elif value is private.parameter_table(live):
                vars(twin)[name] = {key: None for key in value if value[key] is None}
            else:
                vars(twin)[name] = None if name in live_attributes else self.value(value)
        for name, weight in own.items():
            if weight.key not in self._copies:
                dtype = weight.dtype if weight.dtype.is_floating_point else torch.float32
                data = torch.empty(weight.shape, dtype=self._cast or dtype, device=self._device)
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
            pass_on_interruption()
            return value  # a process group, a file or a lock
        if twin is not value:
            self._copies[id(value)] = twin
            fields = twin if isinstance(twin, dict) else getattr(twin, "__dict__", {})
            if fields is not getattr(value, "__dict__", None):
                fields.update({key: self.value(item, depth + 1) for key, item in fields.items()})
        return twin


@contextmanager
def _undisturbed(roots: Iterable[Any]) -> Iterator[None]:
    """The model's code runs once more. It must leave no trace, and compile nothing."""
    with ExitStack() as stack:
        stack.enter_context(outside.put_back(roots))
        stack.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        fake_log = logging.getLogger(private.FAKE_TENSOR_LOGGER)
        stack.callback(setattr, fake_log, "disabled", fake_log.disabled)
        fake_log.disabled = True
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Saved-tensor hooks of the script's, as under checkpoint(), must not meet fake tensors.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: _))
        yield


def count(module: nn.Module, args: Args, kwargs: Kwargs, batch: Batch, setting: Setting) -> Found:
    try:
        counter, has_outputs, path = _run(module, args, kwargs, setting)
        precision = counter.precision()
    except Failed as failed:
        if not _DTYPE_ERROR.search(str(failed)):
            raise
        # Something that the twin lacks casts for the live model. One dtype needs no casts.
        uniform = setting._replace(autocast=None, cast=torch.float32)
        (counter, has_outputs, path), precision = _run(module, args, kwargs, uniform), None
    if (problem := counter.problem()) is not None:
        raise Failed(problem, counter)
    work = counter.work(batch, backward_seen=has_outputs)
    work = work._replace(ambiguous=not structure.declares_sharding(module))
    return Found(work, precision, path, counter)


def runs_no_product(region: Region, setting: Setting) -> bool:
    """Whether a compiled function is known to hold nothing that would count."""
    modules = [value for value in region.args if isinstance(value, nn.Module)]
    others = [value for value in region.args if not isinstance(value, nn.Module)]
    # Only the modules among its arguments get twins. It could write fake tensors into another.
    if outside.reaches_a_module([region.function, *others, *region.kwargs.values()]):
        return False
    device = setting.device or torch.device("cpu")
    counter, roots = Counter(nn.Module(), live=False), [region.function, *modules]
    with tolerating(Exception), _faked(roots, device, setting):
        builder = _Builder(modules, device, None)
        args, kwargs = map_tensors((region.args, region.kwargs), builder.tensor)
        args = [builder.module(a) if isinstance(a, nn.Module) else a for a in args]
        with counter:
            region.function(*args, **kwargs)
        return not counter.tallies and counter.problem() is None
    return False


@contextmanager
def _faked(roots: Iterable[Any], device: torch.device, setting: Setting) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_undisturbed(roots))
        stack.enter_context(private.fake_tensor_mode())
        stack.enter_context(torch.set_grad_enabled(setting.grad))
        if torch.amp.is_autocast_available(device.type):
            is_on = setting.autocast is not None
            stack.enter_context(torch.autocast(device.type, setting.autocast, is_on, False))
        yield


def _run(
    module: nn.Module, args: Args, kwargs: Kwargs, setting: Setting
) -> tuple[Counter, bool, int]:
    """What it saw, whether it gave any tensors, and how many autograd nodes it made."""
    device = setting.device or next((p.device for p in module.parameters()), torch.device("cpu"))
    counter = Counter(module, live=False)
    try:
        with _faked(module.modules(), device, setting):
            builder = _Builder([module], device, setting.cast)
            twin = builder.module(module)
            fake_args, fake_kwargs = map_tensors((args, kwargs), builder.tensor)
            counter = Counter(twin, live=False)
            counter.block_masks = Inputs((), fake_args, fake_kwargs).block_masks
            random_state, first_node = _random_state(), private.next_node_number()
            with counter:
                output = twin(*fake_args, **fake_kwargs)
            path = private.next_node_number() - first_node
            if _random_state() != random_state and outside.decides_at_random(module):
                counter.branches_on_data = True
                raise Failed(_DRAWS, counter)
            counter.check_output(twin, output)
            outputs = tensors_in(output)
            losses = [tensor for name, tensor in outputs if name == "loss"]
            counter.reach_from(losses or [tensor for _, tensor in outputs])
    except Uncountable:
        raise
    except Exception as error:
        pass_on_interruption()
        reason = f"its forward does not run on fake tensors ({messages.describe(error)})"
        raise Failed(reason, counter) from None
    return counter, bool(outputs), path


def _random_state() -> object:
    numpy = sys.modules.get("numpy")
    _, keys, position, *_ = numpy.random.get_state() if numpy else (None, b"", 0)
    return random.getstate(), bytes(keys), position
