"""Joins the watch for incidents to the probe, the run log and the endpoint."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from otel_train.core.faults import Faults
from otel_train.core.records import Snapshot
from otel_train.export import incident_files
from otel_train.export.node import NodeExport
from otel_train.export.rank_files import RankReader
from otel_train.incidents import workers
from otel_train.incidents.detector import EvidenceSources
from otel_train.incidents.sampler import Sampler
from otel_train.incidents.watch import IncidentWatch, News
from otel_train.runtime.heartbeat import Heartbeat

if TYPE_CHECKING:
    from otel_train.runtime.session import Session


class IncidentReporter:
    def __init__(self, session: Session, faults: Faults) -> None:
        from otel_train.probe.compat import compiles, flight_recorder  # which import torch

        recorder, reach_device = session.probe.recorder, session.probe.devices.reach_from_own_thread
        self._session = session
        self._faults = faults
        self._training_thread: Callable[[], int] = lambda: recorder.training_thread
        loaders, tally = session.probe.loaders, session.probe.tally
        self._sampler = Sampler(self._training_thread, faults, loaders.awaited_workers)
        sources = EvidenceSources(
            training_thread=self._training_thread,
            samples=self._sampler.between,
            gc_pauses=recorder.gc_pauses.copy,
            compiles_since=compiles.compiles_since,
            unfinished_collectives=flight_recorder.FlightRecorder(reach_device).unfinished,
            node_ranks=self.node_ranks,
            device_asker=lambda: polls.asker() if (polls := session.polls()) else None,
            awaited_workers=loaders.awaited_workers,
            tally=faults.guard("capture", lambda inside: tally.read(loaders.passes(), inside)),
            indices_in=loaders.indices_in,
            odd_batch=session.probe.errors.ooms.batch_shapes.if_odd,
        )
        self.watch = IncidentWatch(sources, faults)
        self._node: NodeExport | None = None
        self._heartbeat: Heartbeat | None = None
        self._shows_stack = False  # to the endpoint process
        self._latest = News([], [], None)
        self._log_path: str | None = None
        self._written: object = None  # what the incidents' file was last made from

    @property
    def cpu_seconds(self) -> float:
        return self._sampler.cpu_seconds

    def start(self, node: NodeExport | None) -> None:
        from otel_train.runtime import patches  # which imports torch

        self._node = node
        if self._session.allows(patches.WORKERS):
            self._session.probe.patcher.join(workers.users, self)
            self._session.probe.patcher.install(patches.WORKERS, self)
        self._sampler.start()
        if node is not None:
            self._shows_stack = self._session.allows(patches.STACKS)
            self._heartbeat = Heartbeat(node.file.path.with_suffix(incident_files.HEARTBEAT))
            self._sampler.heartbeat = self._heartbeat.beat
            self.publish(None)

    def node_ranks(self) -> Sequence[Snapshot]:
        return RankReader(self._node.file.path.parent).read() if self._node else ()

    def name_log(self, path: str | None) -> None:
        """The endpoint adds to the run log what the rank cannot."""
        if path != self._log_path:
            self._log_path = path
            self.publish(None)

    def publish(self, news: News | None) -> None:
        """Keep the file that the endpoint reads up to date."""
        self._latest = latest = news or self._latest
        if self._node is None or self._heartbeat is None:
            return
        file, thread, log_path = self._node.file, self._training_thread(), self._log_path
        if (basis := (latest, thread, log_path, file.locks_taken)) != self._written:
            shown = thread if self._shows_stack else None
            contact = incident_files.Contact(
                os.getpid(),
                incident_files.pid_namespace(),
                shown,
                self._sampler.native_id,
                log_path,
            )
            with self._faults.shield("export", "publishing to the runtime directory"):
                self._heartbeat.beat()
                incident_files.write_incidents(file.path, contact, latest.incidents, latest.profile)
                self._written = basis

    def stop(self) -> None:
        self._sampler.stop()
        if self._heartbeat is not None:
            self._heartbeat.stop()
