"""Prints the best fp32 matmul rate of one core of this CPU, in FLOP/s."""

from __future__ import annotations

import time

import torch


def matmul_rate(seconds: float = 0.5) -> float:
    torch.set_num_threads(1)
    best = 0.0
    for size in (256, 512, 1024):
        left, right, out = (torch.randn(size, size) for _ in range(3))
        deadline = time.perf_counter() + seconds / 3
        while (started := time.perf_counter()) < deadline:
            torch.mm(left, right, out=out)
            best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


if __name__ == "__main__":
    print(matmul_rate())
