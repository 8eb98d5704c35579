"""What incidents cost, and how fast `why` is: python -m benchmarks.incidents [cost] [why]"""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from otel_train.core import stacks
from otel_train.core.evidence import Collective, Stall
from otel_train.core.incidents import Incident
from otel_train.core.records import StepRecord
from otel_train.core.settings import Settings
from otel_train.export.watchdog import Watchdog
from otel_train.incidents.watch import IncidentWatch
from otel_train.runlog import rows
from otel_train.runtime.incidents import IncidentReporter
from tests.support import fleet
from tests.support.processes import fresh_node

RANKS, STEPS, CULPRIT = 1024, 1000, 37
_SPENT: Counter[str] = Counter()  # in ns, by thread


def _timed(owner: type, name: str, thread: str) -> None:
    method = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        began = time.thread_time_ns()
        try:
            return method(*args, **kwargs)
        finally:
            _SPENT[thread] += time.thread_time_ns() - began

    setattr(owner, name, timed)


def _thread_seconds(step: Callable[[], object]) -> float:
    began = time.thread_time()
    for _ in range(3000):
        step()
    return time.thread_time() - began


def cost() -> None:
    from benchmarks import loops
    from otel_train import current
    from otel_train.export.rank_files import live_ranks
    from otel_train.incidents.sampler import Sampler

    for name in ("check", "values"):
        _timed(IncidentWatch, name, "background")
    _timed(IncidentReporter, "publish", "background")
    _timed(Watchdog, "poll", "endpoint")
    with fresh_node() as node:
        os.environ.update(node.variables)
        model, step = loops.bare()
        loops.ours(model, step)
        run: Any = current()
        sampler, directory = run._monitor._incidents._sampler, run._monitor._node.file.path.parent
        watchdog, names = Watchdog(directory), live_ranks(directory)
        for steps in (600, 900):
            _SPENT.clear()
            began, sampled = time.perf_counter(), sampler.cpu_seconds
            for number in range(steps):
                step()
                time.sleep(0.1)
                if number % 2:  # as often as the endpoint does
                    watchdog.poll(names, names)
        seconds = time.perf_counter() - began
        shares = {name: spent / 1e9 / seconds for name, spent in _SPENT.items()}
        endpoint = shares.pop("endpoint")
        shares["sampler"] = (sampler.cpu_seconds - sampled) / seconds
        assert not any(run.snapshot().incidents[kind] for kind in ("stall", "loss_spike"))
        print(f"In the rank, at 10 steps/s: {sum(shares.values()):.3%} of a core (target 0.05%)")
        print("  " + ", ".join(f"{name} {share:.3%}" for name, share in shares.items()))
        print(f"In the node's endpoint process: {endpoint:.3%} of a core")

        # Only the sampler touches the training thread, by taking the GIL and reading its frames.
        sampler.stop()
        ratios = []
        for _ in range(20):
            without = _thread_seconds(step)
            sampler = Sampler(lambda: run._session.probe.recorder.training_thread, run._faults)
            sampler.start()
            ratios.append(_thread_seconds(step) / without)
            sampler.stop()
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"The training thread's time with the sampler over without: {median(ratios):.3f}")
        print(f"  the median of 20 pairs of rounds, from {spread}")
        run.close()


def _stall(rank: int, at: float) -> Incident:
    is_culprit = rank == CULPRIT
    stack = [stacks.frame_at("/job/train.py", line, "main") for line in range(1, 30)]
    stack.append(stacks.frame_at("/job/data.py", 88, "read_shard" if is_culprit else "backward"))
    wait = Collective(operation="all_reduce", group="0", sequence=2105, is_p2p=False, sizes=[])
    evidence = Stall(
        phase="data" if is_culprit else "backward",
        waits_for_ranks=not is_culprit,
        stack=stack,
        collectives=[] if is_culprit else [wait],
    )
    return Incident("stall", STEPS, "No step has ended.", at, evidence, stack[-1], id="1", pid=1)


def _write_logs(folder: Path) -> None:
    """Steps of 2 s with a sample after every third, and then a hang of four minutes."""

    def text(own: list[rows.Row]) -> str:
        return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in own)

    started, body = 1.79e9, []
    snapshot = fleet.Rank(0, RANKS, started, "gpu-0", pp=1).snapshot(started)
    phases = {"data": 0.02, "forward": 0.6, "backward": 1.2, "optimizer": 0.17, "other": 0.01}
    figures: dict[str, Any] = {"loss": 2.3456789, "grad_norm": 0.98765, "tokens": 16384.0}
    figures |= {"learning_rates": {"0": 3e-4}, "samples": 2.0, "flops": 7.8e14, "peak_flops": 9e14}
    for step in range(1, STEPS + 121):
        now = started + 2 * step
        if step <= STEPS:
            body.append(rows.step_row(StepRecord(step, step, now, 2, phases, 1.9, **figures), now))
        if step % 3 == 0:
            body.append(
                rows.sample_row(replace(snapshot, global_step=min(step, STEPS)), now, final=False)
            )
    before, after = text(body[:-38]), text(body[-38:])
    for rank in range(RANKS):
        snapshot = fleet.Rank(rank, RANKS, started, f"gpu-{rank // 8}", pp=1).snapshot(started)
        stall = _stall(rank, started + 2 * STEPS).to_row(started + 2 * STEPS + 10)
        opening = rows.run_row(snapshot, Settings())
        (folder / f"rank-{rank}.jsonl").write_text(text([opening]) + before + text([stall]) + after)


def why() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _write_logs(Path(scratch))
        size = sum(path.stat().st_size for path in Path(scratch).iterdir())
        began = time.perf_counter()
        command = [sys.executable, "-m", "otel_train", "why", scratch]
        answer = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        seconds, usage = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert f"Rank {CULPRIT} on gpu-4 was in `read_shard`" in answer, answer
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{RANKS:,} logs of {STEPS:,} steps, {size / 1e6:.0f} MB: {answer.splitlines()[1]}")
    print(
        f"  {seconds:.1f} s (target 5), of which CPU time {usage.ru_utime + usage.ru_stime:.1f} s"
    )
    print(f"  {peak / 1e6:.0f} MB (target 300)")


if __name__ == "__main__":
    for measure in (why, cost):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            measure()
