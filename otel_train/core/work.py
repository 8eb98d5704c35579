"""The FLOPs of one call, in terms that the layout and the batch can still scale."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Uncountable(Exception):
    """Says which part of a model cannot be counted."""


class Term(NamedTuple):
    """A kind of FLOPs. Kinds are kept apart because they scale and are shared differently."""

    attention: bool = False
    # Attention over the token row, which a window or packing may shorten.
    over_row: bool = False
    window: int | None = None
    # One tensor-parallel rank's part, where other terms are the whole group's.
    local: bool = False
    convolution: bool = False
    # Which of the call's BlockMasks shortens it.
    mask: int | None = None
    # Attention that is known to have no mask, so that no half of it is left out.
    unmasked: bool = False


class Work(NamedTuple):
    """The FLOPs of one call of the model by kind, and the method that found them."""

    flops: Mapping[Term, float]  # forward and backward
    source: str
    # Under tensor parallelism, its plain weights could be either shards or copies.
    ambiguous: bool = False
    # The sizes of the weights that it has charged.
    matrices: frozenset[int] = frozenset()

    @property
    def total(self) -> float:
        return sum(self.flops.values())


class Precision(NamedTuple):
    """What most of a call's products run in. TF32 is allowed for convolutions separately."""

    dtype: str
    convolutional: bool = False


class Count:
    """A call's Work, which is None if it cannot be counted or until its backward has been seen."""

    __slots__ = ("precision", "work")

    def __init__(self, work: Work | None = None, precision: Precision | None = None) -> None:
        self.work = work
        self.precision = precision
