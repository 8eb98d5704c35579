"""torchtitan's chunked loss calls backward on each chunk, and then once more on their total.

The rest of torchtitan is plain torch: named meshes, FSDP2 with gradients summed, and pipelining.
"""

from __future__ import annotations

from typing import Any

from otel_train.capture.parts import Parts


def watch(parts: Parts) -> None:
    losses = parts.losses

    def before(*_: Any) -> bool:
        repeating, losses.repeating = losses.repeating, True
        return repeating

    def after(repeating: bool, _: Any) -> None:
        losses.repeating = repeating

    for name in ("ChunkedLossWrapper", "ChunkedCELoss"):
        parts.patches.wrap_when_imported(
            "torchtitan.components.loss", f"{name}.__call__", "", before=before, after=after
        )
