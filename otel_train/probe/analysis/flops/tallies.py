"""The products that were seen in one call, and how they add up to this rank's work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from otel_train.core.work import Term, Uncountable


class Batch(NamedTuple):
    """What a call was given, and over how many ranks each axis spreads the job."""

    tokens: int | None
    length: int | None
    # Its arguments show where the documents in a row end.
    names_documents: bool = False
    tp: int = 1
    cp: int = 1
    ep: int = 1

    def is_sequence_shard(self, rows: int | None) -> bool:
        """Whether these rows are one tensor-parallel rank's part of the tokens."""
        return self.tp > 1 and rows is not None and rows * self.tp == self.tokens


class Routed(NamedTuple):
    """An expert's product, as a cost for each token that enters its layer."""

    flops: float
    rows: int  # how many entered
    # Into how many parts its matrix is cut. None if that is the tensor-parallel size.
    shards: int | None


@dataclass(slots=True)
class Tally:
    """One product. Its backward costs as much again for each of its `sides`."""

    flops: float
    sides: int
    term: Term
    dtype: torch.dtype
    # The sizes that may be the number of keys or, for a recurrent layer, its length.
    keys: Sequence[int] = ()
    # How many positions met its weight or, if it has none, the last weight before it.
    rows: int | None = None
    # A fused kernel's `flops` are for one key, as only the batch tells which size counts the keys.
    is_per_key: bool = False
    # For a kernel that is told where documents end: how many queries it was given.
    packed_queries: int | None = None
    is_expert: bool = False
    routed: Routed | None = None
    # False while its autograd node has yet to run; None where there is no node to ask.
    reached: bool | None = None

    def reach(self, _: Any) -> None:
        self.reached = True


def add_up(
    tallies: Iterable[Tally], batch: Batch, *, exchanges_tokens: bool, backward_seen: bool
) -> dict[Term, float]:
    """With `backward_seen`, a product that no gradient reached costs its forward alone."""
    total: dict[Term, float] = defaultdict(float)
    for tally in tallies:
        if tally.term.attention:
            term, flops = _attention(tally, batch)
        elif tally.is_expert and (exchanges_tokens or batch.ep > 1):
            term, flops = Term(), _for_own_tokens(tally.routed, batch)
        else:
            is_local = tally.term.local or batch.is_sequence_shard(tally.rows)
            term, flops = tally.term._replace(local=is_local), tally.flops
        is_unreached = backward_seen and tally.reached is False
        total[term] += flops * (1 if is_unreached else 1 + tally.sides)
    return dict(total)


def _attention(tally: Tally, batch: Batch) -> tuple[Term, float]:
    """Attention over the token row is counted as if the row were this rank's part of it."""
    length, over_row = batch.length or 0, tally.term._replace(over_row=True)
    if tally.packed_queries is not None:
        is_text = tally.rows == batch.tokens or batch.is_sequence_shard(tally.rows)
        if not (batch.tokens and is_text and batch.names_documents):
            raise Uncountable("its attention keeps to documents whose bounds are no argument of it")
        # Padding may have been taken out for the kernel. It counts, as in every other layer.
        return over_row, tally.flops * length * max(batch.tokens / tally.packed_queries, 1)
    keys = next((n for n in (length, length * batch.cp) if n and n in tally.keys), None)
    if keys is not None:
        return over_row, tally.flops * length / (1 if tally.is_per_key else keys)
    if tally.is_per_key:
        raise Uncountable("it is not known how far its fused attention kernel attends")
    return tally.term._replace(window=None), tally.flops


def _for_own_tokens(routed: Routed | None, batch: Batch) -> float:
    """Experts work on whatever other ranks send them, so a rank is charged for what it sends."""
    if routed is None:
        raise Uncountable("its experts work on other ranks' tokens, and their top-k was not found")
    rows = routed.rows * (batch.tp if batch.is_sequence_shard(routed.rows) else 1)
    return routed.flops * rows * (routed.shards or batch.tp)
