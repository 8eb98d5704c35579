"""Tells, as a forward runs, which products are one tensor-parallel rank's part of a layer."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor, nn

from otel_train.probe.analysis import structure
from otel_train.probe.compat import private, sharding


class Cut(NamedTuple):
    """How a matrix is split."""

    parts: int | None  # None if it is the tensor-parallel size
    by_output: bool = False


WHOLE = Cut(1)


class Shards:
    """Tells how each product's weight is split, on the thread whose call is counted."""

    def __init__(self, model: nn.Module, *, live: bool) -> None:
        # Attention and other work with no weight is split if the last product's output was.
        self.heads_are_local = False
        # Some weight has said how it is split. If none does, a split by hand cannot be seen.
        self.are_declared = False
        self._stored = sharding.stored_matrices(model) if live else {}

    def cut_of(self, weight: Tensor, sources: Collection[int], owner: nn.Module | None) -> Cut:
        """`sources` are the ids of the parameters that the weight was made from."""
        if owner is None or hasattr(weight, "placements"):
            return WHOLE
        # torchtitan stores DTensors, and computes with their plain local parts.
        for name, local in private.parameter_table(owner).items():
            whole = self._stored.get((id(owner), name))
            if whole is not None and id(local) in sources:
                parts = round(whole.size(-2) * whole.size(-1) / (local.size(-2) * local.size(-1)))
                if parts > 1 or not structure.is_local_shard(local, owner):
                    return Cut(parts, whole.size(-1) == local.size(-1))
        # Megatron hands its linear Function the parameter, and multiplies by a view of it.
        if not structure.is_local_shard(private.base_of(weight), owner):
            return WHOLE
        group = vars(owner).get("tp_group")
        return Cut(None if group is None else group.size(), "Row" not in type(owner).__name__)

    def see_product(self, cut: Cut, output: Tensor) -> None:
        if placements := getattr(output, "placements", ()):
            self.are_declared = True
            if any(getattr(p, "dim", None) in (-1, output.dim() - 1) for p in placements):
                self.heads_are_local = True
            elif any(p.is_partial() for p in placements):
                self.heads_are_local = False
        elif cut.parts != 1:
            self.are_declared, self.heads_are_local = True, cut.by_output
