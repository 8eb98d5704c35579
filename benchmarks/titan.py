"""The host time that we add to a step of the real torchtitan: python -m benchmarks.titan [STEPS]

Run it with tests/cuda/standin/run and the Python of .venv-trainers, which scripts/test-trainers
makes. Two ranks take the same steps at the same time, and only one is instrumented. Halfway they
change places, which cancels whatever else differs between them.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import otel_train
from tests.jobs.harness import on_autograds_thread
from tests.support.processes import fresh_node
from tests.trainers.titan_cases import Case, run_cases

# By then the first checks of the FLOPs are over. The next comes at the 128th step.
WARM_UP = 35


def take_turns(trainer: Any) -> None:
    """In a rank: note the CPU time of the training thread and autograd's in each step."""
    rank, steps = int(os.environ["RANK"]), trainer.config.training.steps
    own_step = trainer.train_step
    autograd = time.pthread_getcpuclockid(on_autograds_thread(threading.get_ident))
    seconds: list[float] = []

    def step(*args: Any) -> None:
        half, into_half = divmod(len(seconds), steps // 2)
        if not into_half and half == rank:
            otel_train.instrument(trainer.engine.model_parts)
        elif not into_half and (run := otel_train.current()) is not None:
            run.close()
        began = time.thread_time() + time.clock_gettime(autograd)
        own_step(*args)
        seconds.append(time.thread_time() + time.clock_gettime(autograd) - began)
        if len(seconds) == steps:
            Path(f"{rank}.seconds").write_text(json.dumps(seconds))
            otel_train.instrument(trainer.engine.model_parts)  # the rig reads each rank's run

    trainer.train_step = step


def main(steps: int = 90) -> None:
    half = WARM_UP + steps
    case = Case(dp=2, layers=None, steps=2 * half, graphs=False)
    with fresh_node() as node:
        guide = "import benchmarks.titan; benchmarks.titan.take_turns(trainer)"
        ranks = run_cases(node, {"titan": case}, on_cpu=False, guide=guide)["titan"]
        first, second = (
            json.loads((rank.folder / f"{number}.seconds").read_text())
            for number, rank in enumerate(ranks)
        )
    turns = [(first[WARM_UP:half], second[WARM_UP:half]), (second[-steps:], first[-steps:])]
    added = [[a - b for a, b in zip(ours, bare, strict=True)] for ours, bare in turns]
    mean = fmean(map(fmean, added))
    error = (sum(stdev(turn) ** 2 for turn in added) / steps) ** 0.5 / 2
    bare = fmean(fmean(bare) for _, bare in turns)
    print(f"Added to a step of {bare * 1e3:.0f} ms: {mean * 1e3:.2f} ± {error * 1e3:.2f} ms")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
