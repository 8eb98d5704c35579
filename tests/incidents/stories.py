"""Things that happen to a job of four ranks, and the rank that is really to blame in each.

test_stories.py tells every story both to the diagnosis and to the shipped Prometheus rules. The
ranks are DP2 x PP2 on GPUs, unless a story says otherwise.
"""

from collections.abc import Callable
from typing import NamedTuple

from tests.support.promtool import Story

NAN = float("nan")


class Case(NamedTuple):
    """`happens` changes a healthy job, which then stays as it is for a quarter of an hour."""

    happens: Callable[[Story], object]
    culprit: int | None
    alert: str | None  # the only one that fires
    words: str  # that the verdict holds
    healthy: bool | None = False


def all_wait(job):
    return job.set(held_in="backward", busy_share=0)


def stuck(job, rank, **fields):
    return all_wait(job).set(rank, held_in="forward", busy_share=1, **fields)


def at_target(job):
    return job.set(first_step=100_000 - int(job.ranks[0].steps), held_in="other")


STORIES = {
    "nothing goes wrong": Case(lambda job: job, None, None, "no rank is behind", healthy=True),
    "a rank is stuck, and has started fewer collectives": Case(
        lambda job: stuck(job, 3, collectives_behind=1), 3, "TrainStalled", "stuck in forward"
    ),
    "a GPU is stuck, and all hosts have started the same collectives": Case(
        lambda job: stuck(job, 1), 1, "TrainStalled", "stuck in forward"
    ),
    "a rank of the other stage waits for the stuck one, and is behind its own stage": Case(
        lambda job: stuck(job, 2, collectives_behind=1).set(0, collectives_behind=1),
        2,
        "TrainStalled",
        "stuck in forward",
    ),
    "the source of a broadcast waits for the stuck rank, and is behind the rest too": Case(
        lambda job: (
            all_wait(job).set(pp=1).set(0, collectives_behind=1).set(2, collectives_behind=2)
        ),
        2,
        "TrainStalled",
        "stuck in backward",
    ),
    "a waiting rank is silent on a full launch queue": Case(
        lambda job: stuck(job, 3).set(0, frozen=True), 3, "TrainStalled", "stuck in forward"
    ),
    "a waiting rank is silent, and its last count of collectives is old": Case(
        lambda job: stuck(job, 3).set(0, frozen=True, collectives_behind=2),
        3,
        "TrainStalled",
        "stuck in forward",
    ),
    "all the waiting ranks are silent": Case(
        lambda job: stuck(job, 2).set(0, 1, 3, frozen=True), 2, "TrainStalled", "stuck in forward"
    ),
    "a rank is silent, and all the others wait": Case(
        lambda job: all_wait(job).set(1, frozen=True), 1, "TrainStalled", "has been silent"
    ),
    "a rank is silent, and the others are in a wait that no hook sees": Case(
        lambda job: job.set(held_in="backward", busy_share=1).set(1, frozen=True),
        1,
        "TrainStalled",
        "has been silent",
    ),
    "a rank on a CPU is silent, while another seems to work": Case(
        lambda job: stuck(job, 3).set(device="cpu").set(1, frozen=True),
        1,
        "TrainStalled",
        "has been silent",
    ),
    "all ranks wait alike": Case(all_wait, None, "TrainStalled", "no rank is behind the others"),
    "all ranks are silent": Case(
        lambda job: job.set(frozen=True), None, "TrainStalled", "ranks 0-3 are silent"
    ),
    "the script goes on after its last step": Case(
        at_target, None, None, "has taken its last step", healthy=True
    ),
    "a rank falls silent just after the last step, before it has published that": Case(
        lambda job: at_target(job).set(0, frozen=True, steps=job.ranks[0].steps - 1),
        None,
        None,
        "has taken its last step. Nothing has come from rank 0",
        healthy=None,
    ),
    "a rank is stuck beyond the target step": Case(
        lambda job: stuck(job, 3).set(first_step=100_000), 3, "TrainStalled", "stuck in forward"
    ),
    "one rank saves at length": Case(
        lambda job: all_wait(job).set(0, held_in="checkpoint", collectives_behind=1),
        None,
        None,
        "The run is in checkpoint",
        healthy=True,
    ),
    "one node has finished, and the other still saves": Case(
        lambda job: job.set(held_in="checkpoint").set(2, 3, state="finished"),
        None,
        None,
        "The run is in checkpoint",
        healthy=True,
    ),
    "a rank fails, and the others are then stopped": Case(
        lambda job: job.set(2, state="failed").wait(1 / 6).set(0, 1, 3, state="stopped"),
        2,
        "TrainRankFailed",
        "failed, after step",
    ),
    "a rank fails, and the others fail after it": Case(
        lambda job: job.set(3, state="failed").wait(1 / 6).set(state="failed"),
        3,
        "TrainRankFailed",
        "failed, after step 60. The first was rank 3",
    ),
    "a rank is killed, and the others wait": Case(
        lambda job: all_wait(job).set(1, state="lost"), 1, "TrainRankFailed", "killed or crashed"
    ),
    "a node cannot be reached, and the run goes on": Case(
        lambda job: job.remove(2, 3),
        None,
        "TrainScrapeGap",
        "The run is stepping. Nothing is known of ranks 2 and 3.",
        healthy=None,
    ),
    "a node is gone, and a rank that waits for it is behind its stage": Case(
        lambda job: all_wait(job).set(0, collectives_behind=1).remove(2, 3),
        None,
        "TrainRanksMissing",
        "Nothing is known of ranks 2 and 3, so look there.",
    ),
    "a rank's loss is NaN": Case(
        lambda job: job.set(3, loss_factor=NAN), 3, "TrainLossNotFinite", "is not finite"
    ),
    "a rank is slow": Case(
        lambda job: job.set(1, busy_share=0.9), 1, "TrainStraggler", "is slow: it is busy"
    ),
    "a rank is a little slower": Case(
        lambda job: job.set(1, busy_share=0.76), None, None, "no rank is behind", healthy=True
    ),
    "the last stage is heavier": Case(
        lambda job: job.set(2, 3, busy_share=0.95), None, None, "no rank is behind", healthy=True
    ),
    "a rank waits for its data": Case(
        lambda job: job.set(busy_share=0.4).set(2, data_share=0.5, busy_share=0.9),
        2,
        "TrainInputBound",
        "is slow: it waits for data",
    ),
}
