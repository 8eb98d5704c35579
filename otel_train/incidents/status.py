"""One plain sentence on a run: which rank has failed, is stuck or is slow, and on which host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from otel_train.core import formats
from otel_train.core.incidents import has_reached_target
from otel_train.core.records import IDLE_PHASE, PAUSE_PHASES, Snapshot

# A run is stalled when it has gone this long without a step, and this many of its longest steps.
STALL_SECONDS = 3.0
STALL_STEPS = 3
# A rank is slow when it is busy for this much more of each step than the others in its stage.
# Over few steps chance alone can do that, so the bar starts at NOISE_SHARE / sqrt(steps).
SLOW_SHARE = 0.1
NOISE_SHARE = 0.5
STEPS_TO_JUDGE = 5
# A rank publishes every second. One that has not for this long is frozen, or holds the GIL.
SILENT_SECONDS = 4.0
DATA_BOUND_SHARE = 0.3


class Verdict(NamedTuple):
    sentence: str
    healthy: bool = False
    ranks: tuple[int, ...] = ()


def rank_of(snapshot: Snapshot) -> int:
    return int(snapshot.labels["rank"])


def _name(snapshot: Snapshot) -> str:
    return f"Rank {rank_of(snapshot)} on {snapshot.labels.get('host', 'an unknown host')}"


def _blame(snapshots: Sequence[Snapshot], predicate: str) -> Verdict:
    others = len(snapshots) - 1
    more = f" (as {'does 1 other rank' if others == 1 else f'do {others} other ranks'})" * bool(
        others
    )
    return Verdict(
        f"{_name(snapshots[0])} {predicate}{more}.", False, tuple(map(rank_of, snapshots))
    )


def _elapsed(snapshot: Snapshot) -> float:
    """Since the run began, on the rank's own clock: ours may be set otherwise."""
    return sum(snapshot.phase_seconds.values()) + (snapshot.age_seconds or 0)


def _idle_seconds(snapshot: Snapshot) -> float:
    """Since the last step, or since a notebook went back to using the model."""
    since = max(filter(None, (snapshot.last_step_time, snapshot.last_idle_time)), default=None)
    if since is None or snapshot.start_time is None:
        return _elapsed(snapshot)
    return snapshot.start_time + _elapsed(snapshot) - since


def overdue_seconds(longest_step: float) -> float:
    """How long after the last step the next one is overdue."""
    return max(STALL_SECONDS, STALL_STEPS * longest_step)


def _is_overdue(running: list[Snapshot]) -> bool:
    longest = max(snapshot.max_step_seconds or 0 for snapshot in running)
    return min(map(_idle_seconds, running)) >= overdue_seconds(longest)


def is_advancing(ranks: Sequence[Snapshot]) -> bool:
    """Whether the run's step time says anything of when it will end."""
    running = [snapshot for snapshot in ranks if snapshot.state == "running"]
    return _ended(ranks, running) is None and not _is_overdue(running)


def _stages(ranks: Sequence[Snapshot]) -> list[list[Snapshot]]:
    stages = defaultdict(list)
    for snapshot in ranks:
        stages[snapshot.labels.get("pp_rank")].append(snapshot)
    return list(stages.values())


def diagnose(ranks: Sequence[Snapshot], history: Sequence[Sequence[Snapshot]] = ()) -> Verdict:
    """`history` holds earlier readings of the run, oldest first."""
    starts = {rank_of(snapshot): snapshot.start_time for snapshot in ranks}
    past = [
        {rank_of(s): s for s in reading if starts.get(rank_of(s)) == s.start_time}
        for reading in history
    ]
    running = [snapshot for snapshot in ranks if snapshot.state == "running"]
    checks: list[Callable[[], Verdict | None]] = [
        lambda: _ended(ranks, running),
        lambda: _at_target(running),
        lambda: _stuck(ranks, running, past[-1] if past else {}),
        lambda: _not_finite(running),
        lambda: slow_rank(running, past[0] if past else {}),
    ]
    for check in checks:
        if (verdict := check()) is not None:
            return verdict
    if all(snapshot.phase == IDLE_PHASE for snapshot in running):
        return Verdict("The notebook is idle.", True)
    if paused := [s.phase for s in running if s.phase in PAUSE_PHASES]:
        return Verdict(f"The run is in {paused[0]}.", True)
    if not all(snapshot.steps for snapshot in running):
        return Verdict("The run is starting up, and has yet to end a step.", True)
    return Verdict("The run is stepping, and no rank is behind.", True)


def _ended(ranks: Sequence[Snapshot], running: list[Snapshot]) -> Verdict | None:
    # The first to go has taken the others with it.
    by_end = sorted(ranks, key=lambda snapshot: -(snapshot.age_seconds or 0))
    if dead := [s for s in by_end if s.state in ("failed", "lost")]:
        if out_of_memory := [s for s in dead if (s.incident or {}).get("kind") == "oom"]:
            return _blame(out_of_memory[:1], "failed after running out of memory")
        return _blame(dead[:1], "died without a word" if dead[0].state == "lost" else "failed")
    if not running:
        stopped = any(snapshot.state == "stopped" for snapshot in ranks)
        end = "The run was stopped" if stopped else "The run has finished"
        if steps := int(max(snapshot.nonfinite_steps or 0 for snapshot in ranks)):
            return Verdict(f"{end}. Its loss was not finite in {formats.count(steps, 'step')}.")
        return Verdict(f"{end}.", True)
    return None


def _at_target(running: list[Snapshot]) -> Verdict | None:
    """What a script does after its last step is no stall."""
    if not (all(map(has_reached_target, running)) and _is_overdue(running)):
        return None
    return _not_finite(running) or Verdict("The run has taken its last step.", True)


def _stuck(
    ranks: Sequence[Snapshot], running: list[Snapshot], before: dict[int, Snapshot]
) -> Verdict | None:
    if not _is_overdue(running):
        return None
    wait = formats.duration(min(map(_idle_seconds, running)))
    if silent := [s for s in running if (s.age_seconds or 0) > SILENT_SECONDS]:
        return _blame(
            silent, f"is stuck: it has been silent for {formats.duration(silent[0].age_seconds)}"
        )
    if len(running) < len(ranks):
        return _blame([s for s in ranks if s.state != "running"], "has left while the others wait")
    pairs = [(now, before[rank_of(now)]) for now in running if rank_of(now) in before]
    if any(now.collectives != then.collectives for now, then in pairs):
        return None  # a long step, and not a hang
    if paused := [s.phase for s in running if s.phase in PAUSE_PHASES]:
        return Verdict(f"The run is in {paused[0]}; its last step was {wait} ago.", True)
    stepped = all(snapshot.steps for snapshot in running)
    if suspects := _behind(running, pairs):
        phase = suspects[0].phase if stepped else "start-up"
        where = "between steps" if phase == "other" else f"in {phase}"
        return _blame(suspects, f"is stuck {where}, with no step for {wait}")
    size = max(int(snapshot.info.get("world_size", 0)) for snapshot in ranks)
    missing = sorted(set(range(size)) - set(map(rank_of, ranks)))
    if missing:
        more = f" and {len(missing) - 1} more" * (len(missing) > 1)
        return Verdict(
            f"No step for {wait}, and these endpoints do not show rank {missing[0]}{more}."
        )
    if stepped and any(snapshot.max_step_seconds for snapshot in running):
        return Verdict(f"No step for {wait}, and no rank is behind the others.")
    return None


def _behind(running: list[Snapshot], pairs: list[tuple[Snapshot, Snapshot]]) -> list[Snapshot]:
    """Those with the fewest collectives in their stage, or that work on while others wait."""
    fewest = []
    for stage in _stages(running):
        counts = [snapshot.collectives or 0 for snapshot in stage]
        fewest += [s for s in stage if (s.collectives or 0) == min(counts) < max(counts)]
    if any("dp_rank" in snapshot.labels for snapshot in running):
        fewest = [s for s in running if s.steps is None] or fewest  # not yet as far as its layout
    working = [
        now
        for now, then in pairs
        if (now.busy_seconds or 0) - (then.busy_seconds or 0)
        > 0.5 * (sum(now.phase_seconds.values()) - sum(then.phase_seconds.values()))
    ]
    if len(running) == 1 and running[0].max_step_seconds:
        return running
    # In a pipeline, a rank that waits for another stage also has fewer than its peers.
    both = [snapshot for snapshot in fewest if snapshot in working]
    return both or (working if 0 < len(working) < len(running) else fewest)


def _not_finite(running: list[Snapshot]) -> Verdict | None:
    found = [s for s in running if s.nonfinite_steps and s.loss is None]
    found.sort(key=lambda snapshot: -(snapshot.nonfinite_steps or 0))
    return _blame(found, "has a loss that is not finite") if found else None


def slow_rank(running: list[Snapshot], before: dict[int, Snapshot]) -> Verdict | None:
    """One that is slower than the rest of its stage, or else those that wait long for data."""

    def per_step(now: Snapshot, read: Callable[[Snapshot], float | None]) -> float:
        """Over the steps since the oldest reading if there are enough, else over them all."""
        then = before.get(rank_of(now))
        if then and then.steps and (steps := (now.steps or 0) - then.steps) >= 8 * STEPS_TO_JUDGE:
            return ((read(now) or 0) - (read(then) or 0)) / steps
        return (read(now) or 0) / ((now.steps or 0) - 1)

    judged = [s for s in running if (s.steps or 0) > STEPS_TO_JUDGE and s.step_seconds]
    has_graphs = any(s.busy_outside_graphs_seconds is not None for s in judged)
    read_busy = attrgetter("busy_outside_graphs_seconds" if has_graphs else "busy_seconds")
    timed = [s for s in judged if read_busy(s) is not None]
    busy = {rank_of(s): per_step(s, read_busy) for s in timed}
    data = {rank_of(s): per_step(s, lambda s: s.phase_seconds.get("data")) for s in judged}
    worst: tuple[float, Snapshot] | None = None
    for stage in (stage for stage in _stages(timed) if len(stage) > 1):
        *others, slowest = sorted(stage, key=lambda snapshot: busy[rank_of(snapshot)])
        excess = busy[rank_of(slowest)] - median(busy[rank_of(other)] for other in others)
        # The step in progress is in the busy time already: if it is overdue, it may be a hang.
        overdue = (
            _idle_seconds(slowest) - (slowest.age_seconds or 0) - 2 * (slowest.step_seconds or 0)
        )
        steps = (slowest.steps or 0) - 1
        # Against the step as it would be without the delay, which every rank's step now includes.
        healthy_step = max((slowest.step_seconds or 0) - excess, 0)
        bar = max(SLOW_SHARE, NOISE_SHARE / steps**0.5) * healthy_step
        if excess > bar + max(overdue, 0) / steps and (not worst or excess > worst[0]):
            worst = excess, slowest
    if worst is not None:
        excess, slowest = worst
        in_data = data[rank_of(slowest)] - median(data.values()) > 0.4 * excess
        cause = "is busy outside its CUDA graph" if has_graphs else "is busy"
        cause = "waits for data" if in_data else cause
        step = formats.duration(slowest.step_seconds)
        longer = f"{formats.duration(excess)} longer than its peers"
        return _blame([slowest], f"is slow: it {cause} {longer} in each step of {step}")
    starved = [s for s in judged if data[rank_of(s)] > DATA_BOUND_SHARE * (s.step_seconds or 0)]
    if starved:
        share = data[rank_of(starved[0])] / (starved[0].step_seconds or 1)
        return _blame(starved, f"waits for data for {min(share, 1):.0%} of each step")
    return None
