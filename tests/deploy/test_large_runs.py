"""A run so large that the rules read most of its ranks only now and then, or not at all.

Four ranks stand for it, of which the last has a number that makes it no witness.
"""

import pytest

from tests.deploy.faults import hang, retry_storm
from tests.deploy.test_alerts import EVER_FIRED
from tests.support.fleet import GIB
from tests.support.promtool import Story

FAR = {"rank": "1235", "host": "node-1"}
STATUS = "max(run:train_status:code)"


def large(**fields):
    return Story(**fields).set(3, target={"rank": "1235"})


def test_an_extreme_on_a_far_rank_is_the_runs_and_no_part_passes_for_the_whole(tmp_path):
    story = large(saved_at=1.0).set(3, peak_gib=70, celsius=85, saved_at=7.0).wait(3)
    peak = "run:train_device_memory_peak_allocated_bytes:max"
    answers = {
        f"max({peak})": 70 * GIB,
        f"max(min_over_time({peak}[1h]))": 70 * GIB,
        "max(run:train_gpu_temperature_celsius:max)": 85,
        "max(run:train_last_checkpoint_timestamp_seconds:max)": 7,
        'max(rank:train_device_memory:top_ratio{rank="1235"})': 70 / 80,
    }
    story.check(tmp_path, answers.items())


def test_a_small_runs_figures_follow_each_scrape(tmp_path):
    story = Story().wait(2).set(3, peak_gib=70).wait(1)
    peak = "max(run:train_device_memory_peak_allocated_bytes:max)"
    story.check(tmp_path, [(peak, 70 * GIB)])


def test_a_stage_with_few_witnesses_counts_as_much_as_another(tmp_path):
    story = large().set(0, 1, data_share=0.25).set(2, 3, data_share=0).wait(3)
    share = 'round(max(run:train_phase_time:ratio{phase="data"}), 0.025)'
    story.check(tmp_path, [(share, 0.125)])


def test_a_far_rank_that_saves_alone_pauses_the_run_until_the_next_step(tmp_path):
    story = large().wait(3).set(held_in="forward").set(3, held_in="checkpoint").wait(9)
    saving = story.now
    story.set(held_in=None).wait(1).check(
        tmp_path, [(STATUS, 4, saving), (STATUS, 3), (EVER_FIRED, [])]
    )


@pytest.mark.parametrize(
    ("alert", "story"),
    [
        ("TrainStalled", lambda: hang(large().wait(4)).wait(7)),
        ("TrainLossNotFinite", lambda: large().wait(2).set(3, loss_factor=float("nan")).wait(3)),
        ("TrainGpuEccError", lambda: large().wait(3).set(3, ecc_errors=1).wait(4)),
        ("TrainMemoryNearlyFull", lambda: large().set(3, peak_gib=78).wait(14)),
        ("TrainAllocatorRetries", lambda: retry_storm(large(), 10)),
        ("TrainReplicasDrifted", lambda: large(pp=1, layers_step=1).set(3, checksum=1).wait(5)),
    ],
)
def test_an_alert_names_a_far_rank_from_the_first(tmp_path, alert, story):
    fired = f"group by (alertname, rank, host) ({EVER_FIRED})"
    story().check(tmp_path, [(fired, [({"alertname": alert, **FAR}, 1)])])
