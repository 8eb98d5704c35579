"""Puts callbacks around other libraries' functions, once for the process, and takes them off."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

from otel_train.core.faults import Faults
from otel_train.core.imports import ImportWatcher
from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.patches import Patch, Wrap
from otel_train.core.users import Undo, Users
from otel_train.probe.compat import private
from otel_train.probe.like_importlib_bootstrap.redirect import redirect
from otel_train.probe.like_importlib_bootstrap.wrappers import (
    WrapCallbacks,
    named,
    named_method,
    wrapped,
)

# By the id of what holds the function, and its name there.
_points: dict[tuple[int, str], Users[Any]] = {}


def _point(owner: Any, name: str, wrapper: Callable[[Any, Any], Any] | None) -> Users[Any]:
    if (id(owner), name) in _points:
        return _points[id(owner), name]
    function = inspect.getattr_static(owner, name)
    if is_static := isinstance(function, staticmethod):
        function = function.__func__
    # A plain function is changed in place, so it stays the one object under all its names.
    in_place = (is_static or isinstance(owner, ModuleType)) and type(function) is FunctionType
    key = (id(function), "") if in_place else (id(owner), name)

    def install() -> Undo:
        if in_place:
            undo = redirect(function, lambda original: wrapped(original, point))
        else:
            undo = _replace(owner, name, wrapper, point)
        return lambda: (_points.pop(key), undo())

    point = _points.setdefault(key, Users(install))
    return point


def _replace(owner: Any, name: str, wrap: Callable[[Any, Any], Any] | None, users: Any) -> Undo:
    # Read off its class, a pybind method is a plain function that would no longer bind.
    stored, original = vars(owner).get(name), getattr(owner, name)
    is_pybind = type(stored).__name__ == "instancemethod"
    if wrap is not None:
        wrapper = named(wrap(original, users), name)
    else:
        wrapper = wrapped(named_method(original, name) if is_pybind else original, users)
    setattr(owner, name, wrapper)

    def undo() -> None:
        # If someone has wrapped ours in turn, it stays, with no listeners.
        if vars(owner).get(name) is not wrapper:
            return
        if stored is None:
            delattr(owner, name)
        else:
            setattr(owner, name, stored)

    return undo


def owner_of(wrap: Wrap, module: ModuleType) -> Any:
    """What holds the function that is to be wrapped, or None if this version has no such one."""
    *steps, name = wrap.path.split(".")
    owner: Any = module
    for step in steps:
        owner = getattr(owner, step, None)
    found = None if owner is None else inspect.getattr_static(owner, name, None)
    if isinstance(found, staticmethod):
        return owner if type(found.__func__) is FunctionType else None
    return None if found is None or isinstance(found, classmethod) else owner


def lacks_module(package: ModuleType, name: str) -> bool:
    """Whether the package's folders hold no such module. Nothing is imported to find that out."""
    roots = [Path(root) for root in getattr(package, "__path__", ())]
    if name in sys.modules or not roots or not all(root.is_dir() for root in roots):
        return False
    places = [root.joinpath(*name.split(".")[1:]) for root in roots]
    return not any(place.is_dir() or any(place.parent.glob(f"{place.name}.*")) for place in places)


def why_missing(patch: Patch, wrap: Wrap) -> str:
    """The cause and the remedy, as they follow "No ...: "."""
    remedy = patch.versions.remedy() if patch.versions else "Upgrade otel-train"
    return f"this version of {wrap.module} has no {wrap.path} to watch. {remedy}"


class Patcher:
    """One run's part in the patches, made on whichever thread instruments or imports.

    `on_lost` hears of each patch, or each part of one, that does not work.
    """

    def __init__(self, faults: Faults, on_lost: Callable[[Patch], object] = lambda _: None) -> None:
        self._faults = faults
        self._on_lost = on_lost
        self._imports = ImportWatcher()
        self._undo: list[Undo] = []
        self._missing: set[Wrap] = set()

    def guard(
        self, function: Callable[..., Any], source: str = "capture", patch: Patch | None = None
    ) -> Callable[..., Any]:
        """`function`, made safe to call from training: it neither raises nor is compiled."""
        on_off = None if patch is None else functools.partial(self._on_lost, patch)
        return private.without_dynamo(self._faults.guard(source, function, on_off))

    def on_undo(self, action: Undo) -> None:
        self._undo.append(action)

    def join(self, users: Users[Any], user: Any) -> None:
        users.add(user)
        self.on_undo(functools.partial(users.remove, user))

    def when_imported(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._imports.when_imported(name, self.guard(action))

    def install(self, patch: Patch, subject: Any) -> None:
        """`subject` is what the patch makes its hooks from."""
        try:
            hooks = patch.hooks(subject)
        except Exception as error:
            pass_on_interruption()
            self._faults.failed("capture", f"the patch {patch.name}", error)
            self._on_lost(patch)
            return
        if patch.versions is not None:
            for package in dict.fromkeys(wrap.module.partition(".")[0] for wrap in patch.wraps):
                self.when_imported(package, functools.partial(self._find_modules, patch))
        for wrap in patch.wraps:
            self.when_imported(wrap.module, functools.partial(self._find, patch, wrap, hooks))

    def leave_out(self, patch: Patch, cause: str) -> None:
        """Say what is lost, once the script has imported what the patch is for."""
        if patch.only_with is None:
            self._lose(patch, cause)
        else:
            self.when_imported(patch.only_with, lambda _: self._lose(patch, cause))

    def _lose(self, patch: Patch, cause: str) -> None:
        self._on_lost(patch)
        self._faults.unknown(f"patch {patch.name}: {patch.gives}", f"No {patch.gives}: {cause}.")

    def _find(self, patch: Patch, wrap: Wrap, hooks: Any, module: ModuleType) -> None:
        # A class that cannot be changed, as one written in C, raises TypeError.
        with contextlib.suppress(TypeError):
            if (owner := owner_of(wrap, module)) is not None:
                return self.wrap(owner, patch, wrap, hooks)
        self._missing.add(wrap)
        self._lose_part(patch, wrap)

    def _find_modules(self, patch: Patch, package: ModuleType) -> None:
        """A module that has moved is never imported, so nothing else would notice its loss."""
        own = (wrap for wrap in patch.wraps if wrap.module.partition(".")[0] == package.__name__)
        gone = [wrap for wrap in own if lacks_module(package, wrap.module)]
        self._missing.update(gone)
        # A supported release may well lack a module that is wrapped for the sake of another.
        versions = patch.versions
        if gone and versions and not all(map(versions.covers, versions.installed().values())):
            for wrap in gone:
                self._lose_part(patch, wrap)

    def _lose_part(self, patch: Patch, wrap: Wrap) -> None:
        if patch.needs(wrap, self._missing):
            self._lose(patch.part_of(wrap), why_missing(patch, wrap))

    def wrap(self, owner: Any, patch: Patch, wrap: Wrap, hooks: Any) -> None:
        """Put the callbacks around the function as `owner` has it."""
        before, after = (
            callback and self.guard(MethodType(callback, hooks), "capture", patch.part_of(wrap))
            for callback in (wrap.before, wrap.after)
        )
        traced = wrap.traced and MethodType(wrap.traced, hooks)
        point = _point(owner, wrap.path.rpartition(".")[2], wrap.wrapper)
        self.join(point, hooks if wrap.wrapper else WrapCallbacks(before, after, traced))

    def undo(self) -> None:
        self._imports.cancel()
        while self._undo:
            with self._faults.shield("capture", "removing a hook"):
                self._undo.pop()()
