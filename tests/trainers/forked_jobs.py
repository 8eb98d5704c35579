"""Starts jobs on the stand-in through forked.py, and reads what each of their ranks has left."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
# Every operator and every reduction computes its true result.
TRUE_VALUES = "tests.cuda.standin.allmath"
VARIABLES = {
    "STANDIN_REDUCTION": 2**20,
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
    "TORCHDYNAMO_DISABLE": 1,  # to save time
    "OTEL_METRICS_EXPORTER": "none",
}


@dataclass
class Job:
    ranks: int
    arguments: str
    variables: dict = field(default_factory=dict)


class Rank(NamedTuple):
    folder: Path
    own: dict  # the trainer's figures
    output: str
    now: dict | None  # our last snapshot
    log: list[dict]

    def rows(self, kind):
        return [row for row in self.log if row["type"] == kind]

    def by_step(self, name):
        """One figure of the run log's steps, with keys as JSON has them."""
        return {str(row["global_step"]): row.get(name) for row in self.rows("step")}


def _read(folder, rank):
    def text(name):
        return path.read_text() if (path := folder / name).exists() else None

    own, now = json.loads(text(f"{rank}.json")), json.loads(text(f"{rank}.snapshot") or "null")
    lines = (text(f"logs/job/rank-{rank}.jsonl") or "").splitlines()
    return Rank(folder, own, text(f"{rank}.out"), now, [json.loads(line) for line in lines])


def run_jobs(node, script, library, jobs, *, automatic=False, **variables):
    """Gives each job's ranks, by its name. If `automatic`, they run under `otel-train run`."""
    plan = {"imports": [library, TRUE_VALUES], "jobs": []}
    for name, job in jobs.items():
        (folder := node.directory / name).mkdir()
        logging = {"OTEL_TRAIN_LOG_DIR": str(folder / "logs"), "OTEL_TRAIN_RUN_ID": "job"}
        plan["jobs"].append(
            {
                "script": str(HERE / script),
                "arguments": job.arguments.split(),
                "ranks": job.ranks,
                "variables": logging | job.variables,
                "folder": str(folder),
            }
        )
    (path := node.directory / "plan.json").write_text(json.dumps(plan))
    launcher = ["-m", "otel_train", "run"] if automatic else []
    node.python(*launcher, HERE / "forked.py", path, **VARIABLES | variables).finish(seconds=400)
    return {
        name: [_read(node.directory / name, rank) for rank in range(job.ranks)]
        for name, job in jobs.items()
    }
