"""The host's TCP losses, and the errors and link drops of its InfiniBand ports."""

from __future__ import annotations

import contextlib
import math
import time
from pathlib import Path

from otel_train.core.faults import Faults
from otel_train.core.network import LINK_DROP, OUT_OF_ORDER, PORT_ERROR, RETRANSMISSION
from otel_train.core.records import Facts
from otel_train.core.sources import Source
from otel_train.core.threads import Errands

NET = Path("/proc/net")
ADAPTERS = Path("/sys/class/infiniband")
# Each of a port's files is a question to the adapter's firmware, which may never answer.
PORT_SECONDS = 4.0
STALE_SECONDS = 30.0
# The file, the table in it and the column.
_TCP_COUNTERS = {
    RETRANSMISSION: ("snmp", "Tcp:", "RetransSegs"),
    OUT_OF_ORDER: ("netstat", "TcpExt:", "TCPOFOQueue"),
}
# Faults of the port's own link. Left out are the counters of congestion, and
# `port_rcv_remote_physical_errors`, whose packets were damaged on some other link.
_PORT_COUNTERS = {
    "link_downed": LINK_DROP,
    "link_error_recovery": PORT_ERROR,
    "local_link_integrity_errors": PORT_ERROR,
    "port_rcv_errors": PORT_ERROR,
    "symbol_error": PORT_ERROR,
}


class NetworkErrors(Source):
    """Counts the host's TCP and InfiniBand errors since the run began."""

    def __init__(self, faults: Faults) -> None:
        self._last: dict[Path, int] = {}
        self._totals: dict[str, tuple[float, int]] = {}  # by kind, with when it was last read
        self._ports_due_at = -math.inf
        self._errands: Errands[None] = Errands("otel-train-infiniband")

    def poll(self, facts: Facts) -> None:
        if not facts.placement.is_first_on_node:
            return
        for kind, (name, table, column) in _TCP_COUNTERS.items():
            with contextlib.suppress(OSError, ValueError):
                rows = (NET / name).read_text(encoding="ascii").splitlines()
                columns, counts = (row.split() for row in rows if row.startswith(table))
                self._count(kind, NET / name, int(counts[columns.index(column)]))
        if time.monotonic() >= self._ports_due_at:
            self._ports_due_at = time.monotonic() + PORT_SECONDS
            with contextlib.suppress(OSError):
                if any(ADAPTERS.iterdir()):
                    self._errands.run(self._read_ports, 0.0)

    def _read_ports(self) -> None:
        """A driver may lack a file, refuse it, or write "N/A (no PMA)" in it."""
        with contextlib.suppress(OSError):
            for folder in ADAPTERS.glob("*/ports/*/counters"):
                for name, kind in _PORT_COUNTERS.items():
                    with contextlib.suppress(OSError, ValueError):
                        self._count(kind, folder / name, int((folder / name).read_bytes()))
        self.cpu_seconds += time.thread_time()

    def _count(self, kind: str, file: Path, count: int) -> None:
        """The kernel counts from its own start, or from when the fabric's manager last reset it."""
        last, self._last[file] = self._last.get(file, count), count
        _, total = self._totals.get(kind, (0.0, 0))
        self._totals[kind] = time.monotonic(), total + (count - last if count >= last else count)

    def values(self) -> dict[str, dict[str, int]]:
        oldest, totals = time.monotonic() - STALE_SECONDS, self._totals.copy()
        return {"network_errors": {kind: n for kind, (at, n) in totals.items() if at > oldest}}


SOURCE = NetworkErrors
