"""The node's endpoint: serves the ranks' files for as long as they are worth serving."""

from __future__ import annotations

import math
import os
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from otel_train.export import claims
from otel_train.export.directory import (
    ENDED_SECONDS,
    ENDPOINT_ADDRESS,
    otlp_digest,
    read_address,
    write_json,
)
from otel_train.export.lease import EndpointLease
from otel_train.export.node_record import NodeRecord
from otel_train.export.outbox import OUTBOX
from otel_train.export.rank_files import live_ranks
from otel_train.export.watchdog import Watchdog

_POLL_SECONDS = 0.2
_SWEEP_SECONDS = 30.0
# For the directories of other jobs, of which a scheduler's node may have thousands.
_FULL_SWEEP_SECONDS = 600.0


def serve(lease: EndpointLease, page: str | None, *, push: bool, sidecar: bool = False) -> None:
    """Return when the lease is gone or asked for, or, but for a sidecar, when no rank is left.

    `page` is as ScrapeServer takes it.
    """
    from otel_train.export.otlp import Pusher, Worker
    from otel_train.export.scrape import ScrapeServer

    directory = lease.directory
    workers: list[Worker] = [Pusher(directory)] if push else []
    is_forwarding = False
    server = ScrapeServer(lease.listener, directory, page) if lease.listener else None
    if server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        about = {"pid": os.getpid(), "sidecar": sidecar, "otlp": otlp_digest()}
        write_json(directory / ENDPOINT_ADDRESS, read_address(directory) | about)
        record, watchdog = NodeRecord(directory.parent), Watchdog(directory)
        live: set[str] = set()
        known: set[Path] = set()
        busy_at = time.monotonic()
        swept_at = fully_swept_at = -math.inf
        while lease.is_held() and (sidecar or not lease.is_asked_for()):
            was_live, live, now = live, live_ranks(directory), time.monotonic()
            was_known, known = known, set(directory.glob("rank-*.json"))
            if not is_forwarding and known - was_known and (directory / OUTBOX).exists():
                from otel_train.export.forwarder import Forwarder

                workers.append(Forwarder(directory))
                is_forwarding = True
            watchdog.poll({path.stem for path in known}, live)
            # A run so short that it was never seen alive ends too.
            if was_live - live or {p.stem for p in known - was_known} - live:
                for worker in workers:
                    worker.push_now()
            busy_at = now if live else busy_at
            idle = now - busy_at > ENDED_SECONDS + 1 and not sidecar
            if idle or now - swept_at > _SWEEP_SECONDS:
                record.take_in(directory)
                claims.delete_old(directory)
                swept_at = now
            if idle or now - fully_swept_at > _FULL_SWEEP_SECONDS:
                record.tidy()
                fully_swept_at = now
            if idle:
                return
            time.sleep(_POLL_SECONDS)
    finally:
        if server:
            server.shutdown()
        for worker in workers:
            worker.stop()
        lease.release()


def main(arguments: Sequence[str]) -> None:
    """The helper process, which inherits its lease from the rank that started it."""
    directory, lock, listener, push, page = arguments
    lease = EndpointLease(Path(directory), int(lock))
    if listener:
        lease.listener = socket.socket(fileno=int(listener))
    serve(lease, page or None, push=bool(push))
