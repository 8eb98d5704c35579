"""Run the node's endpoint in the foreground, as a sidecar that outlives the ranks."""

from __future__ import annotations

import argparse
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

from otel_train.cli import CommandError
from otel_train.cli.chronicle import Chronicle
from otel_train.core import messages
from otel_train.core.faults import Faults
from otel_train.core.settings import ExportSettings, check_port, read_settings
from otel_train.export import directory as files
from otel_train.export import endpoint
from otel_train.export.delivery import Delivery
from otel_train.export.lease import EndpointLease, url
from otel_train.export.node import loopback_advice, otlp_is_installed
from otel_train.export.outbox import OUTBOX
from otel_train.export.rank_files import live_ranks
from otel_train.runtime import STATUS_PAGE

_HANDOVER_SECONDS = 5.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", help="the address to bind (OTEL_EXPORTER_PROMETHEUS_HOST)")
    parser.add_argument("--port", type=int, help="the port (OTEL_EXPORTER_PROMETHEUS_PORT)")


def main(arguments: argparse.Namespace) -> int:
    settings = read_settings()
    export = replace(settings.export, host=arguments.host or settings.export.host)
    scrape, push = "prometheus" in export.exporters, "otlp" in export.exporters
    if not export.exporters or (push and not otlp_is_installed(Faults())):
        raise CommandError("there is no exporter to run: check OTEL_METRICS_EXPORTER")
    try:
        if arguments.port is not None:
            export = replace(export, port=check_port("--port", arguments.port))
        directory = _directory_to_serve(export)
        files.prepare(directory)
        lease = _take_over(directory)
        port = lease.listen(export.host, export.port, patient=True, exact=True) if scrape else 0
    except (OSError, ValueError) as error:
        place = f"{export.host}:{export.port}"
        raise CommandError(f"cannot serve on {place}: {messages.describe(error)}") from None
    places = [url(export.host, port)] if scrape else []
    if push:
        places.append("OTLP")
    line = f"serving the ranks in {directory.parent} to {' and '.join(places)}."
    messages.announce(line + loopback_advice(export))

    def serve() -> None:
        endpoint.serve(lease, STATUS_PAGE, push=push, sidecar=True)

    server = threading.Thread(target=serve, daemon=True)
    chronicle = Chronicle(directory)
    signal.signal(signal.SIGTERM, _interrupt_once)
    try:
        server.start()
        while server.is_alive():
            time.sleep(0.1)
    except KeyboardInterrupt:
        chronicle.write_verdict()  # SIGKILL may come before the ranks have ended
        _see_the_ranks_out(directory, settings.linger, scrape, push)
        return 0
    finally:
        chronicle.close()
    raise CommandError(f"{directory} was removed")


def _interrupt_once(*_: object) -> None:
    """A scheduler and the job's own script may each pass SIGTERM on."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def _directory_to_serve(export: ExportSettings) -> Path:
    """Ranks that got here first have an endpoint of their own, whose place this one takes."""
    wanted = (export.host, export.port) if "prometheus" in export.exporters else (None, None)
    for path in filter(live_ranks, files.servable_directories(export)):
        address = files.read_address(path)
        can_forward = not (path / OUTBOX).exists() or address.get("otlp") == files.otlp_digest()
        is_at_our_address = (address.get("host"), address.get("port")) == wanted
        if path == files.group_directory(export) or (is_at_our_address and can_forward):
            return path
    return files.sidecar_directory(export)


def _take_over(directory: Path) -> EndpointLease:
    deadline = time.monotonic() + _HANDOVER_SECONDS
    while (lease := EndpointLease.take(directory)) is None:
        if files.has_sidecar(directory) or time.monotonic() > deadline:
            raise OSError("another `otel-train serve` is running on this runtime directory")
        (directory / files.ENDPOINT_YIELD).touch()
        time.sleep(0.005)
    return lease


def _see_the_ranks_out(directory: Path, linger: float, scrape: bool, push: bool) -> None:
    """The pod is ending. Stay until the ranks' last states are delivered, or Ctrl-C."""
    deadline = time.monotonic() + linger
    try:
        while live_ranks(directory) and time.monotonic() < deadline:
            time.sleep(0.1)
        if any(directory.glob("rank-*.json")):
            is_due = {files.PUSHED: push, files.FORWARDED: (directory / OUTBOX).exists()}
            pushes = [name for name in is_due if is_due[name]]
            Delivery(directory, deadline - time.monotonic(), scrape, pushes).wait()
    except KeyboardInterrupt:
        return
