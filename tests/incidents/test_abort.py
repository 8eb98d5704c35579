"""`abort_after` in real jobs, which all run at once. test_deadline.py has its rules."""

import contextlib
import re
import signal
import sys
import time
from types import SimpleNamespace

import pytest

from otel_train.core.settings import read_settings
from tests.support.incidents import why, without_times
from tests.support.ports import free_port
from tests.support.processes import eventually, fresh_node

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a held GIL needs /proc")

RANKS = """
    import ctypes, torch.distributed as dist
    case, rank = sys.argv[1], int(os.environ["RANK"])
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    if case in ("saves", "deadlock"):  # each rank as on a node of its own
        os.environ["OTEL_TRAIN_RUNTIME_DIR"] += f"/{rank}"
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    run = otel_train.instrument(model, run_id=case, log_dir=sys.argv[2])

    def read_shard():
        time.sleep(600)

    def tokenize():
        ctypes.PyDLL(None).sleep(600)

    train(5)
    time.sleep(1)
    if case == "saves":
        if rank == 0:
            with run.phase("checkpoint"):
                time.sleep(25)
        dist.barrier()
    elif case == "deadlock":
        dist.recv(torch.zeros(1), 1 - rank)
    elif rank == 1 and attempt == "0":
        tokenize() if case == "gil" else read_shard()
    train(5)
    dist.barrier()
    dist.destroy_process_group()
"""
# With no launcher the store is in rank 0, which leaves before rank 1's time is up.
STORE_GOES = """
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    otel_train.instrument(model, abort_after=18 if torch.distributed.get_rank() else 10, linger=0)
    train(5)
    time.sleep(600)
"""
FULL_STDERR = """
    otel_train.instrument(model, abort_after=10, run_id="alone", log_dir=sys.argv[1])
    train(5)
    time.sleep(2)
    os.dup2(os.pipe()[1], 2)
    def report():
        print("x" * 2**20, file=sys.stderr)
    report()
"""
SUSPENDED = """
    otel_train.instrument(model, abort_after=10)
    train(5)
    print("training", flush=True)
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.1)
    time.sleep(2)
    train(5)
"""
TWO_RUNS = """
    otel_train.instrument(model, abort_after=10, run_id="first")
    train(5)
    second = torch.nn.Linear(2, 2)
    run = otel_train.instrument(second, abort_after=10, run_id="second", linger=3)
    with run.phase("checkpoint"):  # it closes first, and lingers while the other is overdue
        time.sleep(22)
"""
HOLDS_GIL = """
    import ctypes
    otel_train.instrument(model, abort_after=10, run_id="alone", log_dir=sys.argv[1])
    train(5)
    time.sleep(2)
    def tokenize():
        ctypes.PyDLL(None).sleep(600)
    tokenize()
"""
# Its ten times as long would take the test two minutes.
HASTY_SIDECAR = """
    from otel_train.cli import main
    from otel_train.core import criteria
    criteria.PATIENCE = 1
    main(["serve"])
"""
ALONE = {
    "gil alone": HOLDS_GIL,
    "full stderr": FULL_STDERR,
    "two runs": TWO_RUNS,
    "suspended": SUSPENDED,
}


def restarting():
    """As docs/api.md has it, but on loopback."""
    return {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1,
        "PET_MAX_RESTARTS": 1,
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ENDPOINT": f"127.0.0.1:{free_port()}",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }


@pytest.fixture(scope="module")
def jobs():
    with contextlib.ExitStack() as stack:
        jobs = {}

        for name in ("sleep", "gil", "saves", "deadlock", "restarts", *ALONE):
            node = stack.enter_context(fresh_node())
            logs, variables = node.directory / "logs", node.variables
            if name == "gil alone":
                node.python(node.write(HASTY_SIDECAR, prelude=""), **variables, OTEL_TRAIN_LINGER=0)
                eventually(node.scrape)
            if name in ALONE:
                process = node.script(ALONE[name], logs, **variables)
            else:
                variables = variables | {"OTEL_TRAIN_ABORT_AFTER": 10}
                variables |= restarting() if name == "restarts" else {}
                process = node.torchrun(2, node.write(RANKS), name, logs, **variables)
            jobs[name] = SimpleNamespace(node=node, logs=logs, process=process)
        node = stack.enter_context(fresh_node())
        world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        jobs["store goes"] = [
            node.script(STORE_GOES, **node.variables, **world, RANK=rank) for rank in range(2)
        ]
        suspended = jobs["suspended"].process.wait_for("training")
        suspended.send_signal(signal.SIGSTOP)
        time.sleep(20)
        suspended.send_signal(signal.SIGCONT)
        jobs["suspended"].logs.touch()
        yield jobs


def test_a_rank_leaves_in_time_after_the_one_that_held_the_store(jobs):
    for rank in jobs["store goes"]:
        rank.finish(75, seconds=100)


def statuses(torchrun):
    return set(re.findall(r"exitcode *: (-?\d+)", torchrun.err))


@pytest.mark.parametrize(("case", "function"), [("sleep", "read_shard"), ("gil", "tokenize")])
def test_a_hung_job_ends_and_still_names_the_rank_that_held_it_up(jobs, case, function):
    job = jobs[case]
    assert "75" in statuses(job.process.finish(1))
    assert "exits with status 75, since its stall has outlasted abort_after" in job.process.err
    scrape = job.node.scrape_when(lambda scrape: "running" not in scrape.states().values())
    labels = {s.labels["rank"]: s.labels for s in scrape.select("train_incident_info")}
    assert {rank: (own["role"], own["place"]) for rank, own in labels.items()} == {
        "0": ("effect", "train.py:train"),
        "1": ("cause", f"train.py:{function}"),
    }
    for place in (job.node.url, job.logs):
        account = why(place)[case]
        assert without_times(account["verdict"]).startswith(f"Rank 1 on H was in `{function}`")
        assert {rank for finding in account["findings"] for rank in finding["ranks"]} == {1}


def test_ranks_on_two_nodes_that_wait_for_each_other_end(jobs):
    assert "75" in statuses(jobs["deadlock"].process.finish(1))


def test_torchrun_starts_the_job_again(jobs):
    jobs["restarts"].process.finish()
    account = why(jobs["restarts"].logs)["restarts"]
    [stall] = [finding for finding in account["findings"] if finding["kind"] == "stall"]
    assert without_times(stall["sentence"]).startswith("Before a restart, rank 1 on H was in `read")
    assert account["healthy"]


def test_a_rank_that_is_stuck_on_its_stderr_ends(jobs):
    jobs["full stderr"].process.finish(75)
    assert "`report`" in why(jobs["full stderr"].logs)["alone"]["verdict"]


def test_the_endpoint_ends_a_lone_rank_that_holds_the_gil(jobs):
    job = jobs["gil alone"]
    job.process.finish(75)
    eventually(lambda: '"gave_up":true' in (job.logs / "alone/rank-0.jsonl").read_text())
    [sample] = job.node.scrape().select("train_incident_info", kind="crash", role="cause")
    assert sample.labels["place"] == "train.py:tokenize"
    for place in (job.node.url, job.logs):
        assert "was in `tokenize`" in why(place)["alone"]["verdict"]


@pytest.mark.parametrize("case", ["saves", "suspended", "two runs"])
def test_a_healthy_job_is_not_ended(jobs, case):
    assert "exits with status" not in jobs[case].process.finish().err


@pytest.mark.parametrize("text", ["0", "-5", "nan", "inf", "10m", "true"])
def test_a_bad_variable_leaves_it_off_and_says_so(text, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRAIN_ABORT_AFTER", text)
    assert read_settings().abort_after is None
    assert "ignoring OTEL_TRAIN_ABORT_AFTER" in caplog.text


@pytest.mark.parametrize("value", [0, True, "60", float("nan")])
def test_a_bad_keyword_raises(value):
    with pytest.raises((TypeError, ValueError), match="abort_after must be"):
        read_settings(abort_after=value)
