"""A few plain sentences on a run, and on where its time went."""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

import numpy as np

from otel_train import formats
from otel_train.records import STEP_PHASES
from otel_train.runlog.history import History

_WORDS = {"startup": "start-up", "data": "waiting for data", "checkpoint": "checkpoints"}
_WORDS |= {"optimizer": "the optimizer", "other": "the rest of the loop", "generate": "generation"}
_WORDS |= {"down": "being down between restarts"}
_ENDS = {"finished": "finished", "failed": "failed", "stopped": "was stopped"}
_MISSING = {
    "loss": "No loss was seen: pass it to run.record(loss=...).",
    "mfu": "There is no MFU: it needs FLOPs and the device's peak (flops_per_token=, peak_flops=).",
}


def _listed(shares: dict[str, float]) -> str:
    ordered = sorted(shares.items(), key=lambda item: -item[1])
    words = [f"{_WORDS.get(name, name)} ({share:.0%})" for name, share in ordered if share >= 0.005]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _time(history: History) -> dict[str, float]:
    """Seconds by phase, as the mean over ranks, and between the processes."""
    everyone: dict[str, float] = defaultdict(float)
    for parts in history.ranks:
        for part in parts:
            for phase, seconds in part.phase_seconds.items():
                everyone[phase] += seconds
    alive = sum(sum(part.phase_seconds.values()) for part in history.parts)
    scale = alive / (sum(everyone.values()) or 1)
    gaps = (new.opening["at"] - old.ended_at for old, new in pairwise(history.parts))
    return {**{p: s * scale for p, s in everyone.items()}, "down": sum(max(gap, 0) for gap in gaps)}


def _overview(history: History, seconds: float) -> str:
    last = history.parts[-1]
    states = {
        ranks[-1].state for ranks in history.ranks if ranks[-1].ended_at >= last.opening["at"]
    }
    state = "failed" if "failed" in states else last.state
    end = _ENDS.get(str(state), "has no recorded end: it is still running, or was killed")
    steps = formats.count(len(history.steps.steps), "step")
    ranks = formats.count(last.world_size, "rank")
    return f"It trained {steps} on {ranks} in {formats.duration(seconds)}, and {end}."


def _results(history: History) -> list[str]:
    columns, sentences = history.columns(), []
    losses = columns["loss"]().compressed()
    if len(finite := losses[np.isfinite(losses)]):
        end = np.median(finite[-max(min(len(finite) // 20, 100), 1) :])
        sentences.append(f"The loss went from {formats.loss(finite[0])} to {formats.loss(end)}.")
    if bad := len(losses) - len(finite):
        sentences.append(f"It was not finite in {formats.count(bad, 'step')}.")
    tokens, mfu = (columns[name]().compressed() for name in ("tokens_per_second", "mfu"))
    speeds = [formats.scaled(float(np.median(tokens))) + " tokens/s"] if len(tokens) else []
    speeds += [f"{formats.percent(float(np.median(mfu)))} MFU"] if len(mfu) else []
    sentences += [f"The median step ran at {' and '.join(speeds)}."] if speeds else []
    known = {"loss": len(losses), "mfu": len(mfu) or len(history.steps.steps) < 2}
    return sentences + [sentence for name, sentence in _MISSING.items() if not known[name]]


def sentences(history: History) -> list[str]:
    seconds = _time(history)
    total = sum(seconds.values())
    shares = {name: value / total for name, value in seconds.items() if total}
    inside = {name: share for name, share in shares.items() if name in STEP_PHASES}
    outside = {name: share for name, share in shares.items() if name not in inside}
    said = [_overview(history, total)]
    if parts := _listed(inside):
        said.append(f"Steps took {sum(inside.values()):.0%} of that time: {parts}.")
    if parts := _listed(outside):
        said.append(f"The rest went to {parts}.")
    if restarts := len(history.parts) - 1:
        repeated = max(sum(part.steps for part in history.parts) - len(history.steps.steps), 0)
        times = "once" if restarts == 1 else f"{restarts} times"
        said.append(f"It restarted {times} and repeated {formats.count(repeated, 'step')}.")
    if (size := history.parts[-1].world_size) > len(history.ranks):
        said.append(f"Only {len(history.ranks)} of its {size} ranks have a log here.")
    return said + (_results(history) if len(history.steps.steps) else [])
