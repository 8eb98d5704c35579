"""Names a rank that is slower than its peers: at present, or else over the whole run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from statistics import median

from otel_train.core import criteria, formats
from otel_train.core.criteria import STEPS_TO_JUDGE, Load
from otel_train.core.rank_state import RankState
from otel_train.core.records import Snapshot
from otel_train.incidents.finding import Finding, Section, first_of, numbers
from otel_train.incidents.run_state import RunState
from otel_train.incidents.speed.pace import Pace
from otel_train.incidents.speed.pricing import priced

# With this many steps since the oldest reading, only those are judged.
_RECENT_STEPS = 8 * STEPS_TO_JUDGE
# The wait for data is the cause if it makes up this share of the excess.
_DATA_SHARE = 0.4


def at_present(run: RunState) -> Finding | None:
    """By the counters of a run that is stepping. Failing a straggler, the ranks that starve."""
    oldest = run.reading(0)

    def per_step(rank: RankState, read: Callable[[Snapshot], float | None]) -> float:
        now, then = rank.snapshot, oldest.get(rank)
        if then and then.steps and (steps := (now.steps or 0) - then.steps) >= _RECENT_STEPS:
            return ((read(now) or 0) - (read(then) or 0)) / steps
        return (read(now) or 0) / ((now.steps or 0) - 1)

    judged = {
        rank.number: rank
        for rank in run.running
        if (rank.snapshot.steps or 0) > STEPS_TO_JUDGE and rank.snapshot.step_seconds
    }
    has_graphs = any(r.snapshot.busy_outside_graphs_seconds is not None for r in judged.values())
    read_busy = attrgetter("busy_outside_graphs_seconds" if has_graphs else "busy_seconds")
    loads, data, data_shares = {}, {}, {}
    for number, rank in judged.items():
        now, step = rank.snapshot, rank.snapshot.step_seconds or 0.0
        data[number] = per_step(rank, lambda snapshot: snapshot.phase_seconds.get("data"))
        data_shares[rank] = min(data[number] / step, 1.0)
        if read_busy(now) is not None:
            late = max(criteria.seconds_without_step(now) - (now.age_seconds or 0) - 2 * step, 0)
            steps = (now.steps or 0) - 1
            loads[number] = Load(rank.stage, steps, step, per_step(rank, read_busy), late)
    if (found := criteria.straggler(loads)) is not None:
        number, excess = found
        in_data = data[number] - median(data.values()) > _DATA_SHARE * excess
        how = "waits for data" if in_data else _busy(has_graphs)
        sentence = _sentence(judged[number], how, excess, loads[number])
        saving = excess / loads[number].step_seconds
        return _current("straggler", sentence, [judged[number]], saving)
    if starved := [r for r, share in data_shares.items() if share > criteria.DATA_BOUND_SHARE]:
        how = f"waits for data for {data_shares[starved[0]]:.0%} of each step"
        return _current("data", first_of(starved, how), starved, data_shares[starved[0]])
    return None


def overall(paces: Sequence[Pace]) -> Finding | None:
    """By the ranks' totals, where their steps cannot be compared one by one."""
    has_graphs = any(pace.profile.busy_outside_graphs_seconds is not None for pace in paces)
    loads = {}
    for pace in paces:
        profile = pace.profile
        busy = profile.busy_outside_graphs_seconds if has_graphs else profile.busy_seconds
        if busy is not None:
            loads[pace.rank.number] = Load(pace.stage, pace.steps, pace.seconds, busy / pace.steps)
    if (found := criteria.straggler(loads)) is None:
        return None
    number, excess = found
    rank = next(pace.rank for pace in paces if pace.rank.number == number)
    sentence = _sentence(rank, _busy(has_graphs), excess, loads[number])
    saving = excess / loads[number].step_seconds
    return priced("straggler", saving, sentence, ranks=(number,), origin=rank)


def _busy(has_graphs: bool) -> str:
    return "is busy outside its CUDA graph" if has_graphs else "is busy"


def _sentence(rank: RankState, how: str, excess: float, load: Load) -> str:
    longer, step = formats.duration(excess), formats.duration(load.step_seconds)
    return first_of(
        [rank], f"is slow: it {how} {longer} longer than its peers in each step of {step}"
    )


def _current(kind: str, sentence: str, ranks: list[RankState], saving: float) -> Finding:
    return Finding(
        kind,
        Section.CURRENT,
        sentence,
        numbers(ranks),
        origin=ranks[0],
        cost=min(saving, 1.0),
        only_slows=True,
    )
