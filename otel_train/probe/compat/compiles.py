"""Reads Dynamo's record of its last 64 compiles. A callback of ours could break a compile."""

from __future__ import annotations

import sys

from otel_train.core.compiles import Compile
from otel_train.core.known_secrets import excerpt
from otel_train.core.stacks import frame_at


def compiles_since(unix_time: float) -> list[Compile]:
    """Those that ended after that time. Any thread may ask."""
    read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
    found = []
    for metrics in read():
        figures = vars(metrics)
        began, length = figures.get("start_time_us"), figures.get("duration_us") or 0
        if began is None or (began + length) / 1e6 <= unix_time or figures.get("is_runtime"):
            continue
        path, reason = figures.get("co_filename"), figures.get("recompile_reason")
        place = path and frame_at(path, figures["co_firstlineno"], figures["co_name"])
        hit_limit = "limit" in str(figures.get("fail_reason") or "").lower()
        reason = reason and excerpt(reason.strip(), 300).partition("\n")[0]
        found.append(Compile(began / 1e6, length / 1e6, place, reason, hit_limit))
    return found
