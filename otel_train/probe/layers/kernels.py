"""Reduces many tensors in few kernels and little memory. Nothing here writes to them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from otel_train.probe.compat import private

# The checksum's buffer is this many times smaller than the weights, and takes a kernel for each.
PASSES = 160
_INTEGERS = {1: torch.uint8, 2: torch.int16}
# torch's CPU kernel loses precision over more elements than this.
_CPU_ELEMENTS = 2**18


def flat(tensor: Tensor) -> Tensor:
    """A view of its elements as they lie in memory, as under channels_last."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def norms(tensors: list[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Vectors of 2-norms, each with the indices of their tensors. A tensor may have several."""
    groups: dict[tuple[torch.device, torch.dtype], list[tuple[int, Tensor]]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            is_long = tensor.is_cpu and tensor.numel() > _CPU_ELEMENTS
            pieces = tensor.split(_CPU_ELEMENTS) if is_long else (tensor,)
            groups[tensor.device, tensor.dtype] += [(index, piece) for piece in pieces]
    for (_, dtype), group in groups.items():
        wide = torch.promote_types(dtype, torch.float32)
        found = private.norm_of_each([piece for _, piece in group], wide)
        yield [index for index, _ in group], torch.stack(list(found)).float()


def checksums(tensors: list[Tensor]) -> Iterator[Tensor]:
    """Sums of the tensors' bits as integers, which wrap around. Any one flipped bit changes one."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            bits = tensor.view(_INTEGERS.get(tensor.element_size(), torch.int32))
            groups[bits.device, bits.dtype].append(bits)
    for (device, dtype), group in groups.items():
        length = 4 * -(-sum(bits.numel() for bits in group) // (4 * PASSES))
        sums = torch.zeros(length, dtype=dtype, device=device)
        for pieces in _passes(group, length):
            sizes = [piece.numel() for piece in pieces]
            private.add_to_each(sums[: sum(sizes)].split_with_sizes(sizes), pieces)
        # In their own dtype, since a wider sum would first copy them.
        yield sums.view(torch.int32).sum(dtype=torch.int32)


def _passes(tensors: list[Tensor], length: int) -> Iterator[list[Tensor]]:
    """The tensors laid end to end, and cut every `length` elements."""
    pieces, room = [], length
    for tensor in tensors:
        start, end = 0, tensor.numel()
        while start < end:
            size = min(room, end - start)
            pieces.append(tensor if size == end else tensor[start : start + size])
            start, room = start + size, room - size
            if not room:
                yield pieces
                pieces, room = [], length
    if pieces:
        yield pieces
