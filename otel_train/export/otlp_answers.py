"""What a collector's answer to a push means, by the OTLP specification. It needs the extra."""

from __future__ import annotations

import contextlib
import importlib
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

from otel_train.core import formats, messages
from otel_train.core.known_secrets import excerpt

# The protobuf package and service of each signal, and what it counts rejections in.
_SIGNALS = {
    "metrics": ("metrics", "Metrics", "data point"),
    "traces": ("trace", "Trace", "span"),
    "logs": ("logs", "Logs", "log record"),
}
_RETRIED_HTTP = (429, 502, 503, 504)
_RETRIED_GRPC = (
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
    "DATA_LOSS",
)
_LONGEST_WAIT_SECONDS = 24 * 3600.0
_REASON_LENGTH = 300

_CHECK_ADDRESS = "Start the collector, or correct OTEL_EXPORTER_OTLP_ENDPOINT."
_NO_PIPELINE = "The collector has no {signal} pipeline, or the endpoint's address is wrong."
_CHECK_KEY = "Check the key in OTEL_EXPORTER_OTLP_HEADERS."
_ADVICE: dict[int | str, str] = {
    401: _CHECK_KEY,
    403: _CHECK_KEY,
    404: _NO_PIPELINE,
    413: "Raise the collector's limit on the size of a request.",
    "UNAUTHENTICATED": _CHECK_KEY,
    "PERMISSION_DENIED": _CHECK_KEY,
    "UNIMPLEMENTED": _NO_PIPELINE,
    "UNAVAILABLE": _CHECK_ADDRESS,
}


class Answer(NamedTuple):
    """With its defaults, all was taken."""

    kind: str = ""  # one of a few, such as "HTTP 404"
    cause: str = ""  # sentences for the user
    is_failure: bool = False  # or else `cause` is a mere warning
    # None if the data must not be sent again, and otherwise the wait that was asked for.
    retry_after: float | None = None


def of_error(error: Exception, *, is_transient: bool) -> Answer:
    """There was no answer. What is not transient is a fault in the settings or in the data."""
    if not is_transient:
        cause = f"The request could not be made ({formats.printable(messages.describe(error))})."
        return Answer("request", f"{cause} Check the OTEL_EXPORTER_OTLP_* variables.", True)
    # requests buries the cause, such as a refusal or a bad certificate, under three wrappers.
    first: BaseException = error
    while deeper := first.__cause__ or first.__context__:
        first = deeper
    cause = f"No answer ({formats.printable(messages.describe(first))}). {_CHECK_ADDRESS}"
    return Answer("connection", cause, True, 0.0)


def of_http(signal: str, status: int, headers: Mapping[str, str], body: bytes) -> Answer:
    media_type = headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if 200 <= status < 300:
        if media_type == "text/html" and body.lstrip().startswith(b"<"):
            cause = "The answer is a web page. Correct OTEL_EXPORTER_OTLP_ENDPOINT."
            return Answer("page", cause, True)
        package, service, _ = _SIGNALS[signal]
        module = f"opentelemetry.proto.collector.{package}.v1.{package}_service_pb2"
        reply = _parsed(module, f"Export{service}ServiceResponse", media_type, body)
        return Answer() if reply is None else of_reply(signal, reply)
    details = _parsed("google.rpc.status_pb2", "Status", media_type, body)
    reason = (details and details.message) or body.decode(errors="replace")
    if 300 <= status < 400:
        reason = f"moved to {headers.get('Location')}"
    wait = _retry_after(headers) if status in _RETRIED_HTTP else None
    return _failure(signal, f"HTTP {status}", status, reason, wait)


def of_grpc_error(signal: str, error: Any) -> Answer:
    code, wait = error.code().name, None
    packed = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b"")
    status = _parsed("google.rpc.status_pb2", "Status", "", packed)
    info = importlib.import_module("google.rpc.error_details_pb2").RetryInfo()
    if status and any(detail.Unpack(info) for detail in status.details):
        wait = info.retry_delay.ToNanoseconds() / 1e9
    if code in _RETRIED_GRPC:
        wait = wait or 0.0
    elif code != "RESOURCE_EXHAUSTED":  # from which a server recovers only if it says when
        wait = None
    return _failure(signal, f"gRPC {code}", code, error.details() or "", wait)


def of_reply(signal: str, reply: Any) -> Answer:
    """A success may be partial. What it rejects is never sent again."""
    noun, partial = _SIGNALS[signal][2], reply.partial_success
    reason = _quoted(partial.error_message)
    if (rejected := getattr(partial, f"rejected_{noun.replace(' ', '_')}s")) > 0:
        cause = f"The collector rejected {formats.count(rejected, noun)}{reason}."
        return Answer("partial", cause, True)
    return Answer("warning", f"The collector took all, but warns{reason}.") if reason else Answer()


def _failure(signal: str, kind: str, code: int | str, reason: str, wait: float | None) -> Answer:
    cause = f"{kind}{_quoted(reason)}. {_ADVICE.get(code, '').format(signal=signal)}".strip()
    return Answer(kind, cause, True, wait and min(max(wait, 0.0), _LONGEST_WAIT_SECONDS))


def _quoted(reason: str) -> str:
    """A server's words may echo a key, or drive a terminal."""
    text = formats.printable(" ".join(excerpt(reason, _REASON_LENGTH).split()))
    return f' ("{text}")' if text else ""


def _parsed(module: str, name: str, media_type: str, body: bytes) -> Any:
    """The protobuf message, or None: proxies and some stores answer in plain text."""
    message = getattr(importlib.import_module(module), name)()
    json_format = importlib.import_module("google.protobuf.json_format")
    with contextlib.suppress(Exception):
        if media_type == "application/json":
            return json_format.Parse(body, message, ignore_unknown_fields=True)
        return message.FromString(body)
    return None


def _retry_after(headers: Mapping[str, str]) -> float:
    """Seconds, or a date. That is read against the server's clock, which may not be ours."""
    text = headers.get("Retry-After", "").strip()
    if text.isascii() and text.replace(".", "", 1).isdigit():
        return float(text)
    with contextlib.suppress(ValueError, OverflowError):
        if until := parsedate_tz(text):
            now = parsedate_tz(headers.get("Date", ""))
            return mktime_tz(until) - (mktime_tz(now) if now else time.time())
    return 0.0
