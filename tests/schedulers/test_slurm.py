"""deploy/slurm/train.sbatch under a real SLURM, found and judged by a real Prometheus."""

import pytest
import yaml

from deploy.generator import rules
from tests.support.incidents import output_of
from tests.support.manual import commands
from tests.support.ports import free_port
from tests.support.processes import ROOT, Prometheus, eventually, fresh_node
from tests.support.slurm import Slurm

FINISHED, STOPPED, STEPPING = 0, 1, 3
ENDS = ("normal", "cancelled", "time limit", "requeued")
_, SUBMIT, ASK_PROMETHEUS, ASK_FILES, RESTARTING = commands("docs/guides/slurm.md")
*GUIDES_OPTIONS, BATCH_SCRIPT = SUBMIT[2:-3]
SCRIPT = """
    otel_train.instrument(model, labels={"case": sys.argv[1]})
    print("GPUs:", os.environ["SLURM_GPUS_ON_NODE"], flush=True)
    while not os.path.exists(sys.argv[2]):
        train(1)
        time.sleep(0.5)
"""
HANGS_ONCE = """
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    otel_train.instrument(model, run_id="hangs")
    train(5)
    def read_shard():
        time.sleep(600)
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        read_shard()
    train(5)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""


class Jobs:
    """One job for each way to end, all started at once."""

    def __init__(self, node, slurm):
        self.node, self.slurm, self.folder = node, slurm, node.directory
        self.targets = node.directory / "targets"
        self.targets.mkdir()
        config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yaml").read_text())
        (job,) = config["scrape_configs"]
        job |= {"static_configs": [], "file_sd_configs": [{"files": [f"{self.targets}/*.json"]}]}
        shipped = rules.filled({"intervalSeconds": 2, "restartSeconds": 120})
        self.prometheus = Prometheus(node, job, shipped, seconds=4)
        script, self.ids = node.write(SCRIPT), {}
        for end in ENDS:
            is_whole = end == "normal"
            self.ids[end] = self.slurm.submit(
                *([] if is_whole else [*GUIDES_OPTIONS, "--gpus-per-node=1"]),  # the last one holds
                *["--nodes=1", "--time=60", BATCH_SCRIPT, script, end, node.directory / end],
                TARGETS_DIR=self.targets,
                MASTER_PORT=free_port(),  # the script's own choice may be one of SLURM's here
                RANKS_PER_NODE=2 if is_whole else None,
                OTEL_METRICS_EXPORTER="prometheus",
                OTEL_TRAIN_RUNTIME_DIR=node.directory,
                INCIDENTS_DIR=node.directory / f"{end}.incidents",
            )
        for end in ENDS:
            self.wait_for(end, STEPPING)
        # SLURM looks at time limits twice a minute, so this one is set going at once.
        self.slurm("scontrol", "update", f"JobId={self.ids['time limit']}", "TimeLimit=2")

    def ranks(self, end):
        found = self.prometheus.query(f'last_over_time(train_run_info{{case="{end}"}}[1h])')
        return {(labels["run_id"], labels["rank"], labels["world_size"]) for labels, _ in found}

    def of_run(self, end, expression):
        runs = f'last_over_time(train_run_info{{case="{end}"}}[1h])'
        return self.prometheus(f"({expression}) and on (run_id) {runs}").get(None)

    def wait_for(self, end, status):
        try:
            eventually(lambda: self.of_run(end, "run:train_status:code") == status, 180)
        except AssertionError:
            now = self.of_run(end, "run:train_status:code")
            pytest.fail(f"the status is {now}:\n{self.slurm.output(self.ids[end])}")

    def ended(self, end):
        """SLURM's state and the run's status, once the job is off Prometheus's list."""
        job = self.ids[end]
        eventually(lambda: self.slurm.state(job) not in ("RUNNING", "COMPLETING"))
        assert not (self.targets / f"{job}.json").exists()
        eventually(lambda: self.of_run(end, "run:train_last_step_timestamp_seconds:max") is None)
        eventually(lambda: self.of_run(end, "run:train_status:code") != STEPPING)
        return self.slurm.state(job), self.of_run(end, "run:train_status:code")


@pytest.fixture(scope="module")
def jobs():
    with fresh_node() as node:
        slurm = Slurm(node, gpus=11)
        try:
            yield (jobs := Jobs(node, slurm))
            assert jobs.prometheus.alerts_ever_fired() == set()
        finally:
            slurm.drain()


def test_a_job_gets_its_gpus_is_one_run_and_finishes(jobs):
    (jobs.folder / "normal").touch()
    assert jobs.ended("normal") == ("COMPLETED", FINISHED)
    assert "GPUs: 8" in jobs.slurm.output(jobs.ids["normal"])
    ((run_id, *_), _) = ranks = jobs.ranks("normal")
    assert ranks == {(run_id, "0", "2"), (run_id, "1", "2")}
    assert jobs.prometheus.query('up{endpoint="otel-train"}')


def test_a_cancelled_job_is_stopped_and_has_not_vanished(jobs):
    jobs.slurm("scancel", jobs.ids["cancelled"])
    assert jobs.ended("cancelled") == ("CANCELLED", STOPPED)


def test_a_requeued_job_is_stopped_and_goes_on_as_the_same_run(jobs):
    jobs.slurm("scontrol", "requeuehold", jobs.ids["requeued"])
    assert jobs.ended("requeued") == ("PENDING", STOPPED)
    jobs.slurm("scontrol", "release", jobs.ids["requeued"])
    jobs.wait_for("requeued", STEPPING)
    assert len(jobs.ranks("requeued")) == 1
    assert jobs.of_run("requeued", "run:train_run_restarts:max") == 1
    # Prometheus shows each rule's result as it has it, and this rule comes after the status.
    eventually(
        lambda: jobs.of_run("requeued", 'run:train_lifetime_seconds:sum{part="downtime"} > 1')
    )


def test_a_job_is_told_of_its_time_limit_and_is_stopped_before_it(jobs):
    assert jobs.ended("time limit") == ("FAILED", STOPPED)


def test_a_hung_job_restarts_and_the_guides_commands_name_the_cause(jobs):
    (targets := jobs.folder / "hung").mkdir()
    discovery = {"files": [f"{targets}/*.json"]}
    prometheus = Prometheus(jobs.node, {"job_name": "train", "file_sd_configs": [discovery]})
    variables = dict(word.split("=") for word in RESTARTING[1:]) | {"OTEL_TRAIN_ABORT_AFTER": 10}
    job = jobs.slurm.submit(
        *["--nodes=1", "--gpus-per-node=2", f"--chdir={jobs.folder}", BATCH_SCRIPT],
        jobs.node.write(HANGS_ONCE),
        TARGETS_DIR=targets,
        MASTER_PORT=free_port(),
        OTEL_METRICS_EXPORTER="prometheus",
        OTEL_TRAIN_RUNTIME_DIR=jobs.folder,
        **variables,
    )
    eventually(lambda: jobs.slurm.state(job) in ("COMPLETED", "FAILED"), 180)
    output = jobs.slurm.output(job)
    assert jobs.slurm.state(job) == "COMPLETED", output
    assert "exits with status 75" in output and '{"' not in output

    own = {"http://prometheus:9090": prometheus.url, "RUN_ID": "hangs"}
    files = jobs.folder.glob(ASK_FILES[2].replace("JOB_ID", job))
    for words in ([own.get(word, word) for word in ASK_PROMETHEUS[1:]], [ASK_FILES[1], *files]):
        assert "rank 1 on localhost was in `read_shard`" in " ".join(output_of(*words).split())
