"""The FLOPs of one call, in terms that the layout and the batch can still scale."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn


class Uncountable(Exception):
    """Says which part of a model cannot be counted."""


class Term(NamedTuple):
    attention: bool = False
    # Attention over the token row, which a window or packing may shorten.
    over_row: bool = False
    window: int | None = None
    # One tensor-parallel rank's part, where other terms are the whole group's.
    local: bool = False
    convolution: bool = False


class Work(NamedTuple):
    flops: Mapping[Term, float]  # forward and backward
    source: str
    dtype: Any = None  # of most of the FLOPs, where the products were seen
    convolutional: bool = False
    # Under tensor parallelism, its plain weights could be either shards or copies.
    ambiguous: bool = False

    @property
    def total(self) -> float:
        return sum(self.flops.values())


class Count:
    """Holds a call's Work: None if it cannot be counted, or until its backward has been seen."""

    __slots__ = ("work",)

    def __init__(self, work: Work | None = None) -> None:
        self.work = work


def sliding_window(attention: nn.Module) -> int | None:
    """How many positions an attention module lets a token see, if it sets a limit."""
    own = vars(attention)
    config = own.get("config")
    window = own.get("sliding_window", getattr(config, "sliding_window", None))
    kinds, layer = getattr(config, "layer_types", None), own.get("layer_idx")
    if "sliding_window" not in own and kinds and isinstance(layer, int) and layer < len(kinds):
        window = window if "sliding" in kinds[layer] else None
    if window is None and "sliding_window" not in own:
        window = own.get("sliding_window_size")
    return window if type(window) is int and window > 0 else None
