"""Reads ranks back from an endpoint."""

from __future__ import annotations

import http.client
import math
import urllib.parse
import urllib.request
from collections import defaultdict
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from otel_train.core import launch
from otel_train.core.catalogue import METRICS, RANK_LABELS
from otel_train.core.records import Snapshot

_BY_NAME = {metric.prometheus_name: metric for metric in METRICS}
_MAX_BYTES = 256 << 20


def get(url: str, timeout: float = 3.0) -> str:
    """Raises OSError, with the cause, if `url` gives no text."""
    try:
        is_local = launch.is_loopback(urllib.parse.urlsplit(url).hostname or "")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
        request = urllib.request.Request(url, headers={"User-Agent": "otel-train"})
        with opener.open(request, timeout=timeout) as response:
            return str(response.read(_MAX_BYTES).decode())
    except (ValueError, http.client.HTTPException) as error:
        raise OSError(f"its answer is not text over HTTP ({error})") from None


def fetch(url: str, timeout: float = 3.0) -> list[Snapshot]:
    """Raises OSError, with the cause, if `url` gives no metrics."""
    try:
        return parse(get(url, timeout))
    except ValueError as error:
        raise OSError(f"its answer is not in Prometheus's text format ({error})") from None


def parse(text: str) -> list[Snapshot]:
    ranks: dict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = {name: text for name, text in sample.labels.items() if text}
            if (metric := _BY_NAME.get(sample.name)) is None or "rank" not in labels:
                continue
            fields = ranks[labels.get("run_id", ""), int(labels["rank"])]
            fields["labels"] = {name: labels[name] for name in RANK_LABELS if name in labels}
            if metric.is_info:
                fields[metric.field] = labels
            elif metric.by is None:
                is_step = metric.unit == "{step}" and math.isfinite(sample.value)
                fields[metric.field] = int(sample.value) if is_step else sample.value
            elif not metric.choices:
                fields.setdefault(metric.field, {})[labels.get(metric.by)] = sample.value
            elif sample.value:
                fields[metric.field] = labels.get(metric.by)
    return [Snapshot(**fields) for _, fields in sorted(ranks.items())]
