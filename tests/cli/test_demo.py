import re
import signal

import pytest

from deploy.generator import rules
from tests.support.processes import eventually

DEMO = ("-m", "otel_train", "demo")
PACED = ["tests.support.paced_demo"]
# The shipped rules on a shorter clock. Other tests share the cores, hence the wider margins.
RULES = rules.filled(
    {
        "intervalSeconds": 1,
        "windowSeconds": 6,
        "stallSeconds": 5,
        "confirmSeconds": 1,
        "restartSeconds": 2,
        "persistSeconds": 8,
        "stragglerShare": 0.3,
        "throughputDrop": 0.9,
    }
)


@pytest.mark.parametrize(
    ("fault", "words", "alert"),
    [
        ("straggler", "is slow: it is busy", "TrainStraggler"),
        ("slow-data", "is slow: it waits for data", "TrainInputBound"),
        ("hang", "is stuck in forward", "TrainStalled"),
        ("nan", "has a loss that is not finite", "TrainLossNotFinite"),
    ],
)
def test_each_fault_is_named_and_alerted_and_ctrl_c_stops_every_rank(node, fault, words, alert):
    demo = node.launcher(*DEMO, f"--fault={fault}", "--steps=100000", imports=PACED)
    prometheus = node.prometheus(rules=RULES)
    demo.wait_for(words)
    assert next(line for line in demo.out.splitlines() if words in line).startswith("Rank 1 on ")
    assert eventually(prometheus.alerts_ever_fired) == {(alert, "1")}
    demo.send_signal(signal.SIGINT)
    assert "Traceback" not in demo.finish(130).err
    assert "Rank 1 on " in demo.out.partition("$ otel-train why")[2]
    assert node.scrape().states() == {0: "stopped", 1: "stopped"}


def test_an_oom_fails_its_rank_and_reaches_a_real_prometheus(node):
    query = node.prometheus(rules=RULES)
    demo = node.launcher(*DEMO, "--fault=oom").finish()
    assert "failed after running out of memory" in demo.out.partition("Rank 1 on ")[2]
    eventually(lambda: query("train_device_ooms_total") == {"1": 1})
    assert query('train_run_state{state="failed",rank="1"}') == {"1": 1}
    eventually(lambda: len(query.alerts_ever_fired()) > 1)
    assert query.alerts_ever_fired() == {("TrainOutOfMemory", "1"), ("TrainRankFailed", "1")}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("crash", r"Rank 1 on \S+ failed with ValueError in `_check_batch`"),
        ("spike", r"Rank 1 on \S+ had a spike: the loss rose from .* at step 20\."),
        ("slow-step", r"Rank 1 on \S+ slowed down\. Step 20 took .* in `_write_samples`"),
    ],
)
def test_the_demo_ends_with_what_why_says(node, fault, words):
    demo = node.launcher(*DEMO, f"--fault={fault}", "--steps=24").finish()
    assert re.search(words, demo.out.partition("$ otel-train why")[2]), demo.out


def test_a_healthy_demo_fires_no_alert_while_it_runs_or_once_it_is_stopped(node):
    demo = node.launcher(*DEMO, "--steps=100000", imports=PACED)
    query = node.prometheus(rules=RULES)
    # For longer than a window and the longest wait together, at 4 s between the trends.
    eventually(lambda: query("count_over_time(run:train_busy_time:max_excess[1h]) > 4"))
    demo.send_signal(signal.SIGINT)
    eventually(lambda: query("max_over_time(run:train_status:code[4s]) == 1"))
    assert query.alerts_ever_fired() == set()


def test_pipeline_and_tensor_parallelism(node):
    demo = node.launcher(*DEMO, "--dp=1", "--pp=2", "--tp=2", "--steps=4").finish()
    assert "(dp 1, pp 2, tp 2)" in demo.err
    assert sum(node.scrape().by_rank("train_tokens_total").values()) == 4 * 8 * 64
