"""Makes a step's record: this rank's share of the work, so that shares add up over the job."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from otel_train.capture.drafts import Draft, Forward
from otel_train.capture.flops.work import Count, Term
from otel_train.capture.late import Scalar, value_of
from otel_train.capture.peak import PeakFinder
from otel_train.capture.timeline import Split
from otel_train.faults import Faults
from otel_train.records import Facts, Layout, StepRecord
from otel_train.settings import Settings


def _sum(values: Iterable[float | None]) -> float | None:
    """Unknown if any part is, or if there is none."""
    parts = list(values)
    return None if not parts or None in parts else sum(part or 0 for part in parts)


def _values(scalars: Mapping[str, Scalar] | None) -> dict[str, float | None]:
    return {name: value_of(value) for name, value in scalars.items()} if scalars else {}


def _share(amount: float | None, ranks: int) -> float | None:
    return None if amount is None else amount / ranks


class Accountant:
    def __init__(self, settings: Settings, faults: Faults, peaks: PeakFinder) -> None:
        self._settings = settings
        self._faults = faults
        self._peaks = peaks
        self._has_tokens = self._has_loss = False
        self._last: tuple[list[object], Facts | None, dict[str, Any]] = [], None, {}

    def record(
        self, draft: Draft, forwards: list[Forward], facts: Facts, split: Split, timed: bool
    ) -> StepRecord:
        given = _values(draft.overrides)
        grad_norm = None
        if draft.grad_norms and None not in (norms := list(map(value_of, draft.grad_norms))):
            grad_norm = math.hypot(*filter(None, norms))
        self._explain_values(draft, given, facts.layout)
        return StepRecord(
            number=draft.number or 0,
            global_step=draft.global_step,
            ended_at=draft.ended_at + draft.lag_seconds,
            step_seconds=split.step_seconds if timed else None,
            phase_seconds=split.seconds,
            busy_seconds=split.busy_seconds if timed else None,
            skipped=bool(value_of(draft.skipped)),
            loss=given["loss"] if "loss" in given else _loss(draft, facts),
            loss_scale=value_of(draft.loss.scale),
            grad_norm=given.get("grad_norm", grad_norm),
            learning_rates={
                g: r for g, r in _values(draft.learning_rates).items() if r is not None
            },
            **self._recall_work(forwards, given, facts),
        )

    def _recall_work(
        self, forwards: list[Forward], given: dict[str, Any], facts: Facts
    ) -> dict[str, Any]:
        """A step made of the same routines as the last has done the same work."""
        if facts.layout is None:
            return {}
        routines = [None if f.padding or f.labels or f.spans else f.routine for f in forwards]
        if given or not routines or None in routines:
            return self._work(forwards, given, facts, facts.layout)
        if routines != self._last[0] or facts is not self._last[1]:
            self._last = routines, facts, self._work(forwards, given, facts, facts.layout)
        return self._last[2]

    def _work(
        self, forwards: list[Forward], given: dict[str, Any], facts: Facts, layout: Layout
    ) -> dict[str, Any]:
        batches = [f for f in forwards if f.lead is None or f.lead.counts_batch]
        texts = [f for f in batches if f.tokens is not None]
        # Every tensor-parallel rank, and every stage, sees the same tokens.
        copies = layout.tp.size * layout.pp.size
        seen = _sum(f.tokens for f in texts)
        tokens = _share(given.get("tokens", seen), copies)
        samples = given.get("samples", _sum(f.samples for f in texts or batches))
        masks = [mask for f in texts for mask in f.padding]
        real = _sum(value_of(count) for _, count in masks)
        padding = None if real is None else sum(size for size, _ in masks) - real
        if (per_token := self._settings.flops_per_token) is not None:
            flops, source = None if tokens is None else per_token * tokens, "argument"
        else:
            flops, source = self._flops(forwards, layout)
        self._has_tokens |= tokens is not None
        if not self._has_tokens:
            self._explain_tokens(bool(forwards), flops is None)
        return {
            "tokens": tokens,
            "padding_tokens": _share(padding, copies),
            "label_tokens": _share(_sum(value_of(n) for f in texts for n in f.labels), copies),
            "samples": _share(samples, copies * layout.cp.size),
            "flops": flops,
            "flops_source": None if flops is None else source,
            "token_flops": flops / (tokens * layout.pp.size) if flops and tokens else None,
            **self._peaks.find(facts, *_precision(forwards), needed=flops is not None),
        }

    def _flops(self, forwards: list[Forward], layout: Layout) -> tuple[float | None, str]:
        total, source = 0.0, ""
        for forward in forwards:
            for count in forward.counts or [Count()]:
                if (work := count.work) is None:
                    return None, source
                if work.ambiguous and layout.tp.size > 1:
                    self._faults.unknown(
                        "flops",
                        "No FLOPs or MFU: it cannot be told which weights tensor parallelism has "
                        "split. Pass flops_per_token=.",
                    )
                    return None, source
                source = work.source
                for term, flops in work.flops.items():
                    scale = self._attention_scale(term, forward, layout) if term.attention else 1
                    total += flops * scale / (1 if term.local else layout.tp.size)
        return (total if forwards else None), source

    def _attention_scale(self, term: Term, forward: Forward, layout: Layout) -> float:
        """What a token may attend to, over the local row that the FLOPs were counted for."""
        scale = 0.5 if self._settings.attention == "causal" else 1.0
        if not term.over_row or not forward.length:
            return scale
        limits = (
            forward.length * layout.cp.size,
            term.window,
            value_of(forward.spans.get(term.window)),
        )
        return scale * min(n for n in limits if n is not None and n > 0) / forward.length

    def _explain_values(self, draft: Draft, given: dict[str, Any], layout: Layout | None) -> None:
        self._has_loss |= "loss" in given or bool(draft.loss.terms) or draft.loss.declared
        if not self._has_loss and layout is not None and layout.pp.size == 1:
            self._faults.unknown(
                "loss", "No loss: no backward() on one was seen. Call run.record(loss=...)."
            )
        if None in draft.grad_norms and "grad_norm" not in given:
            self._faults.unknown(
                "gradient norm",
                "No gradient norm: reading it would take a collective or a sync. "
                "Pass a whole one to run.record(grad_norm=...).",
            )

    def _explain_tokens(self, saw_forward: bool, no_flops: bool) -> None:
        cause = (
            "the model has no token input" if saw_forward else "no forward of the model was seen"
        )
        advice = "call run.record(tokens=...) in each step"
        if no_flops and not saw_forward and self._settings.flops_per_token is None:
            sentence = f"No tokens, FLOPs or MFU: {cause}; {advice} and pass flops_per_token=."
        else:
            sentence = f"No tokens: {cause}; if there are any, {advice}."
        self._faults.unknown("tokens", sentence)


def _loss(draft: Draft, facts: Facts) -> float | None:
    loss: float | None = draft.loss.value()
    if loss is None or facts.loss_reduction != "sum":
        return loss
    return None if facts.layout is None else loss * facts.layout.dp.size * facts.layout.cp.size


def _precision(forwards: list[Forward]) -> tuple[Any, bool]:
    """The dtype of most of the FLOPs, and whether they are convolutions."""
    flops: dict[tuple[Any, bool], float] = defaultdict(float)
    for forward in forwards:
        for work in (count.work for count in forward.counts if count.work):
            seen = work.source == "observed" and work.dtype is not None
            flops[work.dtype if seen else forward.dtype, work.convolutional] += work.total
    unseen = (forwards[-1].dtype if forwards else None), False
    return max(flops, key=flops.__getitem__, default=unseen)
