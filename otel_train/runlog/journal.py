"""Makes rows of a rank's records, and sends them to the log and its mirrors."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from otel_train import messages
from otel_train.faults import Faults
from otel_train.records import Facts, Record, ScalarRecord, Snapshot, StepRecord
from otel_train.runlog import lead, rows
from otel_train.runlog.console import Console
from otel_train.runlog.files import LogFile
from otel_train.runlog.outlet import MAX_ROWS, Outlet, Sink
from otel_train.runlog.rows import Row
from otel_train.runlog.tensorboard import TensorBoardMirror
from otel_train.runlog.wandb_mirror import WandbMirror
from otel_train.settings import Settings

SAMPLE_SECONDS = 5.0


class Journal:
    def __init__(
        self, settings: Settings, faults: Faults, close_first: Callable[[], object]
    ) -> None:
        """`close_first` puts the run's exit handler ahead of all others."""
        self._settings = settings
        self._faults = faults
        self._close_first = close_first
        # The script may change its directory.
        self._root = Path(settings.log_dir or "runs").absolute()
        # Python forgets the script's name as it ends.
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        self._source = Path(script).absolute().parent if script else Path.cwd()
        self._lock = threading.Lock()
        self._records: deque[tuple[StepRecord | ScalarRecord, float]] = deque(maxlen=50 * MAX_ROWS)
        self._outlets: list[Outlet] = []
        self._wandb: tuple[WandbMirror, Outlet] | None = None
        self._description: Row | None = None
        # The rows so far, until the first step shows whether this rank prints and mirrors.
        self._undecided: list[Row] | None = []
        self._sampled_at = -math.inf

    @property
    def cpu_seconds(self) -> float:
        return sum(outlet.cpu_seconds for outlet in self._outlets)

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            self._records.append((record, record.ended_at))
        elif isinstance(record, ScalarRecord) and record.values:
            self._records.append((record, record.logged_at))

    def publish(self, snapshot: Snapshot, facts: Facts, *, final: bool) -> None:
        # A file is opened by the first thing to write, once the rank that names it is known.
        if self._description is None and not (
            (self._records or final) and "rank" in snapshot.labels
        ):
            return
        with self._lock:
            batch = self._rows(snapshot, final)
            for outlet in self._outlets if batch else ():
                outlet.put(batch)
            if self._undecided is not None:
                self._undecided += batch[: MAX_ROWS - len(self._undecided)]
                first = next((row for row in batch if row["type"] == "step"), None)
                if first is not None or final:
                    self._choose_mirrors(
                        snapshot, facts, first is not None and first["loss"] is not None
                    )

    def _rows(self, snapshot: Snapshot, final: bool) -> list[Row]:
        now, clock = time.time(), time.perf_counter()
        batch, description = [], rows.description(snapshot)
        if self._description is None:
            batch.append(rows.run_row(snapshot, self._settings))
            if self._settings.log_dir is not None:
                path = self._folder(snapshot) / f"rank-{snapshot.labels['rank']}.jsonl"
                self._outlets.append(Outlet(LogFile(path, self._source), self._faults))
        elif description != self._description:
            batch.append(rows.info_row(snapshot, now))
        # A sample goes ahead of the steps, so that the first line has the memory.
        if self._description is None or (not final and clock - self._sampled_at >= SAMPLE_SECONDS):
            self._sampled_at = clock
            batch.append(rows.sample_row(snapshot, now, final=False))
        self._description = description
        for _ in range(len(self._records)):
            record, at = self._records.popleft()
            if isinstance(record, StepRecord):
                batch.append(rows.step_row(record, now - clock + at))
            else:
                batch.append(rows.scalars_row(record, now - clock + at))
        return [*batch, rows.sample_row(snapshot, now, final=True)] if final else batch

    def _folder(self, snapshot: Snapshot) -> Path:
        return self._root / rows.safe_name(snapshot.labels["run_id"])

    def _choose_mirrors(self, snapshot: Snapshot, facts: Facts, has_loss: bool) -> None:
        earlier, self._undecided, settings = self._undecided or [], None, self._settings
        every, each_rank = settings.log_every, settings.log_all_ranks
        if settings.console and not each_rank and (warning := lead.hidden_lead(facts, has_loss)):
            messages.warn(warning)
        if not (each_rank or lead.is_lead(facts, has_loss)):
            return

        def start(sink: Sink) -> Outlet:
            self._outlets.append(outlet := Outlet(sink, self._faults))
            outlet.put(earlier)
            return outlet

        if settings.console:
            start(Console(every))
        if settings.tensorboard:
            folder = self._folder(snapshot) / "tensorboard"
            rank = f"rank-{snapshot.labels['rank']}" * each_rank
            start(TensorBoardMirror(folder / rank, every))
        if settings.wandb is not False:
            arguments = {} if settings.wandb is True else settings.wandb
            mirror = WandbMirror(arguments, every, each_rank=each_rank, on_join=self._close_first)
            self._wandb = mirror, start(mirror)

    def leave_scripts_wandb_run(self) -> None:
        """The script is about to finish it, so it gets our last rows now."""
        if self._wandb is not None:
            mirror, outlet = self._wandb
            if not mirror.has_own_run:
                outlet.put([{"type": "end", "state": "finished"}])
                outlet.close()
                outlet.flush(time.monotonic())

    def close(self) -> None:
        began = time.monotonic()
        for outlet in self._outlets:
            outlet.close()
        for outlet in self._outlets:
            outlet.flush(began)
