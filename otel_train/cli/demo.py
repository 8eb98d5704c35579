"""Train a small transformer on CPU ranks and show its live metrics."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from statistics import fmean

from rich.console import Console

from otel_train.cli import CommandError, account_view, endpoints, positive
from otel_train.core import formats
from otel_train.core.records import Snapshot
from otel_train.core.settings import ExportSettings, read_export_settings
from otel_train.core.versions import release
from otel_train.export import lease
from otel_train.export.node import directory_for
from otel_train.incidents.account import account_of

_REFRESH_SECONDS = 2.0
_FAULTS = {
    "straggler": "take about twice as long over each step",
    "hang": "hang in a forward, until you press Ctrl-C",
    "crash": "raise an exception",
    "slow-step": "take far longer over one step",
    "spike": "compute one loss that is ten times too large",
    "nan": "compute a loss that is NaN",
    "oom": "run out of memory",
    "slow-data": "wait for its data",
}
_ROW = "{:>12}  {:>8}  {:>9}  {:>8}  {:>6}  {:>9}"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dp", type=positive, default=2, help="data-parallel ranks (2)")
    parser.add_argument("--pp", type=positive, default=1, help="pipeline stages (1)")
    parser.add_argument(
        "--tp", type=positive, choices=(1, 2, 4, 8), default=1, help="tensor-parallel ranks (1)"
    )
    parser.add_argument("--fault", choices=_FAULTS, help="stage a failure on the last rank")
    parser.add_argument("--steps", type=positive, default=500, help="steps to train for (500)")


def main(arguments: argparse.Namespace) -> int:
    if arguments.pp * arguments.tp > 1 and release(metadata.version("torch")) < (2, 6):
        raise CommandError("--pp and --tp need torch 2.6 or newer")
    # The demo reads its numbers back from the endpoint, so there has to be one.
    os.environ.pop("OTEL_SDK_DISABLED", None)
    settings = read_export_settings()
    settings = replace(settings, exporters=tuple(sorted({"prometheus", *settings.exporters})))
    os.environ["OTEL_METRICS_EXPORTER"] = ",".join(settings.exporters)
    run_id = os.environ.setdefault("OTEL_TRAIN_RUN_ID", f"demo-{os.urandom(4).hex()}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    size = arguments.dp * arguments.pp * arguments.tp
    try:
        peak = _measure_peak()
        _say(
            f"One core of this CPU multiplies matrices at {formats.scaled(peak, 'FLOP/s')}, "
            "as measured just now.\nThe demo passes that as peak_flops: MFU is relative to it.\n"
            f"Training a small transformer on {size} CPU ranks. Ctrl-C stops it."
        )
        if arguments.fault:
            _say(f"Rank {size - 1} is going to {_FAULTS[arguments.fault]}.")
        with _job(arguments, size, peak) as processes:
            try:
                url = _follow(processes, settings, run_id)
            except KeyboardInterrupt:
                if arguments.fault:  # before the ranks are stopped, while the fault still shows
                    _say_why(settings, run_id)
                raise
            failed = [rank for rank, process in enumerate(processes) if process.returncode]
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    if failed and arguments.fault not in ("oom", "crash"):
        raise CommandError(f"rank {failed[0]} ended with an error")
    if url is None:
        raise CommandError("the ranks' endpoint could not be read")
    if arguments.fault:
        _say_why(settings, run_id)
    _say(f"\nDone. The endpoint answers for two more minutes: curl {url}")
    return 0


def _say(text: str) -> None:
    print(text, flush=True)


def _read(
    settings: ExportSettings, run_id: str, before: Sequence[endpoints.Runs] = ()
) -> tuple[str, endpoints.Runs]:
    """The endpoint's URL, and the demo's run if it shows that."""
    port = lease.published_port(directory_for(settings))
    url = lease.url(settings.host, port or 0, local=True)
    runs = endpoints.read([url], before)[0] if port else []
    return url, [run for run in runs if run.run_id == run_id]


def _say_why(settings: ExportSettings, run_id: str) -> None:
    for run in _read(settings, run_id)[1]:
        _say("\n$ otel-train why")
        account_view.show(account_of(run), Console(highlight=False))


def _measure_peak() -> float:
    command = [sys.executable, "-m", "otel_train.demo.peak"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise CommandError(f"torch does not run here:\n{result.stderr.strip()}")
    return float(result.stdout.split()[-1])


@contextlib.contextmanager
def _job(
    arguments: argparse.Namespace, world_size: int, peak: float
) -> Iterator[list[subprocess.Popen[bytes]]]:
    processes: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as scratch:
        plan = {name: getattr(arguments, name) for name in ("dp", "pp", "tp", "steps", "fault")}
        plan |= {"peak_flops": peak, "store": f"{scratch}/store"}
        try:
            for rank in range(world_size):
                variables = {
                    "RANK": str(rank),
                    "LOCAL_RANK": str(rank),
                    "WORLD_SIZE": str(world_size),
                    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
                    # torch warns at import if NumPy is missing, which the demo does not need.
                    "PYTHONWARNINGS": "ignore",
                }
                command = [sys.executable, "-m", "otel_train.demo.rank", json.dumps(plan)]
                # A group of their own: Ctrl-C is ours to pass on, without a traceback from each.
                processes.append(
                    subprocess.Popen(
                        command,
                        env=os.environ | variables,
                        stdin=subprocess.PIPE,
                        start_new_session=True,
                    )
                )
            yield processes
        finally:
            for process in processes:
                process.terminate()
            for process in processes:
                process.wait()


def _follow(
    processes: list[subprocess.Popen[bytes]], settings: ExportSettings, run_id: str
) -> str | None:
    """Print the run's progress until it ends. Gives the endpoint's URL, if it could be read."""
    url, ended = None, False
    said: object = None
    history: deque[endpoints.Runs] = deque(maxlen=30)
    while not ended:
        deadline = time.monotonic() + _REFRESH_SECONDS
        while not (ended := _ended(processes)) and time.monotonic() < deadline:
            time.sleep(0.1)
        address, runs = _read(settings, run_id, history)
        snapshots = [rank.snapshot for run in runs for rank in run.ranks]
        if not (snapshots and ended) and not any(snapshot.steps for snapshot in snapshots):
            continue
        if url is None:
            url = address
            _say(f"\nEndpoint: {url}\nEvery number below is read back from it.")
            _say(f"For a table of the ranks, run: otel-train top {url}\n")
            _say(_ROW.format("step", "loss", "tokens/s", "FLOP/s", "MFU", "tokens"))
        _say(_row(snapshots))
        verdict = account_of(runs[0]).verdict
        history.append(runs)
        # Only when it says something new, and not each time that its figures move.
        news = verdict.ranks, re.sub(r"[\d.]+ ?(%|ms|s|min)?", "", verdict.sentence)
        if verdict.ranks and news != said:
            _say(formats.printable(verdict.sentence))
        said = news
    return url


def _ended(processes: list[subprocess.Popen[bytes]]) -> bool:
    codes = [process.poll() for process in processes]
    return None not in codes or any(codes)


def _row(snapshots: list[Snapshot]) -> str:
    def each(field: str) -> list[float]:
        return [value for s in snapshots if (value := getattr(s, field)) is not None]

    def total(field: str) -> float | None:
        return sum(each(field)) if len(each(field)) == len(snapshots) else None

    def mean(field: str) -> float | None:
        return fmean(each(field)) if each(field) else None

    step, target = (min(each(name), default=None) for name in ("global_step", "target_steps"))
    return _ROW.format(
        f"{formats.whole(step)}/{formats.whole(target)}",
        formats.loss(mean("loss")),
        formats.whole(total("tokens_per_second")),
        formats.scaled(total("flops_per_second")),
        formats.percent(mean("mfu")),
        formats.whole(total("tokens")),
    )
