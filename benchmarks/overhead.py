"""What each monitor adds to a near-empty step: python -m benchmarks.overhead [ROUNDS]

Monitors patch torch, so each has a process. They take turns, and only one runs at a time.
"""

from __future__ import annotations

import importlib.util
import random
import sys
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from tests.support.ports import free_port
from tests.support.processes import fresh_node

STEPS, DEEP_STEPS = 200, 40
WORKER = Path(__file__).with_name("loops.py")
# Each name's monitor and layers.
VARIANTS = {
    "bare loop": ("bare", 1),
    "otel-train": ("ours", 1),
    "otel-train, all detailed": ("ours_detailed", 1),
    "hooks that do nothing": ("empty_hooks", 1),
    "seven instruments by hand": ("by_hand", 1),
    "Lightning's Throughput": ("lightning", 1),
    "traceml-ai": ("traceml", 1),
    "bare loop, 50 layers": ("bare", 50),
    "otel-train, 50 layers": ("ours", 50),
}


def start(node: Any, listener: Listener, monitor: str, layers: int) -> Connection:
    arguments = [listener.address, monitor, layers]
    if monitor == "traceml":
        ports = [f"--master-port={free_port()}", f"--aggregator-port={free_port()}"]
        command = [Path(sys.executable).with_name("traceml"), "run", WORKER, *ports, "--args"]
        node.start(*command, *arguments, cwd=node.directory)
    else:
        node.python("-m", "benchmarks.loops", *arguments, **node.variables)
    return listener.accept()


def main(rounds: int = 150) -> None:
    if importlib.util.find_spec("traceml_ai") is None:
        print("traceml-ai is left out: pip install traceml-ai==0.5.0")
        del VARIANTS["traceml-ai"]
    with fresh_node() as node, Listener(str(node.directory / "control")) as listener:
        workers = {name: start(node, listener, *variant) for name, variant in VARIANTS.items()}

        def run(name: str, steps: int) -> tuple[float, float]:
            workers[name].send(steps)
            answer: tuple[float, float] = workers[name].recv()
            return answer

        steps = {
            name: STEPS if layers == 1 else DEEP_STEPS for name, (_, layers) in VARIANTS.items()
        }
        began = {name: run(name, 25 * steps[name])[1] for name in workers}
        times: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(rounds):
            for name in random.sample(list(workers), len(workers)):
                times[name].append(run(name, steps[name])[0] * 1e6)
        totals = {
            name: (run(name, 1)[1] - began[name]) / rounds / steps[name] * 1e6 for name in workers
        }
        for worker in workers.values():
            worker.send(0)
    bare_of = {layers: name for name, (monitor, layers) in VARIANTS.items() if monitor == "bare"}
    bare = {
        name: bare_of[layers] for name, (monitor, layers) in VARIANTS.items() if monitor != "bare"
    }
    added = {
        name: [a - b for a, b in zip(times[name], times[bare[name]], strict=True)] for name in bare
    }
    # Means, since a median would leave out the work that only some steps do.
    lightning = fmean(added["Lightning's Throughput"])
    shallow, deep = (fmean(times[name]) for name in bare_of.values())
    print(f"The bare steps take {shallow:.0f} and {deep:.0f} µs. Added to them, in µs of CPU time:")
    print(f"{'':28}{'training thread':>16}{'error':>7}{'of Lightning':>14}{'all threads':>13}")
    for name, values in added.items():
        mean, error = fmean(values), stdev(values) / rounds**0.5
        whole = totals[name] - totals[bare[name]]
        print(f"{name:28}{mean:16.0f}{error:7.0f}{mean / lightning:14.2f}{whole:13.0f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
