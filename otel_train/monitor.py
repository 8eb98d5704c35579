"""The rank's background thread: folds records into snapshots and publishes them."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from otel_train import messages
from otel_train.aggregate.snapshots import Aggregator
from otel_train.ending import sigterm_marker
from otel_train.export.node import NodeExport
from otel_train.faults import Faults
from otel_train.hardware import nvml
from otel_train.records import Snapshot
from otel_train.runlog.journal import Journal
from otel_train.runlog.wandb import scripts_run
from otel_train.settings import Settings

if TYPE_CHECKING:
    from otel_train.capture.session import Session

PUBLISH_SECONDS = 0.8
# The opening line waits for the first step, to say all in one, but no longer than this.
_ANNOUNCE_SECONDS = 10.0
# What one pipeline stage may lack while the node's first rank has it.
_STAGE_TOPICS = ("flops", "tokens", "loss")


class Monitor:
    def __init__(
        self,
        run_id: str,
        session: Session,
        settings: Settings,
        faults: Faults,
        close_first: Callable[[], object],
    ) -> None:
        self._run_id = run_id
        self._session = session
        self._settings = settings
        self._faults = faults
        self._aggregator = Aggregator(run_id, settings, faults, session.recorder.started_at)
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="otel-train", daemon=True)
        self._node: NodeExport | None = None
        self._gpu: nvml.GpuWatch | None = None
        self._fatal_oom = False
        self._cpu_seconds = 0.0
        self._announced = False
        self._told: set[str] = set()
        self._state = "running"
        self._ended_at: float | None = None
        self._latest = Snapshot({"run_id": run_id})
        self._journal: Journal | None = None
        if settings.keeps_a_journal:
            self._journal = Journal(settings, faults, close_first)
        session.recorder.on_full = self._fold_if_free

    def start(self) -> None:
        for name in ("finish", "__exit__") if self._settings.wandb is not False else ():
            self._session.patches.wrap_when_imported(
                "wandb.sdk.wandb_run", f"Run.{name}", "", before=self._before_wandb_finish
            )
        if self._settings.export.exporters:
            with self._faults.shield("export", "setting up the export"):
                self._node = node = NodeExport(self._settings.export, self._faults)
                node.publish(self.snapshot())
                if node.file.lock is not None:
                    sigterm_marker.add(node.file.lock)
        with self._faults.shield("export", "starting the background thread"):
            self._thread.start()

    def snapshot(self, *, patient: bool = False) -> Snapshot:
        if self._ended_at is not None:
            return replace(self._latest, age_seconds=time.monotonic() - self._ended_at)
        with self._lock, self._faults.shield("capture", "taking a snapshot"):
            self._fold(patient)
            if self._fatal_oom:
                last, started_at = self._aggregator.steps.last, self._session.recorder.started_at
                self._aggregator.memory.count_fatal_oom(last.ended_at if last else started_at)
            now, session = time.perf_counter(), self._session
            self._latest = self._aggregator.snapshot(
                session.recorder.facts,
                session.progress(now),
                self._state,
                now,
                self._cpu_seconds + sum(p.cpu_seconds for p in (self._gpu, self._journal) if p),
            )
            if self._gpu is not None:
                self._latest = replace(self._latest, **self._gpu.values())
        return self._latest

    def _fold(self, patient: bool) -> None:
        for record in self._session.records(patient=patient):
            self._aggregator.add(record)
            if self._journal is not None:
                self._journal.add(record)

    def _fold_if_free(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                with self._faults.shield("capture", "taking a snapshot"):
                    self._fold(False)
            finally:
                self._lock.release()

    def _run(self) -> None:
        while not self._stopping.wait(PUBLISH_SECONDS):
            self._publish(final=False)
            self._cpu_seconds = time.thread_time()

    def _publish(self, *, final: bool) -> None:
        with self._faults.shield("device", "looking for the rank and its device"):
            self._session.look_around(final=final or self._fatal_oom)
            if not final:
                self._watch_gpu()
        snapshot = self.snapshot(patient=not final)
        if self._node is not None and (final or not self._stopping.is_set()):
            self._node.publish(snapshot)
        with self._faults.shield("export", "logging"):
            self._tell(snapshot, final)
        if final or not self._stopping.is_set():
            self._write_journal(snapshot, final)

    def _write_journal(self, snapshot: Snapshot, final: bool) -> None:
        if self._journal is not None:
            with self._faults.shield("export", "making the run log's rows"):
                self._journal.publish(snapshot, self._session.recorder.facts, final=final)

    def _before_wandb_finish(self, args: tuple[object, ...], _: object) -> None:
        if self._journal is not None and args[0] is scripts_run():
            self._session.catch_up()
            self._write_journal(self.snapshot(), False)
            self._journal.leave_scripts_wandb_run()

    def _watch_gpu(self) -> None:
        facts = self._session.recorder.facts
        if self._gpu is not None or self._session.memory.device is None or facts.device is None:
            return
        if (obstacle := nvml.obstacle(facts.device, facts.gpu_uuid)) is not None:
            self._faults.unknown("nvml", f"No GPU power or health: {obstacle}.")
        elif facts.gpu_uuid is not None:
            self._gpu = nvml.GpuWatch(facts.gpu_uuid, self._faults)
            self._gpu.has_tried.wait(0.2)  # so that the opening line can say if it failed

    def _tell(self, snapshot: Snapshot, final: bool) -> None:
        waited = time.perf_counter() - self._session.recorder.started_at > _ANNOUNCE_SECONDS
        if not (self._announced or snapshot.steps or waited or final):
            return
        unknowns = {t: s for t, s in self._faults.unknowns.copy().items() if t not in self._told}
        self._told.update(unknowns)
        placement = self._session.recorder.facts.placement
        first = placement.rank if placement.local_rank is None else placement.local_rank
        if not first and not self._announced:
            line = " ".join([self._opening(), *unknowns.values()])
            messages.announce(line, logging.WARNING if unknowns else logging.INFO)
        elif not first and unknowns:
            messages.announce(" ".join(unknowns.values()), logging.WARNING)
        elif self._leads_a_later_stage():
            for topic in filter(unknowns.__contains__, _STAGE_TOPICS):
                messages.warn(f"on rank {placement.rank}: {unknowns[topic]}")
        self._announced = True

    def _leads_a_later_stage(self) -> bool:
        layout = self._session.recorder.facts.layout
        return layout is not None and not (layout.dp.rank or layout.tp.rank or layout.cp.rank)

    def _opening(self) -> str:
        places = self._node.destinations() if self._node else []
        if self._settings.meter_provider is not None:
            places.append("your meter provider")
        layout = self._session.recorder.facts.layout
        axes = layout.axes.items() if layout else ()
        sizes = [f"{name} {a.size}" for name, a in axes if a.size > 1 or name in ("dp", "pp", "tp")]
        return (
            f"run {self._run_id} reports to {' and '.join(places) or 'no exporter'} "
            f"({', '.join(sizes) or 'layout not known'})."
        ) + (self._node.advice() if self._node else "")

    def foresee(self, state: str, oom: bool) -> None:
        """Show the end at once: other threads, or NCCL's teardown, may hold the exit up."""
        self._state, self._fatal_oom = state, oom or self._fatal_oom

    def stop(self, state: str | None, *, oom: bool, linger: bool) -> None:
        """With no state, the run is taken off the endpoint."""
        self._stopping.set()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(1.0)
        if state is not None:
            self.foresee(state, oom)
            self._publish(final=True)
        if self._gpu is not None:
            self._gpu.stop()
        if self._journal is not None:
            self._journal.close()
        self._ended_at = time.monotonic()
        if self._node is not None:
            with self._faults.shield("export", "closing the export"):
                if self._node.file.lock is not None:
                    sigterm_marker.remove(self._node.file.lock)
                if state is None:
                    self._node.file.delete()
                self._node.close(self._settings.linger if linger else 0.0)

    def leave_state_to_exit_status(self) -> None:
        """For a run that has ended with its process, and seemed to have finished."""
        if self._node is not None:
            with self._faults.shield("export", "noting the exit status"):
                self._node.file.note_exit_status()

    def after_fork(self) -> None:
        """The child has the parent's last snapshot, and perhaps a lock that nobody will release."""
        self._ended_at = time.monotonic()
