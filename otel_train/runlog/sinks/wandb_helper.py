"""A W&B run of our own, in a process of its own.

Inside the rank, W&B would patch its streams and exit handlers, hold up its exit for as long as the
server is away, and lose an offline run's buffered rows to a kill.
"""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otel_train.core import messages
from otel_train.runlog.downsample import Reading
from otel_train.runlog.rows import Row
from otel_train.runlog.sinks.wandb import OwnRun
from otel_train.runlog.sinks.wandb_resume import resume

# How long the helper may go on uploading once the rank has gone.
ORPHAN_SECONDS = 120.0

_BOOTSTRAP = """\
import json, signal, sys
signal.pthread_sigmask(signal.SIG_SETMASK, ())
sys.path[:] = json.loads(sys.argv[1])
from otel_train.runlog.sinks.wandb_helper import main
main(int(sys.argv[2]), float(sys.argv[3]))
"""


class HelperRun:
    def __init__(self, opening: Row, arguments: Mapping[str, Any], name: str | None) -> None:
        """With a `name`, it goes on in the run that was last opened under that name."""
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
        settings = [json.dumps(paths), str(os.getpid()), str(ORPHAN_SECONDS)]
        variables = {
            k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "WANDB_SERVICE")
        }
        if sys.argv and os.path.isfile(sys.argv[0]):
            variables.setdefault("WANDB_PROGRAM", sys.argv[0])
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *settings],
            env={**variables, "WANDB_CONSOLE": "off"},
            bufsize=0,  # a forked worker would write a buffer out again
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._send((opening, dict(arguments), name))
        messages.announce(f"mirroring to W&B at {self._answer()}")

    def write(self, readings: list[Reading]) -> None:
        if readings:
            self._send(readings)

    def finish(self, state: str) -> None:
        self._send(state)
        self._answer()
        self._process.communicate()

    def _send(self, message: object) -> None:
        assert self._process.stdin is not None
        data = pickle.dumps(message)
        try:
            while data:
                data = data[self._process.stdin.write(data) :]
        except BrokenPipeError:
            self._answer()

    def _answer(self) -> str:
        assert self._process.stdout is not None
        succeeded, text = json.loads(self._process.stdout.readline() or '[0, "its process ended"]')
        if not succeeded:
            raise RuntimeError(text)
        return str(text)


def _leave_after(rank: int, seconds: float) -> None:
    while os.getppid() == rank:
        time.sleep(0.5)
    time.sleep(seconds)
    os._exit(1)


def main(rank: int, orphan_seconds: float) -> None:
    threading.Thread(target=_leave_after, args=(rank, orphan_seconds), daemon=True).start()
    # Only our answers go to the rank, whatever W&B prints.
    answers = os.dup(1)
    os.dup2(2, 1)

    def answer(succeeded: bool, text: str) -> None:
        try:
            os.write(answers, json.dumps([succeeded, text]).encode() + b"\n")
        except BrokenPipeError:
            return

    def receive() -> Any:
        try:
            return pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return "lost"

    try:
        opening, arguments, name = receive()
        run = OwnRun(opening, arguments) if name is None else resume(name, opening, arguments)
        answer(True, run.place)
        while not isinstance(message := receive(), str):
            run.write(message)
        run.finish(message)
        answer(True, "")
    except Exception as error:
        answer(False, messages.describe(error))
