"""Each fault on NCCL under torchrun, where every host but a stuck one waits in `.item()`."""

import ctypes
import re

import pytest

import otel_train
from tests.support.cuda import Net, standin, train
from tests.support.incidents import HOST, frame, sentences, staged, why, without_times
from tests.support.processes import eventually

pytestmark = pytest.mark.standin

STALLING = ["sleep", "worker", "gil", "skipped", "different", "gpu"]


@pytest.fixture(scope="module")
def seen():
    return staged([*STALLING, "queue"], ["exception"], ON_GPU=1, STANDIN_MATCH_COLLECTIVES=1)


@pytest.mark.parametrize("case", STALLING)
def test_why_names_the_rank_and_function_of_a_hang(seen, case):
    assert without_times(seen.live[case]["verdict"]) == sentences(".item()")[case]
    assert seen.logged[case]["ranks"] == [1]


@pytest.mark.parametrize("source", ["live", "logged"])
def test_a_rank_whose_launch_queue_is_full_is_not_blamed(seen, source):
    account = getattr(seen, source)["queue"]
    assert account["ranks"] == [1]
    assert frame("read_shard", "sleep") in account["verdict"]
    assert re.search(r"\. Rank 0 on \S+ (is|was) silent, as when a launch", account["verdict"])


def test_neither_our_marks_nor_the_flight_recorder_silence_a_rank_with_a_full_queue(seen):
    stalls = [row["evidence"] for row in seen.rows["queue", 2] if row.get("kind") == "stall"]
    assert [stall for stall in stalls if "silent" in stall] == []
    assert stalls[-1]["device_is_silent"]


@pytest.mark.parametrize("source", ["live", "logged"])
def test_why_names_the_rank_that_failed_and_not_those_that_wait_for_it(seen, source):
    exception, killed = (getattr(seen, source)[case] for case in ("exception", "killed"))
    place = frame("check_batch", "raise")
    assert exception["verdict"].startswith(f"Rank 1 on {HOST} failed with ValueError in {place}")
    assert killed["verdict"].startswith(f"Rank 1 on {HOST} was killed or crashed after step 5.")
    assert exception["ranks"] == killed["ranks"] == [1]


def test_an_xid_error_is_given_with_its_meaning(tmp_path):
    with otel_train.instrument(model := Net().cuda(), run_id="x", log_dir=tmp_path) as run:
        train(model, 3)

        def reported():
            standin().standin_xid(ctypes.c_int(48))  # again, as an earlier test's run may take it
            return run.snapshot().incidents["gpu_error"]

        eventually(reported)
    standin().standin_xid(ctypes.c_int(0))
    error = why(tmp_path)["x"]["findings"][0]
    assert error["sentence"].endswith(
        "the card reported XID 48, which means a double-bit ECC error."
    )
    assert (error["evidence"]["xid"], error["global_step"]) == (48, 3)
    assert error["advice"].startswith(f"Drain {HOST}")


def test_a_card_that_has_gone_is_an_incident(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_NVML", "lost")
    with otel_train.instrument(model := Net().cuda(), run_id="x", log_dir=tmp_path) as run:
        train(model, 3)
        eventually(lambda: run.snapshot().incidents["gpu_error"])
    assert "the card is gone" in why(tmp_path)["x"]["verdict"]


def test_nccls_watchdog_is_named_if_it_meets_a_cuda_error_before_python_does(script, node):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with one_rank_group():
            otel_train.instrument(model := Net().cuda(), run_id="x", log_dir=sys.argv[1])
            train(model, 3)
            while not os.path.exists(sys.argv[1] + "/go"):
                time.sleep(0.02)
            hold_device()
            torch.distributed.all_reduce(model.head.weight.data)
            standin().standin_fail(700)
            time.sleep(60)
    """
    job, log = script(source, node.directory), node.directory / "x" / "rank-0.jsonl"
    eventually(lambda: any(log.name in p.read_text() for p in node.directory.rglob("*.incidents")))
    (node.directory / "go").touch()
    assert "watchdog thread terminated" in job.finish(-6).err
    eventually(lambda: '"type":"end"' in log.read_text())
    assert "was aborted by NCCL's watchdog" in why(log.parent)["x"]["verdict"]
