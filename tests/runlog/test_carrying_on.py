"""Restarts that count from step 1, with or without the weights of a checkpoint."""

import pytest

from tests.runlog.test_lifetime import delay, life_in
from tests.support.run_logs import part, write


def start(number, done):
    """It runs 60 steps of 1 s, saves after 50 and is killed. Its weights have had `done` steps."""
    rows = part(range(1, 61), lambda step: 1 + 9 * 0.9 ** (done + step), at=200 * number, end=None)
    return delay(rows, 51, "checkpoint", 2)


@pytest.mark.parametrize(
    ("done", "repeated"),
    [([0, 50], 10), ([0, 50, 100], 20), ([0, 0], 60), ([0, 50, 0], 120), ([0, 0, 50], 70)],
)
def test_only_the_steps_whose_weights_were_lost_are_repeated(tmp_path, done, repeated):
    rows = [row for number, steps in enumerate(done) for row in start(number, steps)]
    seconds = life_in(write(tmp_path, rows)).seconds
    assert seconds["repeated"] == pytest.approx(repeated)
    assert seconds["kept"] == pytest.approx(60 * len(done) - repeated)
