"""Adds up a step's FLOPs, with attention cut to what each token may attend to."""

from __future__ import annotations

from typing import NamedTuple

from otel_train.core.events import Forward, value_of
from otel_train.core.records import Layout
from otel_train.core.work import Count, Term, Uncountable

# A BlockMask bounds the work. If the middle could be off by more than this share, there is none.
_MAX_DOUBT = 0.02


class StepFlops(NamedTuple):
    total: float
    # The part of that which a causal mask may have spared the device.
    maybe_masked: float
    source: str


def step_flops(forwards: list[Forward], layout: Layout, *, causal: bool) -> StepFlops | None:
    """This rank's share. None if the probe could not count a call, for which it gives a reason."""
    total = maybe_masked = doubt = 0.0
    source = ""
    for forward in forwards:
        for count in forward.counts or [Count()]:
            if (work := count.work) is None:
                return None
            if work.ambiguous and layout.tp.size > 1:
                raise Uncountable("it cannot be told which weights tensor parallelism has split")
            source = work.source
            for term, flops in work.flops.items():
                flops /= 1 if term.local else layout.tp.size
                if term.attention:
                    least, most = _attended(term, forward, layout)
                    flops *= 0.5 if causal else 1
                    doubt += flops * (most - least) / 2
                    flops *= (least + most) / 2
                    maybe_masked += 0 if causal or term.unmasked else flops / 2
                total += flops
    if doubt > _MAX_DOUBT * total:
        raise Uncountable("the blocks of a BlockMask do not show how much attention it leaves out")
    return StepFlops(total, maybe_masked, source) if forwards else None


def _attended(term: Term, forward: Forward, layout: Layout) -> tuple[float, float]:
    """Bounds on what a token may attend to, over the local row that the FLOPs were counted for."""
    row, span, in_documents = 0, 0.0, value_of(forward.spans.get(term.window))
    if term.over_row and forward.length:
        row = forward.length
        # One rank's positions may be the late ones of their documents, which count for more.
        longest = row * layout.cp.size * (2 if layout.cp.size > 1 and in_documents else 1)
        span = min(n for n in (longest, term.window, in_documents) if n is not None and n > 0)
    if term.mask is None:
        return (span / row, span / row) if row else (1.0, 1.0)
    if row and layout.cp.size > 1:  # the blocks of some of the queries show no token's span
        return (span / row, span / row) if in_documents else (0.0, layout.cp.size)
    names = "least", "most", "keys"
    least, most, keys = (value_of(forward.spans.get((name, term.mask))) for name in names)
    if least is None or most is None or not keys:
        return 0.0, 1.0
    # Documents or a window that fit the blocks are what the mask was made from.
    if row and least <= span <= most and span < row:
        least = most = span
    return least / (row or keys), most / (row or keys)
