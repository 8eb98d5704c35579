"""Sends the ranks' incidents and traces over OTLP, on a thread of the endpoint process."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from otel_train.export.collection import node_resource
from otel_train.export.directory import FORWARDED, read_json, write_json
from otel_train.export.incident_files import INCIDENTS, OBSERVED
from otel_train.export.incident_logs import log_record
from otel_train.export.otlp import Worker
from otel_train.export.outbox import ATTEMPT, OUTBOX, SENT, SIGNALS, STEPS
from otel_train.export.rank_files import RankProcess, RankReader
from otel_train.export.spans import spans_of, unfinished_span
from otel_train.export.traces import Attempt

_INTERVAL_SECONDS = 1.0
# Well within the 4 MB that a gRPC server takes by default.
_SPANS_IN_A_REQUEST = 2048
# Among the ids of what has been sent: the span of the step that the rank ended in.
_LAST_SPAN = "last span"


class _Parcel(NamedTuple):
    """Something to send. It stays in the files until it is taken or refused for good."""

    name: str
    signal: str
    items: Callable[[], Sequence[Any]]
    remove: Callable[[], None]


@dataclass
class _Progress:
    failures: int = 0
    done: int = 0  # how many of its items


class Forwarder(Worker):
    """Sends each incident and each trace once, for the ranks that have asked for them."""

    def __init__(self, directory: Path) -> None:
        self._outbox = directory / OUTBOX
        self._resource = node_resource(directory)
        self._ranks = RankReader(directory)
        self._ends = 0
        # For each rank with nothing left to send, how things stood when that was found.
        self._settled: dict[str, object] = {}
        self._progress: dict[str, _Progress] = {}
        super().__init__(directory / FORWARDED, _INTERVAL_SECONDS, ["logs", "traces"])

    def push_now(self) -> None:
        self._ends += 1
        super().push_now()

    def _prepare(self) -> None:
        for path in self._outbox.glob(f"*{SIGNALS}"):
            for signal in read_json(path):
                self._senders[signal].client.load()

    def _deliver(self) -> float | None:
        read_at, has_sent = time.monotonic(), False
        parcels = [*self._incidents(), *self._steps()]
        self._progress = {p.name: self._progress.get(p.name, _Progress()) for p in parcels}
        # What has failed goes last, so that it cannot hold up the rest.
        for parcel in sorted(parcels, key=lambda parcel: self._progress[parcel.name].failures):
            if not self._senders[parcel.signal].seconds_to_wait:
                self._send(parcel, self._progress[parcel.name])
                has_sent = True
        self._sweep()
        return read_at if has_sent else None

    def _send(self, parcel: _Parcel, progress: _Progress) -> None:
        try:
            items = parcel.items()
        except Exception as error:
            self._tell_of(error)
            items = []
        while request := items[progress.done : progress.done + _SPANS_IN_A_REQUEST]:
            if not self._senders[parcel.signal].send(request):
                progress.failures += 1
                return
            progress.done += len(request)
        parcel.remove()

    def _incidents(self) -> Iterator[_Parcel]:
        settled, self._settled = self._settled, {}
        for path in self._outbox.glob(f"*{SIGNALS}"):
            files = (self._outbox.with_name(path.stem + end) for end in (INCIDENTS, OBSERVED))
            state = self._ends, *map(_modified_at, files)
            if state != settled.get(path.stem):
                process = self._ranks.process(path.stem)
                if process is None or "rank" not in process.snapshot.labels:
                    continue
                if parcels := list(self._unsent(process, read_json(path) or ())):
                    yield from parcels
                    continue
            self._settled[path.stem] = state

    def _unsent(self, process: RankProcess, signals: Collection[str]) -> Iterator[_Parcel]:
        # In a file, so that an endpoint that is started again sends nothing twice.
        path = self._outbox / f"{process.stem}{SENT}"
        rank, resource = process.snapshot, self._resource
        traced = None
        if "traces" in signals:
            traced = Attempt(*read_json(path.with_suffix(ATTEMPT)) or ())
        current = {_LAST_SPAN, *(incident.id for incident in process.incidents)}
        sent = [name for name in read_json(path) or () if name in current]

        def parcel(name: str, signal: str, item: Callable[[], Any]) -> _Parcel:
            def remove() -> None:
                sent.append(name)
                write_json(path, sent)

            return _Parcel(f"{process.stem} {name}", signal, lambda: [item()], remove)

        for incident in process.incidents if "logs" in signals else ():
            if incident.id not in sent:
                yield parcel(
                    incident.id, "logs", partial(log_record, incident, rank, traced, resource)
                )
        ends = [i for i in process.incidents if i.is_fatal or i.is_open_stall]
        if traced and ends and rank.state != "running" and _LAST_SPAN not in sent:
            yield parcel(
                _LAST_SPAN, "traces", partial(unfinished_span, ends[-1], rank, traced, resource)
            )

    def _steps(self) -> Iterator[_Parcel]:
        for path in sorted(self._outbox.glob(f"*{STEPS}"), key=lambda path: path.suffixes):
            remove = partial(path.unlink, missing_ok=True)
            yield _Parcel(path.name, "traces", partial(self._spans_in, path), remove)

    def _spans_in(self, path: Path) -> Sequence[Any]:
        batch = read_json(path)
        return list(spans_of(batch, self._resource)) if batch else []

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
