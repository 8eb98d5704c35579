"""Gives a run its id. docs/runs.md has the rules."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from otel_train.core import launch, messages
from otel_train.core.config import config_digest
from otel_train.core.facts import FactSheet
from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.settings import Settings
from otel_train.core.threads import Errands
from otel_train.export import directory
from otel_train.runlog import starts
from otel_train.runlog.starts import Start

# The record may lie on a network's disk that hangs.
_DISK_SECONDS = 1.0
_KEEP_SECONDS = 30 * 24 * 3600.0

_default_ids_used = 0


class _Known(NamedTuple):
    """What the record of starts has said of this job."""

    own: Start
    earlier: list[Start]


class RunIdentity:
    """Any thread may use it.

    Whether the process resumes is known only at its first step, so a default id may change until
    then. From then on it stays.
    """

    def __init__(self, settings: Settings, facts: FactSheet) -> None:
        global _default_ids_used
        self._settings = settings
        self._facts = facts
        # A process's later runs are no restarts of its first, so they get ids of their own.
        _default_ids_used += settings.run_id is None
        self._suffix = f"-{_default_ids_used}" if _default_ids_used > 1 else ""
        self._id_by_size = launch.default_run_id_by_size()
        self._is_worker = launch.is_worker()
        self.command = launch.command_digest(self._suffix)
        self._path = self._record_path()
        self._errands: Errands[None] = Errands("otel-train-starts")
        self._lock = threading.RLock()
        self._is_recorder = False
        self._known: _Known | None = None
        self._saved_id: str | None = None  # of a checkpoint that the script has loaded
        self._from_step: int | None = None  # once the first step has ended
        self._final_id: str | None = None
        self._began_at = self._read_due_at = time.monotonic()

    def _record_path(self) -> Path | None:
        settings = self._settings
        if settings.run_id is not None or settings.disabled:
            return None
        if settings.log_dir is not None:
            return Path(settings.log_dir, ".starts", self.command).absolute()
        if not (settings.export.exporters or settings.tensorboard or settings.wandb is not False):
            return None
        # All of a user's projects share this folder, and many a script is called train.py.
        script = getattr(sys.modules.get("__main__"), "__file__", None) or os.getcwd()
        return directory.starts_directory() / launch.command_digest(self._suffix, script)

    @property
    def run_id(self) -> str:
        if given := self._settings.run_id or self._final_id or self._saved_id:
            return given
        if self._known is None or self._is_trial:
            return self._launch_id
        step = self._facts.current.step_offset if self._from_step is None else self._from_step
        return starts.run_id_of(*self._known, step)

    @property
    def _launch_id(self) -> str:
        return self._id_by_size(self._facts.current.placement.world_size) + self._suffix

    @property
    def _is_trial(self) -> bool:
        """A sweep's workers all run the same command, and none of them goes on from another."""
        return self._is_worker and (self._facts.current.placement.world_size or 1) == 1

    def begin(self) -> None:
        """Rank 0 records the start now, so that the others find it by their first step."""
        self._is_recorder = self._facts.current.placement.rank == 0 and not self._is_trial
        if self._settings.run_id is None and launch.may_split_run_id():
            messages.warn(
                "--rdzv-endpoint is a loopback address here, so the other nodes may have another "
                "run id. Give all nodes the same --rdzv-endpoint or --rdzv-id."
            )
        self._on_record(self._record_start if self._is_recorder else self._find_start)

    def resume(self, run_id: str, command: str) -> None:
        """The script has loaded a state that this run, started by this command, had saved."""
        if command == self.command and self._from_step is None and not self._is_trial:
            self._saved_id = run_id

    def note_first_step(self, global_step: int) -> None:
        if self._from_step is None:
            self._from_step = global_step - 1

    def update(self) -> None:
        """Settle the id after the first step. Until then, look for rank 0's start less and less."""
        if self._final_id is not None:
            return
        with self._lock:
            has_stepped, now = self._from_step is not None, time.monotonic()
            if not self._is_recorder and (has_stepped or now >= self._read_due_at):
                self._read_due_at = now + (now - self._began_at)
                self._on_record(self._find_start)
            if has_stepped and self._final_id is None:
                self._final_id = self.run_id
                self._record_first_step()

    def end(self, state: str, global_step: int | None) -> None:
        if self._is_recorder:
            self._add(state=state, last_step=-1 if global_step is None else global_step)

    def withdraw(self) -> None:
        """The run is to count as never begun."""
        global _default_ids_used
        _default_ids_used -= self._settings.run_id is None

    def _on_record(self, action: Callable[[Path], None]) -> None:
        """Without the record, a run has the id that its launch gives it."""

        def errand(path: Path) -> None:
            with contextlib.suppress(OSError):
                if self._settings.log_dir is None:
                    directory.prepare(path.parent)
                action(path)

        if (path := self._path) is None:
            return
        try:
            self._errands.run(lambda: errand(path), _DISK_SECONDS)
        except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit
            pass_on_interruption()
            errand(path)

    def _record_start(self, path: Path) -> None:
        earlier, placement = starts.read(path), self._facts.current.placement
        name, key = self._id_by_size(placement.world_size).rpartition("-")[0], os.urandom(8).hex()
        # Ranks of an earlier start have shown whether they see the same folder as rank 0.
        is_shared = placement.world_size == 1 or any(
            start.seen_from != start.host or launch.is_on_one_node(placement.world_size)
            for start in earlier
            if start.seen_from
        )
        own = Start(
            key=key,
            launch_id=self._launch_id,
            spare_id=f"{name}-{key[:8]}{self._suffix}",
            port=os.environ.get("MASTER_PORT", ""),
            host=placement.host,
            config=config_digest(self._settings.config),
            is_shared=is_shared,
        )
        if self._settings.log_dir is None:
            path.touch(mode=0o600)
            starts.delete_unused(path.parent, _KEEP_SECONDS)
        starts.append(path, **vars(own))
        self._known = _Known(own, earlier)

    def _find_start(self, path: Path) -> None:
        found, ports = starts.read(path), ("", os.environ.get("MASTER_PORT"))
        for index, start in reversed(list(enumerate(found))):
            if start.launch_id == self._launch_id and start.port in ports:
                # One that ended before we have stepped is the last job's: rank 0 is yet to come.
                is_earlier = bool(start.state) and self._from_step is None
                self._known = _Known(start, found[: index + is_earlier])
                return

    def _record_first_step(self) -> None:
        placement = self._facts.current.placement
        if self._is_recorder:
            self._add(run_id=self._final_id, from_step=self._from_step)
        elif placement.rank == (placement.world_size or 0) - 1:
            self._add(seen_from=placement.host)

    def _add(self, **values: object) -> None:
        if (known := self._known) is not None:
            self._on_record(lambda path: starts.append(path, known.own.key, **values))
