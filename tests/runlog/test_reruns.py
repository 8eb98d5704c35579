"""Under one run id, a step is left out only if a resumed process has gone over it again."""

import pytest

from otel_train.cli import main
from tests.support.incidents import why
from tests.support.run_logs import (
    as_csv,
    as_report,
    backfilled,
    part,
    tensorboard_scalars,
    write,
)


def losses(folder, scratch):
    rows = as_csv(folder, scratch)
    return [(row["run_id"], int(row["global_step"]), float(row["loss"])) for row in rows]


def two_starts(tmp_path, first_step=1, end="finished", config=None):
    ranks = [
        part([1, 2, 3], lambda _: 1, rank=rank, size=2, end=end, config={"lr": 1, "seed": rank})
        + part(
            [first_step, first_step + 1],
            lambda _: 2,
            at=100,
            rank=rank,
            size=2,
            config={"lr": 1, "seed": rank} | (config or {}),
        )
        for rank in range(2)
    ]
    return write(tmp_path / "logs", *ranks)


FIRST = [("toy", step, 1) for step in (1, 2, 3)]


@pytest.mark.parametrize("options", [{}, {"end": "failed", "config": {"lr": 2}}])
def test_a_start_from_step_1_after_the_end_or_with_another_config_is_a_new_run(tmp_path, options):
    logs = two_starts(tmp_path, **options)
    assert losses(logs, tmp_path) == [*FIRST, ("toy#2", 1, 2), ("toy#2", 2, 2)]
    assert [run["goodput"]["restarts"] for run in why(logs).values()] == [0, 0]
    backfilled(logs, tmp_path)
    assert 'train_loss{run_id="toy#2"' in (tmp_path / "out.om").read_text()


@pytest.mark.parametrize("end", ["failed", "stopped", None])
def test_starting_over_after_a_crash_is_a_restart_that_keeps_the_abandoned_steps(tmp_path, end):
    logs = two_starts(tmp_path, end=end, config={"resume_from": "nothing yet"})
    assert losses(logs, tmp_path) == [*FIRST, ("toy", 1, 2), ("toy", 2, 2)]
    assert [row["abandoned"] for row in as_csv(logs, tmp_path)] == list("11100")
    assert why(logs)["toy"]["goodput"]["restarts"] == 1
    text, charts = as_report(logs)
    assert "It restarted once and repeated 3 steps. It started over from step 1." in text
    curves = {trace["name"]: trace["y"] for trace in charts["Loss"]["traces"]}
    assert curves == {"toy": [2, 2], "toy, abandoned": [1, 1, 1]}
    assert main(["export", str(logs), "--to=tensorboard"]) == 0
    folder = logs / "tensorboard-export"
    assert [len(tensorboard_scalars(run, "train/loss")) for run in sorted(folder.iterdir())] == [
        2,
        3,
    ]


@pytest.mark.parametrize("options", [{}, {"config": {"lr": 2}}])
def test_a_resume_replaces_the_steps_that_it_went_over(tmp_path, options):
    logs = two_starts(tmp_path, first_step=3, **options)
    assert losses(logs, tmp_path) == [*FIRST[:2], ("toy", 3, 2), ("toy", 4, 2)]


def test_a_log_of_release_0_2_keeps_the_steps_of_both_its_trainers(tmp_path):
    rows = part([1, 2, 3, 1, 2], lambda step: step)
    rows[0]["versions"] = {"otel_train": "0.2.0"}
    logged = [(step, loss) for _, step, loss in losses(write(tmp_path / "logs", rows), tmp_path)]
    assert logged == [(1, 1), (2, 2), (3, 3), (4, 1), (5, 2)]
