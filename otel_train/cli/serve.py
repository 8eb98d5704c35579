"""Run the node's endpoint in the foreground, as a sidecar that outlives the ranks."""

from __future__ import annotations

import argparse
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

from otel_train import messages
from otel_train.cli import CommandError
from otel_train.export import directory as files
from otel_train.export import endpoint
from otel_train.export.node import loopback_advice, otlp_is_installed, wait_for_delivery
from otel_train.export.rank_files import live_ranks
from otel_train.export.seat import Seat, url
from otel_train.faults import Faults
from otel_train.settings import check_port, read_settings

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
        # Ranks that got here first have an endpoint of their own, whose place this one takes.
        directory = files.group_directory(export)
        if not live_ranks(directory):
            directory = files.sidecar_directory(export)
        files.prepare(directory)
        seat = _take_over(directory)
        port = seat.listen(export.host, export.port, patient=True, exact=True) if scrape else 0
    except (OSError, ValueError) as error:
        place = f"{export.host}:{export.port}"
        raise CommandError(f"cannot serve on {place}: {messages.describe(error)}") from None
    places = [url(export.host, port)] * scrape + ["OTLP"] * push
    line = f"serving the ranks in {directory.parent} to {' and '.join(places)}."
    messages.announce(line + loopback_advice(export))

    def serve() -> None:
        endpoint.serve(seat, push=push, sidecar=True)

    server = threading.Thread(target=serve, daemon=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        server.start()
        while server.is_alive():
            time.sleep(0.1)
    except KeyboardInterrupt:
        _see_the_ranks_out(directory, settings.linger, scrape, push)
        return 0
    raise CommandError(f"{directory} was removed")


def _take_over(directory: Path) -> Seat:
    deadline = time.monotonic() + _HANDOVER_SECONDS
    while (seat := Seat.take(directory)) is None:
        if files.has_sidecar(directory) or time.monotonic() > deadline:
            raise OSError("another `otel-train serve` is running on this runtime directory")
        (directory / files.ENDPOINT_YIELD).touch()
        time.sleep(0.005)
    return seat


def _see_the_ranks_out(directory: Path, linger: float, scrape: bool, push: bool) -> None:
    """The pod is ending. Stay until the ranks' last states are delivered, or a second signal."""
    deadline = time.monotonic() + linger
    try:
        while live_ranks(directory) and time.monotonic() < deadline:
            time.sleep(0.1)
        if any(directory.glob("rank-*.json")):
            wait_for_delivery(directory, deadline - time.monotonic(), scrape=scrape, push=push)
    except KeyboardInterrupt:
        return
