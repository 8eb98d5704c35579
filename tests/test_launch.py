import json

import pytest

from otel_train.core import launch
from tests.support.run_logs import as_csv

SRUN = {
    "SLURM_JOB_ID": "9",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "5",
    "SLURM_NTASKS": "8",
    "SLURM_LOCALID": "1",
}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}
MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
SBATCH = {"SLURM_JOB_NODELIST": "a", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}


@pytest.fixture
def use(monkeypatch):
    def use(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return use


@pytest.mark.parametrize(
    ("variables", "distributed", "expected"),
    [
        ({}, None, (0, 0, 1)),
        (SRUN, None, (5, 1, 8)),
        (MPI, None, (3, 1, 4)),
        ({**SRUN, "SLURM_PROCID": "0", **TORCHRUN}, None, (1, 1, 2)),
        (TORCHRUN, (6, 8), (6, 1, 8)),
        (SBATCH, None, (0, 0, 1)),
        ({"RANK": "1", "WORLD_SIZE": "2", "PET_NPROC_PER_NODE": "8"}, None, (None, None, None)),
        ({"MASTER_ADDR": "head"}, None, (None, None, None)),
        ({"RANK": "x", "WORLD_SIZE": "2"}, None, (None, None, None)),
    ],
)
def test_rank_local_rank_and_world_size(use, variables, distributed, expected):
    use(variables)
    found = launch.placement(distributed)
    assert (found.rank, found.local_rank, found.world_size) == expected


@pytest.mark.parametrize(
    "extra",
    [
        ["--local-rank=3"],
        ["--local_rank", "3"],
        ["--resume"],
        ["--resume_from_checkpoint", "out/step-100"],
        ["--trainer.resume-from=out"],
        ["ckpt_path=last.ckpt"],
    ],
)
def test_the_run_id_ignores_arguments_for_local_rank_and_resuming(extra):
    plain = launch.default_run_id(["jobs/train.py", "--lr", "1"])
    assert plain.startswith("train-")
    assert launch.default_run_id(["jobs/train.py", *extra, "--lr", "1"]) == plain
    assert launch.default_run_id(["jobs/train.py", "--lr", "1", *extra]) == plain


def test_experiments_in_one_allocation_differ_and_a_requeued_job_keeps_its_id(use):
    use({**SRUN, "TORCHELASTIC_RUN_ID": "first"})
    first = launch.default_run_id(["train.py", "--lr=1"])
    assert launch.default_run_id(["train.py", "--lr=2"]) != first
    use({"SLURM_RESTART_COUNT": "1", "TORCHELASTIC_RUN_ID": "second", "MASTER_ADDR": "other"})
    assert launch.default_run_id(["train.py", "--lr=1"]) == first
    assert launch.placement().restarts == 1
    use({"SLURM_JOB_ID": "10"})
    assert launch.default_run_id(["train.py", "--lr=1"]) != first


def test_a_loopback_master_or_a_run_id_of_none_names_no_launch(use):
    alone = launch.default_run_id(["train.py"])
    use({"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "none"})
    assert launch.default_run_id(["train.py"]) == alone
    use({"MASTER_ADDR": "job-0.workers"})
    assert launch.default_run_id(["train.py"]) != alone


AGENT = {
    **TORCHRUN,
    "LOCAL_WORLD_SIZE": "1",
    "GROUP_WORLD_SIZE": "2",
    "TORCHELASTIC_RUN_ID": "none",
    "TORCHELASTIC_RESTART_COUNT": "0",
    "TORCHELASTIC_MAX_RESTARTS": "0",
}
RESTARTED = {**AGENT, "TORCHELASTIC_MAX_RESTARTS": "3", "TORCHELASTIC_RESTART_COUNT": "1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({**AGENT, "OTEL_TRAIN_RESTARTS": "2"}, 2),
        ({**AGENT, "OTEL_TRAIN_RESTARTS": ""}, 0),
        ({**SRUN, "SLURM_RESTART_COUNT": "1", "OTEL_TRAIN_RESTARTS": "4"}, 4),
        ({**RESTARTED, "LOCAL_WORLD_SIZE": "2", "OTEL_TRAIN_RESTARTS": "2"}, 3),
        (RESTARTED, None),
        ({**RESTARTED, "OTEL_TRAIN_RESTARTS": "2"}, None),
        ({**AGENT, "PET_NNODES": "2:3"}, None),
        ({**AGENT, "PET_NNODES": "2:2"}, 0),
    ],
)
def test_the_restart_count_is_absent_where_nodes_would_disagree(use, variables, expected):
    use(variables)
    assert launch.placement().restarts == expected


def test_a_job_that_may_lose_rank_0s_node_is_known_by_its_rendezvous(use):
    def run_id(endpoint, master, **more):
        use({**RESTARTED, "PET_RDZV_ENDPOINT": endpoint, "MASTER_ADDR": master, **more})
        return launch.default_run_id(["train.py"])

    assert run_id("store:29400", "a") == run_id("Store", "b") != run_id("store:29401", "a")
    assert not launch.may_split_run_id()
    for anywhere in ("localhost:0", "127.0.0.1:29400", "[::1]:29400", "0.0.0.0:29400"):
        assert run_id(anywhere, "a") != run_id(anywhere, "b") and launch.may_split_run_id()
    # The nodes of a job that never restarts by itself need not spell the address alike.
    assert run_id("localhost", "a", **AGENT) == run_id("a", "a", **AGENT)


WORKERS = """
import json, multiprocessing, os
from concurrent.futures import ProcessPoolExecutor
from otel_train.core import launch

def ids(barrier, queue):
    barrier.wait()  # so that no worker takes two tasks
    by_size = launch.default_run_id_by_size()
    queue.put([by_size(1), by_size(2)])

if __name__ == "__main__":
    found = {}
    with multiprocessing.Manager() as manager:
        shared = manager.Barrier(2), manager.Queue()
        for method in ("fork", "spawn", "forkserver"):
            context = multiprocessing.get_context(method)
            with context.Pool(2) as pool:
                pool.starmap(ids, [shared] * 2, chunksize=1)
            found[method] = [shared[1].get(), shared[1].get()]
        with ProcessPoolExecutor(2) as pool:
            list(pool.map(ids, *zip(shared, shared)))
        found["futures"] = [shared[1].get(), shared[1].get()]
        for _ in range(2):
            multiprocessing.Process(target=ids, args=shared).start()
        found["processes"] = sorted([shared[1].get(), shared[1].get()])
    print(json.dumps(found))
"""


def test_a_requeued_jobs_workers_share_an_id_only_as_ranks(node):
    script = node.write(WORKERS, prelude="")
    first, second = (json.loads(node.python(script, **SRUN).finish().out) for _ in range(2))
    processes = second.pop("processes")
    assert first.pop("processes") == processes
    workers = [
        *processes,
        *(ids for job in (first, second) for pool in job.values() for ids in pool),
    ]
    as_trials, as_ranks = map(set, zip(*workers, strict=True))
    assert (len(workers), len(as_trials - as_ranks), len(as_ranks)) == (18, 18, 1)


def test_trials_in_a_pool_have_logs_of_their_own_and_ranks_that_join_late_share_one(node):
    source = """
        import multiprocessing
        def work(loss, rank=None):
            with otel_train.instrument(model, log_dir="logs") as run:
                if rank is not None:
                    store = f"file://{os.getcwd()}/store"
                    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
                run.record(loss=loss)
                train(1)
        fork = multiprocessing.get_context("fork")
        with fork.Pool(2) as pool:
            pool.map(work, [1, 2, 3])
        ranks = [fork.Process(target=work, args=(10 + 10 * rank, rank)) for rank in range(2)]
        for method in ("start", "join"):
            for rank in ranks:
                getattr(rank, method)()
    """
    node.script(source, cwd=node.directory).finish()
    rows = as_csv(node.directory / "logs", node.directory)
    assert sorted(float(row["loss"]) for row in rows) == [1, 2, 3, 15]
    shown = {s.labels["run_id"] for s in node.scrape().select("train_steps_total")}
    assert len(shown) == 4 and shown == {row["run_id"] for row in rows}
