"""What `serve` leaves behind for when its pod has gone: lines on stdout, and a last verdict."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path

from otel_train.cli import incident_lines
from otel_train.core import formats, rank_state
from otel_train.export.rank_files import RankProcess, RankReader
from otel_train.incidents import words
from otel_train.incidents.account import account_of
from otel_train.incidents.finding import numbers
from otel_train.incidents.live import live_runs

TERMINATION_LOG = "/dev/termination-log"
_MAX_MESSAGE_BYTES = 4096  # the kubelet keeps no more
_POLL_SECONDS = 1.0
_LAST_LINES_SECONDS = 3.0
_PROCESSES_KEPT = 256


class Chronicle:
    """It prints on a thread of its own, so a stdout that takes nothing holds up nothing else."""

    def __init__(self, directory: Path) -> None:
        self._ranks = RankReader(directory)
        # The directory forgets a rank two minutes after its end, and `serve` may last longer.
        self._kept: dict[str, RankProcess] = {}
        self._printed: dict[str, set[Hashable]] = {}
        self._is_in_a_line = False
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._ending.set()
        self.write_verdict()
        self._thread.join(_LAST_LINES_SECONDS)

    def write_verdict(self) -> None:
        """Only where the file exists, as in a Kubernetes container."""
        with contextlib.suppress(OSError), open(TERMINATION_LOG, "r+b") as file:
            message = "\n".join(map(formats.printable, self._verdicts())).encode()
            file.write(message[:_MAX_MESSAGE_BYTES].decode(errors="ignore").encode())
            file.truncate()

    def _verdicts(self) -> Iterator[str]:
        processes = (self._kept | self._read()).values()
        # By way of what /incidents gives, so that it shows nothing private.
        runs = live_runs([p.snapshot for p in processes], [rank_state.to_document(processes)])
        for run in sorted(runs, key=lambda run: -run.seen_at):
            seen = words.ranks(numbers(run.ranks))
            view = f", as seen from {seen} of {run.world_size:,}" if run.missing else ""
            yield f"{run.run_id}{view}: {account_of(run).verdict.sentence}"
        if not runs:
            yield "No rank has reported here."

    def _read(self) -> dict[str, RankProcess]:
        return {process.stem: process for process in self._ranks.processes()}

    def _follow(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._ending.wait(_POLL_SECONDS)
            with contextlib.suppress(OSError):  # what stdout did not take is tried again
                present = self._read()
                gone = [item for item in self._kept.items() if item[0] not in present]
                self._kept = dict(gone[-_PROCESSES_KEPT:]) | present
                self._printed = {stem: self._printed.get(stem, set()) for stem in self._kept}
                for stem, process in present.items():
                    for key, line in incident_lines.lines_of(process, self._printed[stem]):
                        self._print(line)
                        self._printed[stem].add(key)

    def _print(self, line: str) -> None:
        """Past Python's buffer, whose lock a blocked thread would hold at the exit."""
        data = b"\n" * self._is_in_a_line + line.encode() + b"\n"
        while data and sys.stdout is not None:
            data = data[os.write(sys.stdout.fileno(), data) :]
            self._is_in_a_line = bool(data)
