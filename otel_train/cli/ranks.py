"""Reads ranks back from their series, be those an endpoint's text or Prometheus's answer."""

from __future__ import annotations

import math
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from otel_train.core.catalogue import METRICS, RANK_LABELS, Metric
from otel_train.core.records import Snapshot

BY_NAME = {metric.prometheus_name: metric for metric in METRICS}
_LABEL = re.compile(r'(\w+)="([^"\\]*(?:\\.[^"\\]*)*)"')
_ESCAPE = re.compile(r"\\(.)")
_SAMPLE = re.compile(r"[A-Za-z_:][\w:]*(\{.*\}\s*|\s+)([-+.\d]\S*|NaN|Inf)(\s+-?\d+)?\s*")


def add(fields: dict[str, Any], metric: Metric, labels: Mapping[str, str], value: float) -> None:
    """Put one sample among the fields of a Snapshot."""
    if metric.by is None:
        if metric.is_info:
            fields[metric.field] = labels
        elif math.isfinite(value):
            fields[metric.field] = int(value) if metric.unit == "{step}" else value
    elif not metric.choices:
        fields.setdefault(metric.field, {})[sys.intern(labels.get(metric.by, ""))] = value
    elif value:
        fields[metric.field] = labels.get(metric.by)


def parse(text: str) -> list[Snapshot]:
    """Raises ValueError if it is not Prometheus's text format.

    prometheus_client's parser takes over ten times as long, since it reads each line's labels anew.
    """
    ranks: dict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    known: dict[str, tuple[dict[str, str], dict[str, Any]]] = {}
    for line in text.split("\n"):
        name, _, rest = line.partition("{")
        if (metric := BY_NAME.get(name)) is None:
            if line.strip()[:1] not in ("", "#") and not _SAMPLE.fullmatch(line):
                raise ValueError(f"{line[:40]!r} is no sample")
            continue
        written, _, value = rest.rpartition("}")
        if metric.choices and value == " 0.0":
            continue
        if written not in known:
            labels = _labels(written)
            if "rank" not in labels:
                continue
            fields = ranks[labels.get("run_id", ""), int(labels["rank"])]
            if "labels" not in fields:
                fields["labels"] = {name: labels[name] for name in RANK_LABELS if name in labels}
            known[written] = labels, fields
        labels, fields = known[written]
        add(fields, metric, labels, float(value.strip().partition(" ")[0]))
    return [Snapshot(**fields) for _, fields in sorted(ranks.items())]


def _labels(written: str) -> dict[str, str]:
    labels = {name: text for name, text in _LABEL.findall(written) if text}
    if "\\" not in written:
        return labels
    return {
        name: _ESCAPE.sub(lambda found: found[1].replace("n", "\n"), text)
        for name, text in labels.items()
    }
