import signal

import pytest

from tests.support.processes import eventually

DEMO = ("-m", "otel_train", "demo")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("straggler", "is slow: it is busy"),
        ("slow-data", "is slow: it waits for data"),
        ("hang", "is stuck in forward"),
        ("nan", "has a loss that is not finite"),
    ],
)
def test_each_fault_is_named_and_ctrl_c_stops_every_rank(node, fault, words):
    demo = node.python(*DEMO, f"--fault={fault}", "--steps=100000").wait_for(words)
    assert next(line for line in demo.out.splitlines() if words in line).startswith("Rank 1 on ")
    demo.send_signal(signal.SIGINT)
    assert "Traceback" not in demo.finish(130).err
    assert node.scrape().states() == {0: "stopped", 1: "stopped"}


def test_an_oom_fails_its_rank_and_reaches_a_real_prometheus(node):
    query = node.prometheus()
    demo = node.python(*DEMO, "--fault=oom").finish()
    assert "failed after running out of memory" in demo.out.partition("Rank 1 on ")[2]
    eventually(lambda: query("train_device_ooms_total") == {"1": 1})
    assert query('train_run_state{state="failed",rank="1"}') == {"1": 1}


def test_pipeline_and_tensor_parallelism(node):
    demo = node.python(*DEMO, "--dp=1", "--pp=2", "--tp=2", "--steps=4").finish()
    assert "(dp 1, pp 2, tp 2)" in demo.err
    assert sum(node.scrape().by_rank("train_tokens_total").values()) == 4 * 8 * 64
