"""Finds products that a function mode cannot see, by the autograd nodes that they leave."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from otel_train.probe.compat import private

_PRODUCT = re.compile(r"\b(Mm|Bmm|Addmm|Baddbmm|Convolution|ScaledDotProduct\w+)Backward\d")
_SCRIPTED_PRODUCT = re.compile(r"aten::(matmul|\w*mm|linear|einsum|conv\w+|\w+_attention)\(")


class BlindSpots:
    """The autograd nodes made between two calls that the mode saw, on the counting thread."""

    def __init__(self) -> None:
        self._first = self._since = private.next_node_number()
        self._unseen: set[int] = set()

    def begin(self) -> None:
        self._since = private.next_node_number()

    def end(self) -> None:
        self._unseen.update(range(self._since, private.next_node_number()))

    def nodes_behind(self, outputs: Iterable[Tensor]) -> Iterator[Any]:
        """Of this forward's graph, and not of what led to its inputs."""
        waiting, seen = [output.grad_fn for output in outputs], set()
        while waiting:
            node = waiting.pop()
            if node is not None and node not in seen and private.node_number(node) >= self._first:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
                yield node

    def product_among(self, nodes: Iterable[Any]) -> str | None:
        names = " ".join({n.name() for n in nodes if private.node_number(n) in self._unseen})
        product = _PRODUCT.search(names)
        # Once warm, a scripted function leaves one node, which does not say whose it is.
        if product is None and "DifferentiableGraphBackward" in names:
            product = _SCRIPTED_PRODUCT.search(private.scripted_code())
        return product and product[1].lower()
