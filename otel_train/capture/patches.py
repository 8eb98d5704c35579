"""Guarded hooks and wrappers, and the undoing of them all."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from otel_train.capture import private
from otel_train.faults import Faults
from otel_train.imports import ImportWatcher

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# What `after` is given in place of a result when the wrapped function raised.
RAISED = object()


def argument(args: Args, kwargs: Kwargs, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


class Patches:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._imports = ImportWatcher()
        self._undo: list[Callable[[], object]] = []

    def guard(self, function: Callable[..., Any], source: str = "capture") -> Callable[..., Any]:
        """`function`, made safe to call from training: it neither raises nor is compiled."""
        return private.without_dynamo(self._faults.guard(source, function))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def when_imported(self, name: str, install: Callable[[ModuleType], object]) -> None:
        self._imports.when_imported(name, self.guard(install))

    def wrap_when_imported(self, module: str, path: str, signal: str, **callbacks: Any) -> None:
        """Wrap `path`, a function or Class.method, in a module that may never be imported."""

        def install(owner: Any) -> None:
            *classes, name = path.split(".")
            for step in classes:
                owner = getattr(owner, step, None)
            self.wrap(owner, name, signal, **callbacks)

        self.when_imported(module, install)

    def wrap(
        self,
        owner: Any,
        name: str,
        signal: str = "",
        *,
        before: Callable[[Args, Kwargs], Any] | None = None,
        after: Callable[[Any, Any], object] | None = None,
        traced: Callable[[Args, Kwargs], object] | None = None,
    ) -> None:
        """Call `before(args, kwargs)` and `after(what before gave, result)` around a function.

        Without `before`, `after` is given the positional arguments. Where Dynamo traces the
        call, `traced` runs in place of both. `signal` names what is lost if `name` is missing.
        """
        original = getattr(owner, name, None)
        if original is None or isinstance(inspect.getattr_static(owner, name, 0), staticmethod):
            if signal:
                self._faults.unknown(signal, f"No {signal}: this version has no {name} to watch.")
            return
        inherited = isinstance(owner, type) and name not in vars(owner)
        wrapper = wrapped(
            original, before and self.guard(before), after and self.guard(after), traced
        )
        setattr(owner, name, wrapper)
        self.on_undo(functools.partial(_restore, owner, name, wrapper, inherited))

    def undo(self) -> None:
        self._imports.cancel()
        while self._undo:
            with self._faults.shield("capture", "removing a hook"):
                self._undo.pop()()


def wrapped(original: Any, before: Any, after: Any, traced: Any) -> Any:
    """`original` between callbacks that are guarded already. See `Patches.wrap`."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if traced is not None:
                traced(args, kwargs)
            return original(*args, **kwargs)
        token = args if before is None else before(args, kwargs)
        result = RAISED
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            if after is not None:
                after(token, result)

    private.skip_frames(wrapper, callees=False)
    vars(wrapper)["_otel_train_retired"] = False
    return wrapper


def _restore(owner: Any, name: str, wrapper: Any, inherited: bool) -> None:
    """A wrapper that someone has wrapped in turn stays, idle, until that one is removed."""
    wrapper._otel_train_retired = True
    current = vars(owner).get(name) if isinstance(owner, type) else getattr(owner, name, None)
    if current is not wrapper:
        return
    while getattr(current, "_otel_train_retired", False):
        current = current.__wrapped__
    if inherited:
        delattr(owner, name)
    else:
        setattr(owner, name, current)
