"""Puts back what a twin's forward writes outside the twin.

A forward may count its calls in a global, or leave an auxiliary loss in a list that the loop
reads. Only what its code names is saved, so what other threads work on is left alone.
"""

from __future__ import annotations

import dis
import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from otel_train.probe.compat import private

# Their code keeps nothing of a forward's outside the model.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "transformers", "peft", "otel_train"}
_NAMESPACES = ("SimpleNamespace", "Namespace")
_FRACTION_DRAWS = {"random", "rand", "uniform"}
_DISCRETE_DRAWS = {"randint", "randrange", "choice", "choices", "sample", "shuffle", "permutation"}
_MAX_ITEMS_SAVED = 100_000
_MAX_ITEMS_FOLLOWED = 64
_MAX_OBJECTS = 100_000


@contextmanager
def put_back(roots: Iterable[Any]) -> Iterator[None]:
    """`roots` are the modules and functions that are about to run."""
    saved = _Saved(roots)
    try:
        yield
    finally:
        for restore in saved.restorers:
            restore()


def reaches_a_module(roots: Iterable[Any]) -> bool:
    """Whether these functions and objects lead to a live module, as a closure may."""
    return any(issubclass(type(value), nn.Module) for value in _Saved(roots).seen.values())


def decides_at_random(model: nn.Module) -> bool:
    """Whether its code draws a choice, or draws a fraction where it also compares or rounds."""
    for code in _Saved(model.modules()).codes:
        names = set(code.co_names)
        compares = any(i.opname == "COMPARE_OP" for i in _instructions(code))
        if names & _DISCRETE_DRAWS or (
            names & _FRACTION_DRAWS and (compares or names & {"int", "round"})
        ):
            return True
    return False


def _is_library(name: object) -> bool:
    return str(name).partition(".")[0] in _LIBRARIES


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class _Saved:
    """The state that a fake run could change, which the training thread saves and puts back."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.restorers: list[Callable[[], None]] = []
        self.seen: dict[int, Any] = {}
        self._owners: list[Any] = []
        # The attributes that the code met so far reads, and those that it sets.
        self._read = {"forward", "__call__"}
        self._written: set[str] = set()
        self.codes: list[CodeType] = []
        waiting: list[Any] = list(roots)
        while waiting and len(self.seen) < _MAX_OBJECTS:
            for value in waiting:
                self.seen[id(value)] = value
            found = [other for value in waiting for other in self._look_into(value)]
            found += [v for o in self._owners for _, v in self._attributes(o, self._read)]
            waiting = list({id(v): v for v in found if id(v) not in self.seen}.values())
        for owner in self._owners:
            write = type.__setattr__ if isinstance(owner, type) else object.__setattr__
            for name, _ in self._attributes(owner, self._written):
                read = functools.partial(vars(owner).get, name)
                self._save(read, functools.partial(write, owner, name))

    @staticmethod
    def _attributes(owner: Any, names: set[str]) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in list(vars(owner).items()) if name in names]

    def _look_into(self, value: Any) -> list[Any]:
        """Save what may change in `value`, and give what it leads to."""
        kind = type(value)
        if kind is FunctionType:
            return self._look_into_function(value)
        if kind in (MethodType, staticmethod, classmethod):
            return [value.__func__, getattr(value, "__self__", None)]
        if kind is functools.partial:
            return [value.func, *value.args, *value.keywords.values()]
        if issubclass(kind, list | dict | set | deque | tuple) and _is_library(kind.__module__):
            return self._look_into_container(value)
        if issubclass(kind, type):
            self._owners += [] if _is_library(value.__module__) else [value]
            return list(value.__bases__)
        if issubclass(kind, nn.Module):  # a closure may lead to the live one, and not to its twin
            self._look_into_container(private.buffer_table(value))
        if issubclass(kind, ModuleType):
            is_open = not _is_library(vars(value).get("__name__"))
        else:
            is_open = not _is_library(kind.__module__) or kind.__name__ in _NAMESPACES
        if is_open and not issubclass(kind, Tensor) and kind.__dictoffset__:
            self._owners.append(value)
        return [kind]

    def _look_into_function(self, function: FunctionType) -> list[Any]:
        scope = function.__globals__
        found = [vars(function).get("__wrapped__")]
        if _is_library(scope.get("__name__")):
            return found
        self.codes.append(function.__code__)
        for instruction in _instructions(function.__code__):
            operation, name = instruction.opname, instruction.argval
            if operation == "LOAD_GLOBAL":
                found.append(scope.get(name))
            elif operation == "STORE_GLOBAL" and name in scope:
                write = functools.partial(scope.__setitem__, name)
                self._save(functools.partial(scope.get, name), write)
            elif operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                self._read.add(name)
            elif operation == "STORE_ATTR":
                self._written.add(name)
        for cell in function.__closure__ or ():
            try:
                found.append(cell.cell_contents)
            except ValueError:  # it has no value yet
                continue
            place = cell, "cell_contents"
            self._save(functools.partial(getattr, *place), functools.partial(setattr, *place))
        return [*found, *(function.__defaults__ or ())]

    def _look_into_container(self, container: Any) -> list[Any]:
        if len(container) > _MAX_ITEMS_SAVED:
            return []
        before = _contents(container)

        def restore() -> None:
            now = _contents(container)
            if len(now) == len(before) and all(map(operator.is_, now, before)):
                return
            container.clear()
            if isinstance(container, dict):
                half = len(before) // 2
                for key, value in zip(before[:half], before[half:], strict=True):
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(before)

        self.restorers.append(restore)
        return before[-_MAX_ITEMS_FOLLOWED:]

    def _save(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        before = read()

        def restore() -> None:
            if read() is not before:
                write(before)

        self.restorers.append(restore)
