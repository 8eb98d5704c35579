import pytest

from otel_train import launch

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
