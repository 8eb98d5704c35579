"""The compiled functions that a watched forward calls, whose insides no function mode can see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from otel_train.core.patches import Args, Kwargs
from otel_train.probe.analysis.batches import blank_of, map_tensors
from otel_train.probe.compat import private

_FLEX = ("flex_attention", private.FLEX_WRAPPER)


class Region(NamedTuple):
    """One call of a compiled function."""

    function: Callable[..., Any]
    args: Args
    kwargs: Kwargs

    @property
    def code(self) -> Any:
        """None if it is a whole module."""
        is_module = isinstance(getattr(self.function, "__self__", self.function), nn.Module)
        return None if is_module else getattr(self.function, "__code__", None)

    @property
    def is_flex_attention(self) -> bool:
        module = getattr(self.function, "__module__", None)
        return module == "torch.nn.attention.flex_attention" and self.function.__name__ in _FLEX

    def without_data(self) -> Region:
        return Region(self.function, *map_tensors((self.args, self.kwargs), blank_of))
