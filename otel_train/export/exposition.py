"""Writes what the SDK has collected in Prometheus's text format.

The text is that of OpenTelemetry's Prometheus exporter, which takes longer than the collection
itself, since it works out every label of every series again for each scrape.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opentelemetry.sdk.metrics.export import MetricsData
from prometheus_client.utils import floatToGoString

from otel_train.core.catalogue import METRICS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BY_NAME = {metric.name: metric for metric in METRICS}


def exposition(data: MetricsData | None) -> bytes:
    """The resource as `target_info`, and then each metric of the catalogue that has a value."""
    return b"" if data is None else "".join(_lines(data)).encode()


def _lines(data: MetricsData) -> Iterator[str]:
    [collected] = data.resource_metrics
    resource = {
        _label_name(key): value if isinstance(value, str) else json.dumps(value, default=str)
        for key, value in collected.resource.attributes.items()
    }
    yield _header("target_info", "Target metadata", "gauge")
    yield f"target_info{{{_labels(sorted(resource), resource)}}} 1.0\n"
    for found in (metric for scope in collected.scope_metrics for metric in scope.metrics):
        if (metric := _BY_NAME.get(found.name)) is None:
            continue  # one of the SDK's about itself
        name = metric.prometheus_name
        points: Sequence[Any] = found.data.data_points
        yield _header(name, metric.description, "counter" if metric.counter else "gauge")
        keys = sorted({key for point in points for key in point.attributes}, key=_label_name)
        for point in points:
            yield f"{name}{{{_labels(keys, point.attributes)}}} {floatToGoString(point.value)}\n"


def _header(name: str, description: str, kind: str) -> str:
    return f"# HELP {name} {description}\n# TYPE {name} {kind}\n"


def _labels(keys: Sequence[str], attributes: Mapping[str, str]) -> str:
    """A label that only other series of the metric have is empty."""
    return ",".join([_label(key, attributes.get(key, "")) for key in keys])


@functools.lru_cache(4096)
def _label(key: str, text: str) -> str:
    escaped = text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
    return f'{_label_name(key)}="{escaped}"'


@functools.lru_cache(256)
def _label_name(key: str) -> str:
    return re.sub(r"[^a-zA-Z0-9]+", "_", re.sub(r"^\d", "_", key))
