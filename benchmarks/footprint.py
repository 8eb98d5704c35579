"""CPU time, set-up time and memory: python -m benchmarks.footprint [cpu|setup|memory|endpoint]"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from tests.support import fleet
from tests.support.processes import eventually, fresh_node, get


def _megabytes(kind: str, pid: int | str = "self") -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"\n{kind}:")[2].split()[0]) * 1024 / 1e6


def _in_workers(function: Callable[[bool], Any]) -> list[Any]:
    """Its result without us and with us, from two processes that run side by side."""
    with fresh_node() as node:
        command = ("-m", "benchmarks.footprint", "worker", function.__name__)
        workers = [node.python(*command, flag, **node.variables) for flag in ("", "instrumented")]
        while workers[1].poll() is None:
            time.sleep(1)
            eventually(lambda: workers[1].poll() is not None or get(node.url))
        return [json.loads(worker.finish(seconds=900).out) for worker in workers]


def _paced(instrumented: bool) -> list[float]:
    """The share of a core that the process and its other threads use, once the window is full."""
    from benchmarks import loops

    model, step = loops.bare()
    if instrumented:
        loops.ours(model, step)
    for steps in (1250, 600):
        began = time.perf_counter(), time.process_time(), time.thread_time()
        for _ in range(steps):
            step()
            time.sleep(0.1)
    seconds, process, thread = (
        now - then
        for now, then in zip(
            (time.perf_counter(), time.process_time(), time.thread_time()), began, strict=True
        )
    )
    return [thread / seconds, (process - thread) / seconds]


def cpu() -> None:
    bare, ours = _in_workers(_paced)
    training, others = (a - b for a, b in zip(ours, bare, strict=True))
    print(f"At 10 steps/s, scraped every second: {training + others:.2%} of a core (target 0.25%)")
    print(
        f"  training thread {training:.2%}, ours {others:.2%}; the bare loop takes {sum(bare):.2%}"
    )


def _long(instrumented: bool) -> list[float]:
    from benchmarks import loops

    model, step = loops.bare()
    step()
    # Not all that is resident: the kernel takes back the pages of torch's libraries as it likes.
    sizes = [_megabytes("RssAnon")]
    if instrumented:
        loops.ours(model, step)
    for steps in (100_000, 900_000):
        for _ in range(steps):
            step()
        sizes.append(_megabytes("RssAnon"))
    return [size - sizes[0] for size in sizes[1:]]


def memory() -> None:
    bare, ours = _in_workers(_long)
    early, late = (a - b for a, b in zip(ours, bare, strict=True))
    print(f"Memory added: {early:.1f} MB at 100,000 steps, {late:.1f} MB at 1,000,000 (target 20)")


def _first_step(instrumented: bool) -> list[float]:
    import torch
    import transformers

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    times = []
    # A small model goes first, to pay for what torch imports on its first meta step.
    for layers in (1, 80):
        config = transformers.LlamaConfig.from_dict({**sizes, **heads, "num_hidden_layers": layers})
        with torch.device("meta"):
            model: Any = transformers.LlamaForCausalLM(config)
            ids = torch.zeros(1, 8192, dtype=torch.long)
        optimizer = torch.optim.SGD(model.parameters())
        began = time.thread_time()
        if instrumented and layers > 1:
            import otel_train

            run = otel_train.instrument(model)
        times = [time.thread_time() - began]
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        times.append(time.thread_time() - began)
    assert not instrumented or run.snapshot().token_flops
    return times


def setup() -> None:
    rounds = [_in_workers(_first_step) for _ in range(3)]
    added = [ours[1] - bare[1] for bare, ours in rounds]
    call, bare_step = median(r[1][0] for r in rounds), median(r[0][1] for r in rounds)
    spread = f"{min(added):.2f} to {max(added):.2f}"
    print(
        f"Llama 70B, instrument and first step: {median(added):.2f} s more ({spread}; target 0.5)"
    )
    print(f"  import and call {call:.2f} s; the bare step takes {bare_step:.2f} s")


def endpoint() -> None:
    from otel_train.core.faults import Faults
    from otel_train.core.settings import Signals, read_export_settings
    from otel_train.export.node import NodeExport

    with fresh_node() as node:
        os.environ.update(node.variables)
        settings = read_export_settings()
        job = fleet.job(8, time.time(), 8)
        ranks = [(rank, NodeExport(settings, Signals(), Faults())) for rank in job]
        times = []
        for _ in range(600):
            time.sleep(0.02)
            for rank, export in ranks:
                rank.advance(now := time.time() + 10)
                export.publish(rank.snapshot(now))
            began = time.perf_counter()
            series = get(node.url).count("\ntrain_")
            times.append((time.perf_counter() - began) * 1e3)
        size = _megabytes("VmRSS", node.endpoint_pid())
    middle, high = (quantiles(times[1:], n=100)[place] for place in (49, 98))
    print(f"Endpoint with 8 ranks and {series} series: {size:.0f} MB (target 80)")
    print(f"  a scrape takes {middle:.0f} ms, and 99% take under {high:.0f} ms (target 25)")


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        print(json.dumps(globals()[sys.argv[2]](bool(sys.argv[3]))))
    else:
        for measure in (cpu, setup, memory, endpoint):
            if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure()
