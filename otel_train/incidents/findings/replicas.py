"""Replicas whose weights differ at one and the same step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from otel_train.core.rank_state import RankState
from otel_train.incidents import words
from otel_train.incidents.finding import Finding, Section, numbers, subject, verb
from otel_train.incidents.run_state import RunState

Checksums = dict[RankState, float]


def find(run: RunState) -> Iterator[Finding]:
    groups: dict[str, dict[int, Checksums]] = defaultdict(lambda: defaultdict(dict))
    for rank in run.ranks:
        for group, step, checksum in _latest_checksums(rank):
            groups[group][step][rank] = checksum
    odd: dict[int, tuple[list[RankState], list[RankState]]] = {}
    for steps in groups.values():
        # The latest of the steps that most of the ranks have reached.
        step = max(steps, key=lambda step: (len(steps[step]), step))
        [(usual, count)] = Counter((checksums := steps[step]).values()).most_common(1)
        if count == len(checksums):
            continue
        if 2 * count <= len(checksums):
            yield _undecided(step, checksums)
            return  # the other groups of these replicas would say the same
        drifted, agreeing = odd.setdefault(step, ([], []))
        for rank, checksum in checksums.items():
            (agreeing if checksum == usual else drifted).append(rank)
    for step, (drifted, agreeing) in odd.items():
        yield _outvoted(step, drifted, agreeing, run)


def _latest_checksums(rank: RankState) -> Iterator[tuple[str, int, float]]:
    if rank.log is not None:
        for row in rank.log.kept_rows("layers"):
            yield row["replica_group"], row["global_step"], row["weight_checksum"]
    elif (step := rank.snapshot.layers_step) is not None:
        for group, checksum in rank.snapshot.weight_checksum.items():
            yield group, int(step), checksum


def _since(step: int, rank: RankState, peer: RankState) -> str:
    """When the two parted, as far as their logs show."""
    if rank.log is None or peer.log is None:
        return f"at step {step:,}"
    ours, theirs = (
        {row["global_step"]: row["weight_checksum"] for row in log.rows_of("layers")}
        for log in (rank.log, peer.log)
    )
    shared = [common for common in ours.keys() & theirs.keys() if common <= step]
    agreed = max((common for common in shared if ours[common] == theirs[common]), default=None)
    first = min(common for common in shared if agreed is None or common > agreed)
    if agreed is None:
        return f"from step {first:,}, the first that was measured"
    return f"from step {first:,} on. They still agreed at step {agreed:,}"


def _outvoted(
    step: int, drifted: list[RankState], agreeing: list[RankState], run: RunState
) -> Finding:
    origin = drifted[0]
    [group] = {group for group, _, _ in _latest_checksums(origin)}
    peer = next(rank for rank in agreeing if group in [g for g, _, _ in _latest_checksums(rank)])
    return Finding(
        "drift",
        Section.CURRENT,
        f"{subject(drifted, run)} {verb(drifted, 'has', 'have')} drifted: "
        f"{verb(drifted, 'its', 'their')} weights differ from those of "
        f"{words.ranks(numbers(agreeing))} {_since(step, origin, peer)}.",
        ranks=numbers(drifted),
        affected=numbers(agreeing),
        advice=f"Resume from a checkpoint written before then. Check the GPU on {origin.host}, and "
        "look for code that changes the weights or gradients on this rank alone.",
        origin=origin,
        at=origin.seen_at,
    )


def _undecided(step: int, checksums: Checksums) -> Finding:
    ranks = list(checksums)
    peer = next(rank for rank in ranks if checksums[rank] != checksums[ranks[0]])
    return Finding(
        "drift",
        Section.CURRENT,
        f"The replicas have drifted apart: the weights of {words.ranks(numbers(ranks))} differ "
        f"{_since(step, ranks[0], peer)}. No majority shows which are right.",
        affected=numbers(ranks),
        advice="Look for a missed all-reduce, as from calling the module inside DDP directly or "
        "from a last backward under no_sync(). With local SGD or DiLoCo this is expected.",
        at=ranks[0].seen_at,
    )


FIND = find
