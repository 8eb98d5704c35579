"""What `why` makes of the checksums that live ranks show."""

import pytest

from otel_train.core.rank_state import RankState
from otel_train.core.records import Snapshot
from otel_train.incidents.findings import replicas
from otel_train.incidents.run_state import RunState


def findings(*shown):
    """Each rank's replica group, step and checksum."""
    ranks = [
        RankState(
            Snapshot({"rank": str(n), "host": "h"}, layers_step=step, weight_checksum={group: sum_})
        )
        for n, (group, step, sum_) in enumerate(shown)
    ]
    return list(replicas.find(RunState("r", ranks)))


@pytest.mark.parametrize(
    "shown",
    [
        [("all", 10, 1), ("all", 10, 1), ("all", 20, 2)],
        [("all", 10, 1), ("all", 20, 2), ("all", 30, 3)],
        [("tp=0", 10, 1), ("tp=1", 10, 2), ("tp=0", 10, 1), ("tp=1", 10, 2)],
    ],
    ids=["one rank is ahead", "all are at different steps", "different shards"],
)
def test_only_the_same_shard_at_the_same_step_is_compared(shown):
    assert findings(*shown) == []


def test_the_majority_of_its_own_group_outvotes_a_rank():
    [found] = findings(*[("tp=0", 10, 1), ("tp=1", 10, 2)] * 2, ("tp=0", 10, 1), ("tp=1", 10, 9))
    assert found.sentence == (
        "Rank 5 on h has drifted: its weights differ from those of ranks 1 and 3 at step 10."
    )


@pytest.mark.parametrize("checksums", [(1, 2), (1, 2, 3), (1, 1, 2, 2)])
def test_without_a_majority_no_rank_is_accused(checksums):
    [found] = findings(*(("all", 10, checksum) for checksum in checksums))
    assert (found.ranks, len(found.affected)) == ((), len(checksums))
