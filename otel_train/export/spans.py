"""Builds spans in the endpoint process, from the times that a rank has taken."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from otel_train.core.incidents import Incident
from otel_train.core.records import Snapshot
from otel_train.core.settings import label_text
from otel_train.export.traces import Attempt, span_id, trace_id
from otel_train.version import __version__

SCOPE = InstrumentationScope("otel_train", __version__)


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def context_of(
    labels: Mapping[str, str],
    restarts: int | None,
    attempt: Attempt,
    global_step: int,
    child: int = 0,
) -> SpanContext:
    trace = trace_id(labels["run_id"], restarts, attempt, global_step)
    span = span_id(trace, labels.get("rank", ""), attempt, child)
    return SpanContext(trace, span, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))


def spans_of(batch: Mapping[str, Any], resource: Resource) -> Iterator[ReadableSpan]:
    """For each step of a file in the outbox, the rank's span and then its children."""
    labels, restarts, attempt = batch["labels"], batch["restarts"], Attempt(*batch["attempt"])
    common: dict[str, Any] = {"resource": resource, "instrumentation_scope": SCOPE}
    for step in batch["steps"]:
        number, end = step["global_step"], nanoseconds(step["ended_at"])
        lengths = [(phase, nanoseconds(seconds)) for phase, seconds in step["phases"]]
        at = end - sum(length for _, length in lengths)
        attributes = {**labels, "train.global_step": number}
        own = {f"train.{name}": float(value) for name, value in step["figures"].items()}
        own |= {"train.skipped": True} if step["skipped"] else {}
        whole = context_of(labels, restarts, attempt, number)
        yield ReadableSpan(
            "step", whole, attributes=attributes | own, start_time=at, end_time=end, **common
        )
        attributes |= {"train.phase.summed": True} if step["is_summed"] else {}
        for child, (phase, length) in enumerate(lengths, 1):
            context = context_of(labels, restarts, attempt, number, child)
            times: dict[str, Any] = {"start_time": at, "end_time": (at := at + length)}
            yield ReadableSpan(phase, context, whole, attributes=attributes, **times, **common)


def unfinished_span(
    incident: Incident, rank: Snapshot, attempt: Attempt, resource: Resource
) -> ReadableSpan:
    """The step that a rank has ended in. It gave no record of that, so there are no children."""
    number = (rank.global_step or 0) + 1
    began_at = rank.last_step_time or rank.start_time or incident.began_at
    ended_at = incident.began_at if incident.is_fatal else time.time() - (rank.age_seconds or 0)
    return ReadableSpan(
        "step",
        context_of(rank.labels, rank.restarts, attempt, number),
        resource=resource,
        attributes={**rank.labels, "train.global_step": number},
        status=Status(StatusCode.ERROR, label_text(incident.summary)),
        start_time=nanoseconds(began_at),
        end_time=nanoseconds(max(ended_at, began_at)),
        instrumentation_scope=SCOPE,
    )
