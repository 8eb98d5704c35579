"""DeepEP exchanges experts' tokens in kernels of its own. Only an imitation of it has run."""

from __future__ import annotations

from typing import Any

from otel_train.core.patches import Patch, Wrap
from otel_train.core.versions import Versions
from otel_train.probe.library import Library
from otel_train.probe.reporter import Reporter

_DISPATCHES = (
    "Buffer.dispatch",
    "Buffer.low_latency_dispatch",
    "ElasticBuffer.dispatch",
    "HybridEPBuffer.dispatch",
    "HybridEPBuffer.dispatch_with_permute",
)


def _before_dispatch(report: Reporter, *_: Any) -> None:
    report.hidden_waits("DeepEP's kernels")


LIBRARY = Library(
    Patch(
        "deep_ep",
        "busy time under DeepEP",
        tuple(
            Wrap(
                "deep_ep",
                path,
                _before_dispatch,
                optional=True,
                gives="busy time under DeepEP",
                withholds=("busy",),
            )
            for path in _DISPATCHES
        ),
        Reporter,
        withholds=("busy",),
        only_with="deep_ep",
    ),
    versions=Versions("deep_ep", "1.0", "2.1"),
)
