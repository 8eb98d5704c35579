"""Writes run logs as OpenMetrics, for `promtool tsdb create-blocks-from openmetrics`."""

from __future__ import annotations

import re
import shutil
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO

from otel_train.cli.backfill.recorded import Recorded, Series
from otel_train.cli.backfill.replay import snapshots
from otel_train.core.catalogue import METRICS, points
from otel_train.runlog.offline.lifetime import LifetimeWatch
from otel_train.runlog.offline.parser import LogError
from otel_train.runlog.offline.segments import SegmentReader
from otel_train.runlog.offline.sources import Source

MAX_INTERVAL_SECONDS = 30
_LEAST_SAMPLES = 100
_COUNTERS = {metric.prometheus_name for metric in METRICS if metric.counter}
_LABEL_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)


class _Spool:
    """The format wants a metric's samples together, so each metric waits in a file of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._samples: dict[Series, array[float]] = defaultdict(lambda: array("d"))

    def add(self, at: int, series: Series, value: float) -> None:
        self._samples[series].extend((at, value))

    def flush(self) -> None:
        while self._samples:
            (name, labels), numbers = self._samples.popitem()
            pairs = (f'{n}="{_escaped(text)}"' for n, text in labels if _LABEL_NAME.fullmatch(n))
            series = f"{name}{{{','.join(pairs)}}}"
            with open(self._folder / name, "a", encoding="utf-8", errors="replace") as file:
                for at, value in zip(numbers[::2], numbers[1::2], strict=True):
                    file.write(f"{series} {value!r} {at:.0f}\n")

    def write(self, output: IO[str]) -> None:
        for path in sorted(self._folder.iterdir()):
            if path.name in _COUNTERS:
                output.write(f"# TYPE {path.name.removesuffix('_total')} counter\n")
            else:
                output.write(f"# TYPE {path.name} gauge\n")
            with path.open(encoding="utf-8", newline="") as file:
                shutil.copyfileobj(file, output)
        output.write("# EOF\n")


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def _interval(source: Source) -> int:
    """The time between samples: a short run needs them closer together."""
    first, last = source.attempts[0][0], source.attempts[-1][0]
    seconds = last.last_row["at"] + last.clock_offset - first.opening["at"] - first.clock_offset
    return min(max(int(seconds / _LEAST_SAMPLES), 1), MAX_INTERVAL_SECONDS)


def to_openmetrics(sources: Sequence[Source], output: IO[str], reader: SegmentReader) -> None:
    seen: dict[str, Path] = {}
    with tempfile.TemporaryDirectory() as scratch:
        spool = _Spool(Path(scratch))
        for source in sources:
            run_id, interval = source.run_id, _interval(source)
            if (other := seen.setdefault(run_id, source.folder)) != source.folder:
                raise LogError(f"{other} and {source.folder} hold the same run id; export one")
            recorded, watch = Recorded(), LifetimeWatch(source)
            for rank in source.ranks:
                for at, logged in snapshots(watch.rows(rank, reader), interval):
                    snapshot = replace(logged, labels={**logged.labels, "run_id": run_id})
                    for metric in METRICS:
                        for labels, value in points(metric, snapshot):
                            own = tuple({**snapshot.labels, **labels}.items())
                            spool.add(at, (metric.prometheus_name, own), value)
                    for series, value in recorded.add(at, snapshot):
                        spool.add(at, series, value)
                spool.flush()
            life = watch.finish()
            for at, (name, extra), value in chain(recorded.of_run(interval), recorded.at_end(life)):
                spool.add(at, (name, (("run_id", run_id), *extra)), value)
            spool.flush()
        spool.write(output)
