"""The starved time and its lines, where the host's work holds the GIL."""

import time

import pytest
import torch

import otel_train
from tests.support.cuda import Net, calls, gpu_work, ids, settled, train
from tests.support.incidents import why
from tests.support.models import sgd
from tests.support.restaging import Staged

pytestmark = pytest.mark.standin

LAYERS, STEPS, LAYER_SECONDS = 16, 24, 0.008


def work_in_python():
    """Shorter than the interval at which Python hands the GIL to a thread that asks for it."""
    until = time.perf_counter() + LAYER_SECONDS / 2
    while time.perf_counter() < until:
        pass


def item(flag):
    flag.item()


def branch(flag):
    if flag:
        pass


def copy(flag):
    torch.zeros(8).to("cuda")


def launch(flag):
    for _ in range(3):
        work_in_python()


CASES = {
    "item": (item, "sync", "mostly after the `.item()` in `item`"),
    "branch": (branch, "sync", "mostly after what seems to be a sync in `branch`"),
    "copy": (copy, "blocking_copy", "mostly after the blocking copy in `copy`"),
    "launch": (launch, "starved", "Work is launched too slowly"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_starved_time_is_measured_and_its_cause_is_named(case, tmp_path_factory):
    cause, kind, words = CASES[case]
    flag = torch.zeros((), device="cuda")

    def after_layer():
        gpu_work(LAYER_SECONDS)
        cause(flag)
        work_in_python()

    def stage(_):
        model, logs = Net(LAYERS, after_layer=after_layer).cuda(), tmp_path_factory.mktemp("logs")
        with otel_train.instrument(model, run_id=case, log_dir=logs) as run:
            train(model, STEPS)
            now = settled(run)
        return {case: (now, why(logs)[case])}

    def assertions(result):
        now, account = result
        starved = now.step_seconds - LAYERS * LAYER_SECONDS
        assert now.starved_seconds / (STEPS - 1) == pytest.approx(starved, rel=0.15)
        assert account["budget"]["starved"] == pytest.approx(starved, rel=0.15)
        sentences = {finding["kind"]: finding["sentence"] for finding in account["findings"]}
        assert words in sentences.get(kind, ""), sentences

    Staged(stage, [case]).check_accusation(case, assertions)


def test_a_device_that_is_well_fed_does_not_starve_whatever_the_host_does(tmp_path):
    model = Net(2, after_layer=lambda: (gpu_work(0.1), work_in_python())).cuda()
    with otel_train.instrument(model, run_id="fed", log_dir=tmp_path) as run:
        train(model, 12)
        assert settled(run).starved_seconds < 0.02 * 11 * 0.2
    assert [finding["kind"] for finding in why(tmp_path)["fed"]["findings"]] == ["nothing"]


def test_no_poll_spoils_a_capture_and_the_polls_go_on_after_it():
    model, spoiled = Net().cuda(), calls("spoiled_capture")
    with otel_train.instrument(model):
        train(model, 3)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            time.sleep(0.05)  # a poll may have been under way
            during = calls("stream_query")
            time.sleep(0.3)
            assert calls("stream_query") == during
        assert any(time.sleep(0.05) or calls("stream_query") > during for _ in range(200))
    assert calls("spoiled_capture") == spoiled
    time.sleep(0.05)
    closed = calls("stream_query")
    time.sleep(0.6)
    assert calls("stream_query") == closed


def test_on_another_stream_the_starved_time_is_absent_and_the_run_says_why(capfd):
    model = Net(after_layer=lambda: gpu_work(0.01)).cuda()
    optimizer = sgd(model)
    with torch.cuda.stream(torch.cuda.Stream()), otel_train.instrument(model) as run:
        for _ in range(12):
            model(ids()).sum().backward()
            optimizer.step()
        now = settled(run)
    assert (now.starved_seconds, sum(now.part_seconds.values()) > 0.3) == (None, True)
    assert "No starved time: only the default stream" in capfd.readouterr().err
