"""The rank's background thread: interprets events, folds the records and publishes snapshots."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otel_train.aggregate.snapshots import Aggregator
from otel_train.core.failures import Failure
from otel_train.core.faults import Faults
from otel_train.core.interruptions import pass_on_interruption, tolerating
from otel_train.core.plugins import declared_in
from otel_train.core.records import Progress, Snapshot, StepRecord
from otel_train.core.settings import Settings
from otel_train.core.sources import Source
from otel_train.core.subscribers import Subscribers
from otel_train.core.threads import Doorbell, start_thread
from otel_train.export import incident_files, py_spy
from otel_train.export.curve_files import CurveFile, write_curves
from otel_train.export.directory import fill_standard_descriptors
from otel_train.export.node import NodeExport
from otel_train.incidents.watch import News
from otel_train.runlog.journal import Journal
from otel_train.runlog.sinks.wandb import scripts_run
from otel_train.runtime import STATUS_PAGE
from otel_train.runtime.abort import AbortTimer, Reading
from otel_train.runtime.announcer import Announcer
from otel_train.runtime.identity import RunIdentity
from otel_train.runtime.incidents import IncidentReporter
from otel_train.runtime.sigabrt import sigabrt_marker
from otel_train.runtime.sigterm import sigterm_marker
from otel_train.runtime.spare_files import SpareFiles
from otel_train.runtime.verdict_lines import VerdictLines

if TYPE_CHECKING:
    from otel_train.runtime.session import Session

PUBLISH_SECONDS = 0.8
# With this many events waiting, the background thread is taken to be stuck.
MAX_QUEUE = 65536
_LAST_VALUES_SECONDS = 0.2


class Monitor:
    def __init__(
        self,
        identity: RunIdentity,
        session: Session,
        settings: Settings,
        faults: Faults,
        close_first: Callable[[], object],
    ) -> None:
        self._identity = identity
        self._session = session
        self._settings = settings
        self._faults = faults
        self._aggregator = Aggregator(settings, faults, session.started_at)
        self._announcer = Announcer(lambda: identity.run_id, faults, self._destinations)
        self._verdict_lines = VerdictLines(session.facts)
        self._sources: list[Source] = [
            *session.probe.sources,
            *(make(faults) for make in declared_in("otel_train.sources", "SOURCE")),
        ]
        self._lock = threading.RLock()
        self._wake = Doorbell()
        self._is_stopping = self._is_due = False
        self._thread: threading.Thread | None = None
        self._node: NodeExport | None = None
        self._curves = CurveFile()
        self._spare_files: SpareFiles | None = None
        self._cpu_seconds = 0.0
        self._state = "running"
        self._failure: Failure | None = None
        self._incidents = IncidentReporter(session, faults)
        self._progress: Progress | None = None  # as of the latest snapshot
        self._ended_at: float | None = None
        self._latest = Snapshot({"run_id": identity.run_id})
        self._journal = Journal.if_wanted(settings, faults, close_first)
        self.after_step: Subscribers[[StepRecord]] = Subscribers()
        self.abort_timer: AbortTimer | None = None
        # At a prompt or in a notebook, no launcher would start the work again.
        if (seconds := settings.abort_after) is not None and not hasattr(sys, "ps1"):
            node_ranks = self._incidents.node_ranks
            self.abort_timer = AbortTimer(seconds, session, faults, self._reading, node_ranks)
        session.probe.recorder.long_queue.add(self._hurry)
        session.probe.clock.after_update.add(self._publish_once_under_way)
        session.probe.errors.fatal.add(self.leave_word)

    def start(self) -> None:
        from otel_train.runtime import patches  # which imports torch

        session = self._session
        with self._faults.shield("export", "opening the null device"):
            fill_standard_descriptors()
            self._spare_files = SpareFiles()
        if self._settings.wandb is not False and session.allows(patches.WANDB):
            session.probe.patcher.install(patches.WANDB, self._before_wandb_finish)
        with self._faults.shield("export", "recording the start"):
            self._identity.begin()
        export, signals = self._settings.export, self._settings.signals
        if export.exporters or signals.names:
            with self._faults.shield("export", "setting up the export"):
                days = self._settings.keep_days
                self._node = node = NodeExport(export, signals, self._faults, STATUS_PAGE, days)
                node.file.abort_after = self.abort_timer.seconds if self.abort_timer else None
                node.publish(self.snapshot())
                if node.file.lock is not None and session.allows(patches.SIGTERM):
                    self._mark_sigterm(node.file.lock)
                if session.allows(patches.SIGABRT):
                    with tolerating(OSError):  # SIGTERM's mark has said why there can be none
                        sigabrt_marker.add(node.file.path.with_suffix(incident_files.ABORT))
        if self._settings.allow_ptrace:
            with self._faults.shield("export", "allowing ptrace"):
                py_spy.allow_reading()
        with self._faults.shield("export", "starting the watch for incidents"):
            self._incidents.start(self._node)
        with self._faults.shield("export", "starting the background thread"):
            self._thread = start_thread("otel-train", self._run)

    def add_source(self, source: Source) -> None:
        self._sources.append(source)

    @property
    def node_directory(self) -> Path | None:
        """Where the ranks that share this one's endpoint publish."""
        return self._node.file.path.parent if self._node else None

    def _mark_sigterm(self, descriptor: int) -> None:
        try:
            sigterm_marker.add(descriptor)
        except OSError as error:
            pass_on_interruption()
            sentence = f"SIGTERM cannot be told from SIGKILL here, since {error}."
            self._faults.unknown("sigterm", sentence, expected=True)

    def snapshot(self, *, patient: bool = False) -> Snapshot:
        if self._ended_at is not None:
            age = time.monotonic() - self._ended_at
            return replace(self._latest, age_seconds=age, errors=dict(self._faults.counts))
        session = self._session
        with self._lock, self._faults.shield("capture", "taking a snapshot"):
            self._fold(patient=patient)
            state, failure = self._outcome()
            if failure is not None and failure.is_oom and not failure.on_host:
                self._aggregator.memory.count_fatal_oom(session.interpreter.steps.last_step_at)
            if state == "running" and session.has_lost_its_model:
                state = "finished"
            polled, now = self._polled(), time.perf_counter()
            polled |= self._incidents.watch.values(failure)
            facts, progress = session.facts.current, session.progress(now)
            run_id = self._identity.run_id
            latest = self._aggregator.snapshot(run_id, facts, progress, state, now, polled)
            self._latest, self._progress = latest, progress
        return self._latest

    def _reading(self) -> Reading | None:
        snapshot, progress = self.snapshot(patient=True), self._progress
        return None if progress is None else (snapshot, progress, self._incidents.watch.stall)

    def _outcome(self) -> tuple[str, Failure | None]:
        """A notebook's process outlives its training, whose last cell then says how it ended."""
        of_cell = self._session.interpreter.steps.cells.outcome
        if of_cell is not None and self._state in ("running", "finished"):
            return of_cell
        return self._state, self._failure

    def _polled(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        seconds = self._cpu_seconds + self._session.cpu_seconds + self._incidents.cpu_seconds
        for source in self._sources:
            try:
                values.update(source.values())
                for record in source.take_records():
                    self._aggregator.add_reading(record)
            except Exception as error:
                pass_on_interruption()
                self._faults.failed("device", f"reading {type(source).__name__}", error)
            seconds += source.cpu_seconds
        values["telemetry_seconds"] = seconds + (self._journal.cpu_seconds if self._journal else 0)
        return values

    def _fold(self, *, patient: bool = False, final: bool = False) -> None:
        with self._lock, self._faults.shield("capture", "interpreting events"):
            for record in self._session.records(patient=patient, final=final):
                if isinstance(record, StepRecord):
                    if record.number == 1:
                        self._identity.note_first_step(record.global_step)
                    self.after_step.notify(record)
                self._aggregator.add(record)
                self._curves.add(record)
                self._incidents.watch.add(record)
                if self._journal is not None:
                    self._journal.add(record)
                if self._node and self._node.outbox and isinstance(record, StepRecord):
                    self._node.outbox.add(record)

    def _hurry(self) -> None:
        """From the training thread, when its queue of events has grown long."""
        if not self._wake.is_unanswered:
            self._wake.ring()
        elif len(self._session.probe.recorder.queue) > MAX_QUEUE and self._lock.acquire(False):
            try:
                self._fold()
            finally:
                self._lock.release()

    def _publish_once_under_way(self) -> None:
        """A rank that dies or holds the GIL in its first second is then known to have trained."""
        if (clock := self._session.probe.clock).updates > 1:
            clock.after_update.remove(self._publish_once_under_way)
            self._publish_soon()

    def _publish_soon(self) -> None:
        self._is_due = True
        self._wake.ring()

    def _run(self) -> None:
        due_at = time.monotonic() + PUBLISH_SECONDS
        while True:
            self._wake.wait(due_at - time.monotonic())
            if self._is_stopping:
                return
            is_asked_for, self._is_due = self._is_due, False
            if time.monotonic() >= due_at:
                self._publish(final=False)
                due_at = time.monotonic() + PUBLISH_SECONDS
            elif is_asked_for:
                self._publish(final=False, is_early=True)
            else:
                self._fold()
            self._cpu_seconds = time.thread_time()

    def _publish(self, *, final: bool, is_early: bool = False) -> None:
        session = self._session
        with self._faults.shield("device", "looking for the rank and its device"):
            session.look_around()
            for source in self._sources:
                (source.poll_at_end if final else source.poll)(session.facts.current)
        snapshot = self._identified_snapshot(patient=not final)
        news = self._check(snapshot, final)
        if final or (news is not None and news.changed):  # the check's results cannot wait
            found = self._incidents.watch.values(self._outcome()[1])
            self._latest = snapshot = replace(snapshot, errors=dict(self._faults.counts), **found)
        with_incident = self._incidents.watch.book.take_steps()
        if self._node is not None and (final or not self._is_stopping):
            with self._lock:
                curves = self._curves.take_due(final=final)
            if curves is not None:
                write_curves(self._node.file.path, curves)
            self._incidents.publish(news)
            self._node.publish(snapshot, with_incident)
        if final or not self._is_stopping:
            self._write_journal(snapshot, final)
        with self._faults.shield("export", "logging"):
            if not is_early:  # the opening line waits, so as to say in one what is unknown
                self._announcer.tell(session.facts.current, is_due=bool(snapshot.steps) or final)
            if final or not self._is_stopping:
                self._verdict_lines.tell(news, snapshot, self.node_directory, final=final)

    def _identified_snapshot(self, *, patient: bool = False) -> Snapshot:
        """One whose run id is final if it has a step, so that no step is filed under another."""
        with self._lock:
            snapshot = self.snapshot(patient=patient)
            if self._journal is not None:
                self._journal.admit()
        with self._faults.shield("export", "settling the run's id"):
            self._identity.update()
        if snapshot.labels["run_id"] == (run_id := self._identity.run_id):
            return snapshot
        return replace(snapshot, labels={**snapshot.labels, "run_id": run_id})

    def _check(self, snapshot: Snapshot, final: bool) -> News | None:
        """Look for incidents, and hand what is new to the journal."""
        if (progress := self._progress) is None:
            return None
        with self._faults.shield("capture", "looking for incidents"):
            found = [incident for source in self._sources for incident in source.take_incidents()]
            facts, watch = self._session.facts.current, self._incidents.watch
            news = watch.check(snapshot, progress, facts, found, self._outcome()[1], final=final)
            if news is not None and self._journal is not None:
                self._journal.add_incidents(news.changed, news.profile)
            return news
        return None

    def _write_journal(self, snapshot: Snapshot, final: bool) -> None:
        if self._journal is not None:
            with self._faults.shield("export", "making the run log's rows"):
                self._journal.publish(snapshot, self._session.facts.current, final=final)
                self._incidents.name_log(self._journal.log_path)

    def _before_wandb_finish(self, wandb_run: object) -> None:
        if self._journal is not None and wandb_run is scripts_run():
            self._session.catch_up()
            self._write_journal(self._identified_snapshot(), False)
            self._journal.end_borrowed_outputs()

    def _destinations(self) -> tuple[str, str]:
        places = self._node.destinations() if self._node else []
        if self._settings.meter_provider is not None:
            places.append("your meter provider")
        return " and ".join(places) or "no exporter", self._node.advice() if self._node else ""

    def leave_word(self, failure: Failure) -> None:
        """From the thread that has met the error, since NCCL's watchdog may abort at any moment."""
        self._release_files()
        if self._node is None or not self._faults.active:
            return
        with self._faults.shield("export", "noting the error that ends the rank"):
            step = self._latest.global_step
            if step is not None:
                step = self._session.probe.clock.global_step or step
            incident_files.write_last_error(self._node.file.path, failure.incident(step))
            self._publish_soon()

    def foresee(self, state: str, failure: Failure | None) -> None:
        """Show the end at once: other threads, or NCCL's teardown, may hold the exit up."""
        self._failure = (self._failure or failure) if state == "failed" else None
        self._state = state
        if state == "failed":
            self._release_files()

    def _release_files(self) -> None:
        if self._spare_files is not None:
            self._spare_files.release()

    def _fold_the_rest(self) -> None:
        """A value that was logged after the last step may still be on its way from the device."""
        deadline = time.monotonic() + _LAST_VALUES_SECONDS
        self._fold()
        while self._session.awaits_values() and time.monotonic() < deadline:
            time.sleep(0.002)
            self._fold()
        self._fold(final=True)

    def stop(self, state: str | None, failure: Failure | None, *, awaits_status: bool) -> None:
        """With no state, the run is taken off the endpoint."""
        self._is_stopping = True
        self._release_files()
        if self.abort_timer is not None:
            self.abort_timer.stop()
        self._wake.ring()
        if self._thread is not None and threading.current_thread() is not self._thread:
            self._thread.join(1.0)
        if state is not None:
            self.foresee(state, failure)
            self._fold_the_rest()
            if awaits_status and self._outcome()[0] == "finished":
                if self._node is not None:
                    self._node.await_exit_status()
                if self._journal is not None:
                    self._journal.awaits_status = True
            self._publish(final=True)
            with self._faults.shield("export", "recording the end"):
                self._identity.end(self._latest.state, self._latest.global_step)
        with self._faults.shield("export", "ending the watch for incidents"):
            self._incidents.stop()
        for source in self._sources:
            with self._faults.shield("device", f"closing {type(source).__name__}"):
                source.close()
        if self._journal is not None:
            self._journal.close()
        self._ended_at = time.monotonic()
        if self._node is not None and not self._node.file.awaits_status:
            with self._faults.shield("export", "closing the export"):
                if self._node.file.lock is not None:
                    sigterm_marker.remove(self._node.file.lock)
                sigabrt_marker.remove(self._node.file.path.with_suffix(incident_files.ABORT))
                if state is None:
                    self._node.file.delete()
                self._node.file.release()

    def linger(self, seconds: float) -> None:
        """After `stop`: wait for the last values to be delivered, now or as the process exits."""
        if self._node is None:
            return
        with self._faults.shield("export", "waiting for the last scrape"):
            delivery = self._node.delivery(seconds)
            if self._node.file.awaits_status:
                delivery.wait_at_exit(self._node.file.lock_path)
            else:
                delivery.wait()

    def revise(self, state: str, failure: Failure | None) -> None:
        """Give a run that has been stopped another last state."""
        with self._faults.shield("export", "recording the end"):
            self._identity.end(state, self._latest.global_step)
        watch = self._incidents.watch
        news = None if failure is None else watch.add_late_failure(failure, self._latest)
        self._latest = replace(self._latest, state=state, **watch.values(failure))
        with self._faults.shield("export", "revising the run's state"):
            if self._journal is not None:
                self._journal.revise(self._latest, news.changed if news else [])
            self._incidents.publish(news)
            if self._node is not None:
                self._node.file.write(self._latest)
        with self._faults.shield("export", "logging"):
            self._verdict_lines.tell(news, self._latest, self.node_directory, final=True)

    def leave_state_to_exit_status(self) -> None:
        """For a run that has ended with its process."""
        if self._node is not None and self._session.interpreter.steps.cells.outcome is None:
            with self._faults.shield("export", "noting the exit status"):
                self._node.file.write_status_at_exit()

    def write_exit_status(self, error: SystemExit) -> None:
        """For a process that is about to exit, whether or not `stop` gets done in time."""
        if self._node is not None and isinstance(error.code, int):
            with self._faults.shield("export", "noting the exit status"):
                self._node.file.write_exit_status(error.code)

    def after_fork(self) -> None:
        """The child has the parent's last snapshot, and perhaps a lock that nobody will release."""
        self._ended_at = time.monotonic()
