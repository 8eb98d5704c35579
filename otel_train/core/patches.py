"""How a change to the script's process is declared. runtime/patches.py lists them all."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from otel_train.core.versions import Versions

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# What an `after` callback is given in place of a result when the wrapped function raised.
RAISED = object()


def argument(args: Args, kwargs: Kwargs, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


@dataclass(frozen=True)
class Wrap:
    """Callbacks around a function or method, in a module that the script may never import.

    Each callback is first given the run's own instance of its patch's `hooks`.
    """

    module: str
    path: str  # a function, or Class.method
    # Given the arguments and keywords. What it returns is passed to `after`.
    before: Callable[[Any, Args, Kwargs], Any] | None = None
    # Given that, or the arguments if there is no `before`, and then the result or RAISED.
    after: Callable[[Any, Any, Any], object] | None = None
    # Runs in place of both while Dynamo traces the call.
    traced: Callable[[Any, Args, Kwargs], object] | None = None
    # Only some versions or builds have it. Optional wraps with the same `gives` stand in for each
    # other, so that is lost only if all are missing. With no `gives`, nothing is lost.
    optional: bool = False
    # As for a patch, where this one function gives less than the whole patch does.
    gives: str | None = None
    withholds: tuple[str, ...] = ()
    # For a function that a step calls hundreds of times, in place of any callbacks: this makes the
    # wrapper, from the function and the `Users` that holds each run's hooks.
    wrapper: Callable[[Any, Any], Any] | None = None


@dataclass(frozen=True)
class Patch:
    """The changes to torch or a library that one name in OTEL_TRAIN_DISABLE turns off."""

    name: str  # for OTEL_TRAIN_DISABLE
    # For the docs and for messages: what is lost without it, as it follows "There is no".
    gives: str
    wraps: tuple[Wrap, ...] = ()
    # Makes the object that the callbacks are given, from the run's probe.
    hooks: Callable[[Any], Any] = lambda probe: probe
    # What else it changes, for the docs.
    also: str = ""
    # The figures and phases that would be wrong without it, and so are then withheld.
    withholds: tuple[str, ...] = ()
    # If it is for one library's module, nothing is lost until the script imports that.
    only_with: str | None = None
    # The releases that it is for. A library's patch is given its library's.
    versions: Versions | None = None

    def part_of(self, wrap: Wrap) -> Patch:
        """The patch, narrowed to what is lost without that one wrap."""
        if wrap.gives is None:
            return self
        return replace(self, gives=wrap.gives, withholds=wrap.withholds)

    def needs(self, wrap: Wrap, missing: Collection[Wrap]) -> bool:
        """Whether anything is lost without that wrap, given all those that are missing."""
        if not wrap.optional:
            return True
        alike = (other for other in self.wraps if other.optional and other.gives == wrap.gives)
        return wrap.gives is not None and all(other in missing for other in alike)
