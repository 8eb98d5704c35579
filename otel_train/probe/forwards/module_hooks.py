"""The hooks on the model's own modules. They stay behind when one is pickled or copied."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from otel_train.core.patches import Args, Kwargs
from otel_train.probe.analysis.batches import traceable
from otel_train.probe.analysis.precision import AUTOCAST_DEVICES, autocast_dtype
from otel_train.probe.compat import private
from otel_train.probe.compiled import CompiledEventQueue
from otel_train.probe.light_steps import LightSteps


class Callbacks(NamedTuple):
    """What the hooks call as a forward begins, as it ends, and after a token embedding."""

    begin: Callable[..., object]
    end: Callable[..., object]
    embed: Callable[..., object]


class ModuleHooks:
    """Our hooks on one module, which run on whichever thread calls it.

    Unless a light step does the work, they call the `eager` callbacks at once. From compiled code
    they post the `traced` ones. A library may copy them to another module, even without their
    options. There they do nothing.
    """

    def __init__(
        self,
        module: nn.Module,
        subject: Any,
        light: LightSteps,
        eager: Callbacks,
        traced: Callbacks,
        compiled: CompiledEventQueue,
    ) -> None:
        self.module = weakref.ref(module)
        # The HookedModule or, for an embedding, whether its tokens are counted.
        self.subject = subject
        self.light = light
        self.begin, self.end, self.embed = eager
        self.traced = traced
        self.compiled = compiled
        self.whole = False
        self._handles: list[Any] = []

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs | None = None) -> None:
        if not is_dynamo_compiling():
            if module is not self.module() or kwargs is None:
                return
            if not self.light.begin_call(self.subject, module, args, kwargs):
                self.begin(self.subject, args, kwargs)
        elif torch.is_grad_enabled():
            kept = {name: traceable(value) for name, value in (kwargs or {}).items()}
            autocasts = [autocast_dtype(kind) for kind in AUTOCAST_DEVICES]
            given = [traceable(value) for value in args]
            self.compiled.post_forward(self._take_before, module.training, autocasts, given, kept)
        elif self.whole and not module.training:
            self.compiled.post_eval()

    def after(self, module: nn.Module, args: Args, output: Any) -> None:
        if not is_dynamo_compiling():
            if module is self.module() and not self.light.end_call(self.subject, output):
                self.end(self.subject, output)
        elif torch.is_grad_enabled():
            self.compiled.post_forward(self._take_after)

    def after_lookup(self, module: nn.Module, args: Args, output: Any) -> None:
        if not is_dynamo_compiling():
            if module is self.module() and not self.light.look_up(args):
                self.embed(self, args, output)
        elif torch.is_grad_enabled() and isinstance(output, Tensor):
            autocast = autocast_dtype(output.device.type)
            self.compiled.post(self._take_lookup, tuple(output.shape[:-1]), autocast)

    # Compiled code posts these, so that Dynamo guards on none of the tracker's attributes.

    def _take_before(self, *posted: Any) -> None:
        self.traced.begin(self.subject, *posted)

    def _take_after(self) -> None:
        self.traced.end(self.subject)

    def _take_lookup(self, *posted: Any) -> None:
        self.traced.embed(*posted)

    def around_forward(self, *, whole: bool) -> ModuleHooks:
        self.whole = whole
        if (module := self.module()) is not None:
            self._register(
                module.register_forward_hook(self.after, always_call=True),
                module.register_forward_pre_hook(self.before, with_kwargs=True),
            )
        return self

    def on_embedding(self) -> ModuleHooks:
        if (module := self.module()) is not None:
            self._register(module.register_forward_hook(self.after_lookup))
        return self

    def _register(self, *handles: Any) -> None:
        self._handles += handles
        _ours.update(handle.id for handle in handles)
        for table in self._tables():
            vars(table)["__reduce_ex__"] = _WithoutOurs(table)

    def _tables(self) -> list[OrderedDict[int, Any]]:
        module = self.module()
        return [] if module is None else [getattr(module, name) for name in private.HOOK_TABLES]

    def are_in_place(self) -> bool:
        """Around a forward, each hook has an entry for its option too."""
        found = sum(handle.id in table for handle in self._handles for table in self._tables())
        return found == (4 if len(self._handles) == 2 else 1)

    def remove(self) -> None:
        """Wherever in the module's tables they now are: a library may have made new tables."""
        ids = {handle.id for handle in self._handles}
        _ours.difference_update(ids)
        self._handles = []
        for table in self._tables():
            for hook_id in ids:
                table.pop(hook_id, None)
            if _ours.isdisjoint(table) and isinstance(table, OrderedDict):
                vars(table).pop("__reduce_ex__", None)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Take the hooks off for a while, and put them back in their places."""
        saved = [(table, list(table.items())) for table in self._tables()]
        for table, _ in saved:
            for handle in self._handles:
                table.pop(handle.id, None)
        try:
            yield
        finally:
            for table, items in saved:
                table.clear()
                table.update(items)

    def __deepcopy__(self, memo: object) -> ModuleHooks:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A stray copy is saved as hooks that do nothing, and that load without otel-train."""
        idle = nullcontext().__exit__
        return SimpleNamespace, (), {"before": idle, "after": idle, "after_lookup": idle}


for _hook in (ModuleHooks.before, ModuleHooks.after, ModuleHooks.after_lookup):
    private.skip_frames(_hook, callees=True)

# The ids of every open run's hooks.
_ours: set[int] = set()


class _WithoutOurs:
    """Stands in for a hook table's __reduce_ex__, which pickle and copy look up per instance.

    The table stays a plain OrderedDict, as Dynamo needs, and this works whatever __getstate__
    the module has.
    """

    def __init__(self, table: OrderedDict[int, Any]) -> None:
        self._table = weakref.ref(table)

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        items = [item for item in (self._table() or {}).items() if item[0] not in _ours]
        return OrderedDict, (), None, None, iter(items)


def remove_strays(model: nn.Module) -> None:
    """Take away the copies of our hooks that a library has registered anew."""
    for module in model.modules():
        tables = [getattr(module, name, {}) for name in private.HOOK_TABLES]
        for hook_id, hook in [item for table in tables for item in table.items()]:
            hooks = getattr(hook, "__self__", None)
            if isinstance(hooks, ModuleHooks) and not (
                hook_id in _ours and hooks.module() is module
            ):
                for table in tables:
                    table.pop(hook_id, None)
