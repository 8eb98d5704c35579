"""The table of a run's ranks, as `top` and the endpoint's page show it."""

from __future__ import annotations

from otel_train.core import formats
from otel_train.core.rank_state import RankState
from otel_train.core.records import AXES, Snapshot
from otel_train.incidents.run_state import RunState

# Other views give a whole run's figures, which may differ from these.
WINDOWS = "Loss is the last step's. Speed, ETA and peak memory are over the last 2 minutes."


def cells(run: RunState) -> tuple[list[str], dict[int, list[str]]]:
    """The columns' titles, and each rank's row."""
    snapshots = [rank.snapshot for rank in run.ranks]
    axes = [a for a in AXES if any(s.labels.get(f"{a}_rank", "0") != "0" for s in snapshots)]
    titles = ["rank", "host", *axes, "step", "phase", "loss", "tok/s", "MFU", "memory", "ETA"]
    has_eta = not run.is_overdue and not any(rank.has_failed for rank in run.ranks)
    return titles, {
        int(snapshot.labels["rank"]): [
            snapshot.labels["rank"],
            snapshot.labels.get("node") or snapshot.labels.get("host", formats.UNKNOWN),
            *(snapshot.labels.get(f"{axis}_rank", formats.UNKNOWN) for axis in axes),
            formats.whole(snapshot.global_step),
            _phase(rank),
            formats.loss(snapshot.loss),
            formats.scaled(snapshot.tokens_per_second),
            formats.percent(snapshot.mfu),
            _memory(snapshot),
            formats.duration(_eta(snapshot) if has_eta and rank.is_running else None),
        ]
        for rank, snapshot in zip(run.ranks, snapshots, strict=True)
    }


def summary(run: RunState) -> str:
    snapshots = [rank.snapshot for rank in run.ranks]
    info = next((snapshot.info for snapshot in snapshots if snapshot.info), {})
    size = info.get("world_size", str(len(snapshots)))
    count = size if size == str(len(snapshots)) else f"{len(snapshots)} of {size}"
    sizes = [f"{axis} {n}" for axis in AXES if (n := info.get(f"{axis}_size", "1")) != "1"]
    words = [
        info.get("model"),
        f"{count} rank" if size == "1" else f"{count} ranks",
        " x ".join(sizes),
    ]
    return formats.printable(", ".join(filter(None, words)))


def _phase(rank: RankState) -> str:
    if rank.missed_at is not None:
        return "unreached"
    return (rank.snapshot.phase or formats.UNKNOWN) if rank.is_running else rank.state


def _eta(snapshot: Snapshot) -> float | None:
    target, step, seconds = snapshot.target_steps, snapshot.global_step, snapshot.step_seconds
    if target is None or step is None or seconds is None:
        return None
    return max(target - step, 0) * seconds


def _memory(snapshot: Snapshot) -> str:
    if snapshot.peak_allocated_bytes is not None and snapshot.capacity_bytes:
        return f"{snapshot.peak_allocated_bytes / 2**30:.1f}/{snapshot.capacity_bytes / 2**30:.0f}G"
    resident = snapshot.resident_bytes
    return formats.UNKNOWN if resident is None else f"{resident / 2**30:.1f}G rss"
