"""Our cost on a real card, and whether our figures are right: python -m benchmarks.card [JOB...]

Four processes hold the same model, and take turns on the card. One is instrumented. Two are bare,
which shows how far two processes differ anyway. The last runs torch's profiler, which would slow
any later steps.
"""

from __future__ import annotations

import random
import sys
from multiprocessing.connection import Connection, Listener
from statistics import fmean, stdev
from typing import Any

import torch

from benchmarks.card_jobs import JOBS
from tests.support.processes import fresh_node

WORKERS, ROUNDS, TURN_SECONDS, STRETCH_SECONDS = 4, 12, 0.4, 4.0


def ask(worker: Connection, *request: object) -> Any:
    worker.send(request)
    return worker.recv()


def slowdown(times: list[float], bare: list[float]) -> str:
    added = [100 * (one - other) / fmean(bare) for one, other in zip(times, bare, strict=True)]
    return f"{fmean(added):+.2f}% ± {stdev(added) / len(added) ** 0.5:.2f}"


def measure(name: str, workers: list[Connection]) -> str:
    bare, other, ours, profiled = workers
    for worker in workers:
        worker.send(("begin", name, worker is ours))
    for worker in workers:
        worker.recv()
    seconds = ask(bare, "train", 5)
    found = ask(ours, "figures", round(STRETCH_SECONDS / seconds))
    idle = 1 - ask(profiled, "kernel_seconds", 5) / found["seconds"]
    times: dict[Connection, list[float]] = {bare: [], other: [], ours: []}
    for _ in range(ROUNDS):
        for worker in random.sample(list(times), len(times)):
            times[worker].append(ask(worker, "train", round(TURN_SECONDS / seconds)))
    plain, control, instrumented = times.values()
    return (
        f"{name:16}{1e3 * fmean(plain):9.2f}{slowdown(instrumented, plain):>17}"
        f"{slowdown(control, plain):>17}{found['time']:8.3f}{found['flops']:8.3f}"
        f"{found['mfu']:8.1%}{found['starved']:9.1%}{idle:8.1%}{found['errors']:8}"
    )


def main(names: list[str]) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    heads = f"{'step, ms':>9}{'with us':>17}{'bare again':>17}{'time':>8}{'FLOPs':>8}"
    print(f"{'':16}{heads}{'MFU':>8}{'starved':>9}{'idle':>8}{'errors':>8}")
    with (
        fresh_node() as node,
        Listener(str(node.directory / "control"), backlog=WORKERS) as listener,
    ):
        for _ in range(WORKERS):
            node.python("-m", "benchmarks.card_jobs", listener.address, **node.variables)
        workers = [listener.accept() for _ in range(WORKERS)]
        for name in names:
            print(measure(name, workers), flush=True)
            for worker in workers:
                ask(worker, "end")


if __name__ == "__main__":
    main(sys.argv[1:] or list(JOBS))
