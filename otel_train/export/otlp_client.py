"""Makes one OTLP request and gives the collector's answer.

The SDK's exporters read the standard variables and encode the data. But they tell nothing of
the answer, and retry by rules that differ between releases. So each is given a transport that
keeps the answer, and tells the exporter that all went well.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from importlib import metadata
from types import SimpleNamespace
from typing import Any

from opentelemetry.sdk.metrics.export import MetricsData
from opentelemetry.sdk.version import __version__ as sdk_version

from otel_train.core.settings import otlp_package
from otel_train.export import otlp_answers
from otel_train.export.otlp_answers import Answer

_EXPORTERS = {
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "logs": ("log_exporter", "OTLPLogExporter"),
}
_ANSWER_BYTES = 4 * 2**20


def imported(package: str, name: str) -> Any:
    """Before OpenTelemetry 1.46, the names of its modules for logs began with an underscore."""
    is_old = tuple(map(int, sdk_version.split(".")[:2])) < (1, 46)
    prefix = "_" if is_old and name.startswith("log") else ""
    return importlib.import_module(f"{package}.{prefix}{name}")


class Client:
    """The exporter of one signal. It is made late, so that a bad setting only fails a push."""

    def __init__(self, signal: str, timeout: float | None = None) -> None:
        self._signal = signal
        self._timeout = timeout
        self._exporter: Any = None
        self._answers: list[Answer] = []

    def load(self) -> Any:
        module, name = _EXPORTERS[self._signal]
        return getattr(imported(otlp_package(self._signal), module), name)

    def send(self, data: Any) -> Answer:
        is_reused = self._exporter is not None
        answer = self._export(data)
        # A connection that has lain idle may have been dropped on the way.
        return self._export(data) if is_reused and answer.kind == "connection" else answer

    def send_nothing(self) -> Answer:
        """A collector answers an empty request as it would a full one."""
        return self.send(MetricsData([]) if self._signal == "metrics" else [])

    def _export(self, data: Any) -> Answer:
        try:
            self._exporter = self._exporter or self._new_exporter()
            self._exporter.export(data)
            if not self._answers:
                raise ValueError("the data is too large, or cannot be encoded")
        except Exception as error:
            return otlp_answers.of_error(error, is_transient=False)
        answer = self._answers.pop()
        if answer.retry_after is not None:
            # A gRPC channel that has failed would go by a back-off of its own.
            self._exporter.shutdown()
            self._exporter = None
        return answer

    def _new_exporter(self) -> Any:
        if otlp_package(self._signal).endswith(".grpc"):
            exporter = self.load()(timeout=self._timeout)
            call = functools.partial(self._call, exporter._client.Export)
            exporter._client = SimpleNamespace(Export=call)
            return exporter
        session = self._new_session()
        session.request = functools.partial(self._post, session.request)
        return self.load()(session=session, timeout=self._timeout)

    def _new_session(self) -> Any:
        """An exporter that is given a session no longer asks a credential provider for one."""
        if name := self._variable("OTEL_PYTHON_EXPORTER_OTLP_HTTP_{}CREDENTIAL_PROVIDER"):
            providers = metadata.entry_points(group="opentelemetry_otlp_credential_provider")
            return providers[name].load()()
        return importlib.import_module("requests").Session()

    def _variable(self, pattern: str) -> str | None:
        names = (pattern.format(part) for part in (f"{self._signal.upper()}_", ""))
        return next(filter(None, map(os.environ.get, names)), None)

    def _call(self, export: Callable[..., Any], **options: Any) -> None:
        try:
            self._answers.append(otlp_answers.of_reply(self._signal, export(**options)))
        except importlib.import_module("grpc").RpcError as error:
            self._answers.append(otlp_answers.of_grpc_error(self._signal, error))

    def _post(self, request: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        requests = importlib.import_module("requests")
        # A redirect would carry the headers, and a key among them, to another host.
        options |= {"allow_redirects": False, "stream": True}
        # requests would put REQUESTS_CA_BUNDLE, which many images set, ahead of the session's own.
        if trusted := self._variable("OTEL_EXPORTER_OTLP_{}CERTIFICATE"):
            options["verify"] = trusted
        try:
            with request(*arguments, **options) as response:
                body = b""
                with contextlib.suppress(requests.RequestException):  # the status still holds
                    for chunk in response.iter_content(2**16):
                        if len(body := body + chunk) > _ANSWER_BYTES:
                            break
            status, headers = response.status_code, response.headers
            self._answers.append(otlp_answers.of_http(self._signal, status, headers, body))
        except Exception as error:
            is_transient = isinstance(error, requests.ConnectionError | requests.Timeout)
            self._answers.append(otlp_answers.of_error(error, is_transient=is_transient))
        accepted = requests.Response()
        accepted.status_code = 200
        return accepted
