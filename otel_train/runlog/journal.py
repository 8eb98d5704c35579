"""Makes rows of a rank's records, and sends them to the log and its mirrors."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from otel_train.core import messages
from otel_train.core.faults import Faults
from otel_train.core.incidents import Incident
from otel_train.core.layers import LayerRecord
from otel_train.core.plugins import declared_in
from otel_train.core.profile import Profile
from otel_train.core.records import Facts, Record, ScalarRecord, Snapshot, StepRecord
from otel_train.core.settings import Settings
from otel_train.runlog import environment, lead, rows
from otel_train.runlog.outlet import MAX_ROWS, Outlet
from otel_train.runlog.output import Output, OutputContext
from otel_train.runlog.rows import Row
from otel_train.runlog.sinks.files import LogFile

SAMPLE_SECONDS = 5.0
_CARRIED = ("scalars", "incident")
_Timed = tuple[StepRecord | ScalarRecord | LayerRecord, float]


class Journal:
    """Makes rows of a rank's records and incidents, and hands them to each output's thread."""

    @classmethod
    def if_wanted(
        cls, settings: Settings, faults: Faults, close_first: Callable[[], object]
    ) -> Journal | None:
        """`close_first` puts the run's exit handler ahead of all others."""
        outputs = [
            o for o in declared_in("otel_train.runlog.sinks", "OUTPUT") if o.is_wanted(settings)
        ]
        return cls(outputs, settings, faults, close_first) if outputs else None

    def __init__(
        self,
        outputs: list[Output],
        settings: Settings,
        faults: Faults,
        close_first: Callable[[], object],
    ) -> None:
        # The process is exiting with a status that is not known, so it may not have finished.
        self.awaits_status = False
        self._outputs = outputs
        self._settings = settings
        self._faults = faults
        self._close_first = close_first
        # The script may change its directory.
        self._root = Path(settings.log_dir or "runs").absolute()
        # Python forgets the script's name as it ends.
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        self._source = Path(script).absolute().parent if script else Path.cwd()
        self._command: Row = {}
        if settings.log_dir is not None:
            with faults.shield("export", "reading the script's arguments"):
                self._command = environment.command()
        self._configured: tuple[object, ...] | None = None  # as of the last `settings` row
        self._lock = threading.Lock()
        self._arrived: deque[_Timed] = deque(maxlen=50 * MAX_ROWS)
        self._records: deque[_Timed] = deque(maxlen=50 * MAX_ROWS)  # those that have been admitted
        self._outlets: list[Outlet] = []
        self._description: Row | None = None
        # The rows so far, until the first step shows whether this rank prints and mirrors.
        self._undecided: list[Row] | None = []
        self._carried: list[Row] = []  # from a log that was begun under another run id
        self._sampled_at = -math.inf
        self._incidents: deque[Incident] = deque(maxlen=MAX_ROWS)
        self._profile: Profile | None = None  # until the next sample takes it
        # The rank's file, once it has been opened.
        self.log_path: str | None = None

    @property
    def cpu_seconds(self) -> float:
        return sum(outlet.cpu_seconds for outlet in self._outlets)

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord | LayerRecord):
            self._arrived.append((record, record.ended_at))
        elif isinstance(record, ScalarRecord) and record.values:
            self._arrived.append((record, record.logged_at))

    def admit(self) -> None:
        """A snapshot covers the records so far. Later ones wait, as they may change the run id."""
        self._records += self._arrived
        self._arrived.clear()

    def add_incidents(self, incidents: Iterable[Incident], profile: Profile | None) -> None:
        self._incidents += incidents
        self._profile = profile or self._profile

    def publish(self, snapshot: Snapshot, facts: Facts, *, final: bool) -> None:
        # A file is opened by the first thing to write, once the rank that names it is known.
        if self._description is None and not (
            (self._records or self._incidents or final) and "rank" in snapshot.labels
        ):
            return
        with self._lock:
            if (
                self._description
                and self._description["labels"]["run_id"] != snapshot.labels["run_id"]
            ):
                self._start_anew()
            batch = self._rows(snapshot, facts, final)
            for outlet in self._outlets if batch else ():
                outlet.put(batch)
            if self._undecided is not None:
                self._undecided += batch[: MAX_ROWS - len(self._undecided)]
                first = next((row for row in batch if row["type"] == "step"), None)
                if first is not None or final:
                    self._choose_mirrors(
                        snapshot, facts, first is not None and first["loss"] is not None
                    )

    def _start_anew(self) -> None:
        """The first step has shown that the process resumes another run. Its rows move there."""
        self.close()
        for outlet in self._outlets:
            if isinstance(outlet.sink, LogFile):
                outlet.sink.take_back()
        self._carried = [row for row in self._undecided or () if row["type"] in _CARRIED]
        self._outlets, self._description, self._undecided = [], None, []
        self._configured = None

    def _rows(self, snapshot: Snapshot, facts: Facts, final: bool) -> list[Row]:
        now, clock = time.time(), time.perf_counter()
        batch, description = [], rows.description(snapshot)
        if self._description is None:
            batch.append(rows.run_row(snapshot, self._settings))
            self._open(snapshot, on_every_rank=True)
        elif description != self._description:
            batch.append(rows.info_row(snapshot, now))
        batch += self._settings_rows(facts, now)
        # A sample goes ahead of the steps, so that the first line has the memory.
        if self._description is None or (not final and clock - self._sampled_at >= SAMPLE_SECONDS):
            self._sampled_at = clock
            batch.append(self._sample(snapshot, now, final=False))
        self._description = description
        batch, self._carried = batch + self._carried, []
        for _ in range(len(self._records)):
            record, at = self._records.popleft()
            if isinstance(record, StepRecord):
                batch.append(rows.step_row(record, now - clock + at))
            elif isinstance(record, LayerRecord):
                batch.append(rows.layers_row(record, now - clock + at))
            else:
                batch.append(rows.scalars_row(record, now - clock + at))
        batch += [self._incidents.popleft().to_row(now) for _ in range(len(self._incidents))]
        return [*batch, self._sample(snapshot, now, final=True)] if final else batch

    def _settings_rows(self, facts: Facts, now: float) -> list[Row]:
        """One at first, and another whenever more has become known."""
        configured = facts.trainer_settings, facts.optimizer_settings, facts.on_accelerator
        if self._settings.log_dir is None or configured == self._configured:
            return []
        self._configured = configured
        known = {"trainer": facts.trainer_settings, "optimizers": list(facts.optimizer_settings)}
        with self._faults.shield("export", "reading the packages' versions"):
            known["versions"] = environment.versions(on_accelerator=facts.on_accelerator)
        return [rows.settings_row(self._command | {k: v for k, v in known.items() if v}, now)]

    def _sample(self, snapshot: Snapshot, now: float, *, final: bool) -> Row:
        row, profile = rows.sample_row(snapshot, now, final=final), self._profile
        if not final:
            self._profile = None
        elif self.awaits_status:
            row["awaits_status"] = True
        return row if profile is None else row | {"profile": profile.to_json()}

    def _open(self, snapshot: Snapshot, *, on_every_rank: bool) -> list[Outlet]:
        folder, rank = rows.safe_name(snapshot.labels["run_id"]), snapshot.labels["rank"]
        context = OutputContext(
            self._settings, rank, self._root / folder, self._source, self._close_first
        )
        due = [output for output in self._outputs if output.on_every_rank == on_every_rank]
        outlets = [Outlet(output.open(context), self._faults) for output in due]
        self._outlets += outlets
        for outlet in outlets:
            if isinstance(outlet.sink, LogFile):
                self.log_path = str(outlet.sink.path)
        return outlets

    def _choose_mirrors(self, snapshot: Snapshot, facts: Facts, has_loss: bool) -> None:
        earlier, self._undecided, settings = self._undecided or [], None, self._settings
        each_rank = settings.log_all_ranks
        if settings.console and not each_rank and (warning := lead.hidden_lead(facts, has_loss)):
            messages.warn(warning)
        if each_rank or lead.is_lead(facts, has_loss):
            for outlet in self._open(snapshot, on_every_rank=False):
                outlet.put(earlier)

    def end_borrowed_outputs(self) -> None:
        """The script is about to finish its own W&B run, so that gets our last rows now."""
        for outlet in self._outlets:
            if getattr(outlet.sink, "is_borrowed", False):
                outlet.put([{"type": "end", "state": "finished"}])
                outlet.close()
                outlet.flush(time.monotonic())

    def close(self) -> None:
        began = time.monotonic()
        for outlet in self._outlets:
            outlet.close()
        for outlet in self._outlets:
            outlet.flush(began)

    def revise(self, snapshot: Snapshot, incidents: Iterable[Incident]) -> None:
        """After `close`: another `end` row, for the sinks that can still take one."""
        sinks = [o.sink for o in self._outlets if getattr(o.sink, "takes_second_end", False)]
        self._outlets = [Outlet(sink, self._faults) for sink in sinks]
        now = time.time()
        last = [*(i.to_row(now) for i in incidents), self._sample(snapshot, now, final=True)]
        for outlet in self._outlets:
            outlet.put(last)
        self.close()
