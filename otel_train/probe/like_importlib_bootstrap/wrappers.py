"""The wrappers that call a run's callbacks around another library's function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling

from otel_train.core.patches import RAISED, Args, Kwargs
from otel_train.probe.compat import private


class WrapCallbacks(NamedTuple):
    """One run's callbacks around one function. They raise no error of ours."""

    before: Callable[[Args, Kwargs], Any] | None
    after: Callable[[Any, Any], object] | None
    traced: Callable[[Args, Kwargs], object] | None = None


def wrapped(original: Any, listeners: Any) -> Any:
    """`original` between the callbacks of `listeners.all`, or each item that it yields."""
    if inspect.isgeneratorfunction(original):
        return _wrapped_generator(original, listeners)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            for listener in listeners.all:
                if listener.traced is not None:
                    listener.traced(args, kwargs)
            return original(*args, **kwargs)
        before, after, _ = each[0] if len(each := listeners.all) == 1 else _together(each)
        token = args if before is None else before(args, kwargs)
        if after is None:
            return original(*args, **kwargs)
        result = RAISED
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            after(token, result)

    private.skip_frames(wrapper, callees=False)
    return wrapper


def _wrapped_generator(original: Any, listeners: Any) -> Any:
    fetch, end = wrapped(next, listeners), object()

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Iterator[Any]:
        items = original(*args, **kwargs)
        while (item := fetch(items, end)) is not end:
            yield item

    private.skip_frames(wrapper, callees=False)
    return wrapper


def _together(listeners: tuple[WrapCallbacks, ...]) -> WrapCallbacks:
    def before(args: Args, kwargs: Kwargs) -> list[Any]:
        return [args if each.before is None else each.before(args, kwargs) for each in listeners]

    def after(tokens: list[Any], result: Any) -> None:
        for each, token in zip(listeners[::-1], tokens[::-1], strict=True):
            if each.after is not None:
                each.after(token, result)

    private.skip_frames(before, callees=True)
    private.skip_frames(after, callees=True)
    return WrapCallbacks(before, after)


private.skip_frames(_together, callees=True)


def named_method(original: Any, name: str) -> Any:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, *args, **kwargs)

    return named(method, name)


def named(method: Any, name: str) -> Any:
    """pybind calls a subclass's override again, unless the calling frame has the method's name."""
    method.__code__ = method.__code__.replace(co_name=name)
    private.skip_frames(method, callees=False)
    return method
