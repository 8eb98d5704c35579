"""A rank's side of the node's endpoint: publish, keep the endpoint up, and see the end out."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import tempfile
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from otel_train.core import launch, messages
from otel_train.core.faults import Faults
from otel_train.core.interruptions import pass_on_interruption, tolerating
from otel_train.core.records import Snapshot
from otel_train.core.settings import ExportSettings, Signals, otlp_package
from otel_train.core.threads import start_thread
from otel_train.export import at_exit, endpoint, helper_process, lease
from otel_train.export import directory as files
from otel_train.export.delivery import Delivery, has_delivered_since
from otel_train.export.outbox import Outbox
from otel_train.export.push_outcome import OutcomeWatch
from otel_train.export.rank_files import RankFile


def otlp_is_installed(faults: Faults, signal: str = "metrics") -> bool:
    try:
        if importlib.util.find_spec(otlp_package(signal)) is not None:
            return True
    except ModuleNotFoundError:
        pass
    faults.report("export", "otlp", "OTLP needs an extra: pip install 'otel-train[otlp]'")
    return False


def loopback_advice(settings: ExportSettings) -> str:
    """What to add to the line that gives the endpoint's address."""
    scraped = "prometheus" in settings.exporters
    if scraped and launch.in_kubernetes() and launch.is_loopback(settings.host):
        return " On loopback it cannot be scraped: set OTEL_EXPORTER_PROMETHEUS_HOST=0.0.0.0."
    return ""


def directory_for(settings: ExportSettings, signals: Collection[str] = ()) -> Path:
    """A sidecar's, if there is one that would send these signals to the rank's own collector."""
    with tolerating(OSError):
        for path in files.servable_directories(settings):
            if files.has_sidecar(path) and lease.is_taken(path):
                if not signals or files.read_address(path).get("otlp") == files.otlp_digest():
                    return path
                messages.warn(
                    f"the sidecar cannot send this rank's {' and '.join(signals)}, so the rank "
                    "does not use it. Give both the same OTEL_EXPORTER_OTLP_* variables."
                )
    return files.group_directory(settings)


class NodeExport:
    """Publishes one rank to the runtime directory, and keeps the node's endpoint up."""

    def __init__(
        self,
        settings: ExportSettings,
        signals: Signals,
        faults: Faults,
        page: str | None = None,
        keep_days: float = 0.0,
    ) -> None:
        """`page` is as ScrapeServer takes it, and `keep_days` is for the node's record."""
        self._page = page
        self._settings = settings
        self._faults = faults
        self._scrape = "prometheus" in settings.exporters
        self._push = "otlp" in settings.exporters and otlp_is_installed(faults)
        self._signals = [name for name in signals.names if otlp_is_installed(faults, name)]
        self._directory = directory_for(settings, self._signals)
        self._began_at = time.monotonic()
        self._published: Snapshot | None = None
        self._port: int | None = None
        self._told_of_damage = False
        self._starter: subprocess.Popen[bytes] | None = None
        self._awaiting_helper = False
        self._own_lease: lease.EndpointLease | None = None
        try:
            files.prepare(self._directory)
            self.file = RankFile(self._directory)
            self.file.keep_days = keep_days
        except OSError as error:
            pass_on_interruption()
            self._directory = Path(tempfile.mkdtemp(prefix="otel-train-")) / self._directory.name
            files.prepare(self._directory)
            self.file = RankFile(self._directory)
            message = (
                f"cannot use the runtime directory ({messages.describe(error)}), so this rank has "
                "an endpoint of its own. Point OTEL_TRAIN_RUNTIME_DIR at a local directory."
            )
            faults.report("export", "directory", message)
        is_pushed = {files.PUSHED: self._push, files.FORWARDED: self._signals}
        self._outcomes = {
            name: OutcomeWatch(self._directory / name, faults)
            for name in is_pushed
            if is_pushed[name]
        }
        self._damage_note = self._directory / files.DAMAGED
        self.outbox: Outbox | None = None
        if self._signals:
            self.outbox = Outbox(self._directory, self.file.name, signals, faults)
            self.outbox.open()

    def destinations(self) -> list[str]:
        self._port = lease.published_port(self._directory) or self._port
        # A sidecar's address may not be the one set here.
        host = str(files.read_address(self._directory).get("host", self._settings.host))
        urls = [lease.url(host, self._port)] if self._port else []
        if self._signals:
            signals = ["metrics", *self._signals] if self._push else self._signals
            return [*urls, f"OTLP ({', '.join(signals)})"]
        return urls + (["OTLP"] if self._push else [])

    def advice(self) -> str:
        return "" if files.has_sidecar(self._directory) else loopback_advice(self._settings)

    def publish(self, snapshot: Snapshot, with_incident: Collection[int] = ()) -> None:
        """`with_incident` holds the global steps that have had one since the last call."""
        with self._faults.shield("export", "publishing to the runtime directory"):
            if not self.file.holds_lock():
                files.prepare(self._directory)
                self.file.take_lock()
                # The endpoint has gone with the directory, and not for a fault of its own.
                self._awaiting_helper, self._own_lease = False, None
                if self.outbox is not None:
                    self.outbox.open()
            self.file.write(snapshot)
            self._end_former_run(snapshot)
            if self._scrape or self._push or self._signals:
                with self._faults.shield("export", f"serving on {self._settings.host}"):
                    self._keep_endpoint_up()
        if self.outbox is not None:
            with self._faults.shield("export", "handing over traces"):
                self.outbox.publish(snapshot, with_incident)
        for outcome in self._outcomes.values():
            with self._faults.shield("export", "reading how the pushes went"):
                outcome.poll()
        if not self._told_of_damage and os.access(self._damage_note, os.F_OK):
            self._tell_of_damage()

    def _end_former_run(self, snapshot: Snapshot) -> None:
        """A run id may change at the first step. If the old one just vanished, that would page."""
        former, self._published = self._published, snapshot
        if former is None or former.labels["run_id"] == snapshot.labels["run_id"]:
            return
        if has_delivered_since(self._directory, self._began_at):
            stand_in = RankFile(self._directory)
            stand_in.write(replace(former, state="finished", phase=None))
            stand_in.release()

    def _tell_of_damage(self) -> None:
        path = self._directory / str(files.read_json(self._damage_note))
        if os.path.lexists(path):
            self._told_of_damage = True
            message = f"the endpoint leaves out {path}, which is damaged or of another version."
            self._faults.report("export", "damage", message)

    def _keep_endpoint_up(self) -> None:
        if self._starter is not None and self._starter.poll() is not None:
            self._starter = None
        taken = lease.EndpointLease.take(self._directory)
        if taken is None:
            if self._awaiting_helper or self._port is None:
                address = files.read_address(self._directory)
                self._awaiting_helper &= "pid" not in address
                self._port = address.get("port", self._port)
            return
        self._awaiting_helper &= "pid" not in taken.predecessor
        try:
            if self._scrape:
                self._listen(taken)
            if self._awaiting_helper:
                self._serve_here(taken, "it ended as it started")
                return
            try:
                self._start_helper(taken)
            except OSError as error:
                pass_on_interruption()
                self._serve_here(taken, messages.describe(error))
        finally:
            if taken is not self._own_lease:
                taken.release()

    def _listen(self, taken: lease.EndpointLease) -> None:
        again = self._port is not None
        if again and not self._awaiting_helper:
            self._faults.report("export", "respawn", "the endpoint had gone, and is started again.")
        wanted = self._port or self._settings.port
        self._port = taken.listen(self._settings.host, wanted, patient=again)
        if wanted not in (0, self._port):
            messages.warn(f"port {wanted} is in use, so the metrics are on port {self._port}.")

    def _start_helper(self, taken: lease.EndpointLease) -> None:
        descriptors = [taken.lock, taken.listener.fileno() if taken.listener else None]
        arguments = [self._directory, *descriptors, self._push or None, self._page]
        passed = [descriptor for descriptor in descriptors if descriptor is not None]
        self._starter = helper_process.start(endpoint.__name__, arguments, passed)
        self._awaiting_helper = True

    def _serve_here(self, taken: lease.EndpointLease, cause: str) -> None:
        message = f"the endpoint process failed ({cause}), so this rank serves until it ends."
        self._faults.report("export", "helper", message)
        self._own_lease, self._awaiting_helper = taken, False

        def serve() -> None:
            with self._faults.shield("export", "serving from the rank"):
                endpoint.serve(taken, self._page, push=self._push)

        start_thread("otel-train-endpoint", serve)

    def await_exit_status(self) -> None:
        """It has no effect if the rank is the endpoint, which then ends along with Python."""
        self.file.awaits_status = at_exit.IS_AVAILABLE and self._own_lease is None

    def delivery(self, linger_seconds: float) -> Delivery:
        """What an ending rank must wait for, where the endpoint would not outlast it."""
        if self._own_lease is None and files.has_sidecar(self._directory):
            return Delivery(self._directory, 0.0, False, ())
        dies_with_job = launch.in_kubernetes() or launch.scheduler_job() is not None
        scrape = self._scrape and (dies_with_job or self._own_lease is not None)
        # A push takes a moment, and any container would end the endpoint along with the rank.
        pushes = [name for name, outcome in self._outcomes.items() if not outcome.is_failing]
        return Delivery(self._directory, linger_seconds, scrape, pushes)
