"""Wraps a function without replacing it, by changing its code.

Scripts import functions by name, before or after `instrument`, and pickle finds a function by its
name and checks that it is the same object. A wrapper put in the function's place would miss the
first and break the second.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from otel_train.core.users import Undo
from otel_train.probe.compat import private


def redirect(function: FunctionType, wrap: Callable[[Any], Any]) -> Undo:
    """Have `function` call `wrap(a copy of itself)`. Gives what undoes that."""
    code, scope = function.__code__, function.__globals__
    copy = FunctionType(code, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]
    target = f"_otel_train_{id(function):x}"
    scope[target] = wrap(copy)
    # inspect follows this to the source.
    adds_source = vars(function).setdefault("__wrapped__", copy) is copy
    function.__code__ = forwarding = _forwarding_code(code, target)
    private.skip_frames(function, callees=False)

    def undo() -> None:
        if function.__code__ is forwarding:
            function.__code__ = code
            if adds_source:
                del vars(function)["__wrapped__"]
            scope[target] = copy  # for whoever has taken the code meanwhile

    return undo


def _forwarding_code(code: CodeType, target: str) -> CodeType:
    """Code that passes its arguments on to a global.

    It has the same parameters, since Dynamo remembers a function's, and as many free variables,
    since a function's closure cannot be changed.
    """
    names = list(code.co_varnames)
    positional, names = names[: code.co_argcount], names[code.co_argcount :]
    keywords, names = names[: code.co_kwonlyargcount], names[code.co_kwonlyargcount :]
    rest = [f"*{names.pop(0)}"] if code.co_flags & inspect.CO_VARARGS else []
    others = [f"**{names.pop(0)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    parameters = [*positional, *(rest or (["*"] if keywords else [])), *keywords, *others]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    arguments = [*positional, *rest, *(f"{name}={name}" for name in keywords), *others]
    free = ", ".join(code.co_freevars)
    source = (
        f"def outer({free}):\n"
        f"    def inner({', '.join(parameters)}): return {target}({', '.join(arguments)}); [{free}]"
    )
    module = compile(source, _by_way_of_this_folder(code.co_filename), "exec")
    outer = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
    inner = next(constant for constant in outer.co_consts if isinstance(constant, CodeType))
    return inner.replace(co_name=code.co_name, co_firstlineno=code.co_firstlineno)


def _by_way_of_this_folder(path: str) -> str:
    """Another path to the same file, which `inspect` can open and `warnings` passes over."""
    folder = os.path.dirname(__file__)
    return os.path.join(folder, os.path.relpath(path, os.path.realpath(folder)))
