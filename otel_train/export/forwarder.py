"""Sends the ranks' incidents and traces over OTLP, on a thread of the endpoint process."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from otel_train.export.collection import node_resource
from otel_train.export.directory import FORWARDED, read_json, write_json
from otel_train.export.incident_files import INCIDENTS, OBSERVED
from otel_train.export.incident_logs import log_record
from otel_train.export.otlp import Sender, Worker
from otel_train.export.outbox import ATTEMPT, OUTBOX, SENT, SIGNALS, STEPS
from otel_train.export.rank_files import RankProcess, RankReader
from otel_train.export.spans import spans_of, unfinished_span
from otel_train.export.traces import Attempt

_INTERVAL_SECONDS = 1.0
# Well within the 4 MB that a gRPC server takes by default.
_SPANS_IN_A_REQUEST = 2048
# Among the ids of what has been sent: the span of the step that the rank ended in.
_LAST_SPAN = "last span"


class Forwarder(Worker):
    """Sends each incident and each trace once, for the ranks that have asked for them."""

    def __init__(self, directory: Path) -> None:
        self._outbox = directory / OUTBOX
        self._resource = node_resource(directory)
        self._senders = {signal: Sender(signal) for signal in ("logs", "traces")}
        self._ranks = RankReader(directory)
        self._ends = 0
        # For each rank with nothing left to send, how things stood when that was found.
        self._settled: dict[str, object] = {}
        super().__init__(directory / FORWARDED, _INTERVAL_SECONDS)

    def push_now(self) -> None:
        self._ends += 1
        super().push_now()

    def _prepare(self) -> None:
        for path in self._outbox.glob(f"*{SIGNALS}"):
            for signal in read_json(path):
                self._senders[signal].load()

    def _deliver(self) -> tuple[float, bool | None]:
        read_at = time.monotonic()
        results = [*self._send_incidents(), *self._send_traces()]
        self._sweep()
        return read_at, all(results) if results else None

    def _send_incidents(self) -> Iterator[bool]:
        """Those that fail are tried again, for as long as their rank is on show."""
        settled, self._settled = self._settled, {}
        for path in self._outbox.glob(f"*{SIGNALS}"):
            files = (self._outbox.with_name(path.stem + end) for end in (INCIDENTS, OBSERVED))
            state = self._ends, *map(_modified_at, files)
            if state != settled.get(path.stem):
                process = self._ranks.process(path.stem)
                if process is None or "rank" not in process.snapshot.labels:
                    continue
                for is_sent in self._send_new(process, read_json(path) or ()):
                    yield is_sent
                    if not is_sent:
                        return
            self._settled[path.stem] = state

    def _send_new(self, process: RankProcess, signals: Collection[str]) -> Iterator[bool]:
        # In a file, so that an endpoint that is started again sends nothing twice.
        path = self._outbox / f"{process.stem}{SENT}"
        rank, is_traced = process.snapshot, "traces" in signals
        attempt = Attempt(*read_json(path.with_suffix(ATTEMPT)) or ())
        current = {_LAST_SPAN, *(incident.id for incident in process.incidents)}
        sent = [name for name in read_json(path) or () if name in current]
        for incident in process.incidents if "logs" in signals else ():
            if incident.id not in sent:
                record = log_record(incident, rank, attempt if is_traced else None, self._resource)
                yield self._senders["logs"].send([record])
                sent.append(incident.id)
                write_json(path, sent)
        ends = [i for i in process.incidents if i.is_fatal or i.is_open_stall]
        if is_traced and ends and rank.state != "running" and _LAST_SPAN not in sent:
            yield self._senders["traces"].send(
                [unfinished_span(ends[-1], rank, attempt, self._resource)]
            )
            write_json(path, [*sent, _LAST_SPAN])

    def _send_traces(self) -> list[bool]:
        """The exporter has tried again by the time that it fails, so a failed file is dropped."""
        results: list[bool] = []
        for path in sorted(self._outbox.glob(f"*{STEPS}"), key=lambda path: path.suffixes):
            batch = read_json(path)
            path.unlink(missing_ok=True)
            spans = list(spans_of(batch, self._resource)) if batch else []
            for start in range(0, len(spans), _SPANS_IN_A_REQUEST):
                request = spans[start : start + _SPANS_IN_A_REQUEST]
                results.append(self._senders["traces"].send(request))
                if not results[-1]:
                    return results
        return results

    def _sweep(self) -> None:
        """Remove the files of ranks that are no longer on show."""
        for path in self._outbox.glob("rank-*"):
            if not (self._outbox.parent / f"{path.name.partition('.')[0]}.lock").exists():
                with contextlib.suppress(OSError):
                    path.unlink()


def _modified_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
