"""Forward hooks that stay behind when a module is pickled, deep-copied or scripted."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from otel_train.capture import private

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


class Tap:
    """A hook before a module's forward, one after it, or both."""

    def __init__(
        self, module: nn.Module, before: Callable[..., None] | None, after: Callable[..., None]
    ) -> None:
        self._module = weakref.ref(module)
        self._handles = [module.register_forward_hook(after, always_call=before is not None)]
        if before is not None:
            self._handles.append(module.register_forward_pre_hook(before, with_kwargs=True))
        self._ids = {handle.id for handle in self._handles}
        _ours.update(self._ids)
        for table in self._tables():
            vars(table)["__reduce_ex__"] = _WithoutOurs(table)

    def _tables(self) -> list[OrderedDict[int, Any]]:
        module = self._module()
        return [] if module is None else [getattr(module, name) for name in private.HOOK_TABLES]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        _ours.difference_update(self._ids)
        for table in self._tables():
            if _ours.isdisjoint(table):
                vars(table).pop("__reduce_ex__", None)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Take the hooks off for a while, and put them back in their places."""
        saved = [(table, list(table.items())) for table in self._tables()]
        for table, _ in saved:
            for hook_id in self._ids:
                table.pop(hook_id, None)
        try:
            yield
        finally:
            for table, items in saved:
                table.clear()
                table.update(items)
