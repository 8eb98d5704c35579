import json
import signal
import socket
import time

import pytest

from otel_train.cli import main
from tests.support.processes import eventually
from tests.support.run_logs import (
    NO_TELEMETRY,
    as_csv,
    column,
    tensorboard_scalars,
    wandb_config_and_tags,
    wandb_history,
    wandb_records,
)

LEARNING = """
def learn(first, last):
    for step in range(first, last + 1):
        loss = model(torch.randint(16, (2, 4))).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(step, loss.item(), flush=True)
        yield step
options = {"run_id": "r", "config": {"width": 8, "hf_token": "s3cr3t"}, "tags": ["ours"]}
"""
RESUMABLE = f"""{LEARNING}
first, last = map(int, sys.argv[1:])
options |= {{"log_dir": "logs", "tensorboard": True, "wandb": True, "log_every": 5}}
run = otel_train.instrument(model, start_step=first - 1, **options)
for step in learn(first, last):
    run.log({{"each": step}})
    if step == 33:
        run.log({{"eval/loss": 0.5}}, step=22)
if first == 1:
    time.sleep(100)
"""


def printed(process):
    return {int(step): float(loss) for step, loss in map(str.split, process.out.splitlines())}


def test_the_log_tensorboard_and_wandb_hold_the_scripts_losses_across_a_kill(node, monkeypatch):
    here, script = node.directory, node.write(RESUMABLE)
    killed = node.forked(script, 1, 30, cwd=here, **NO_TELEMETRY).wait_for("\n30 ")
    stepped_at, log = time.monotonic(), here / "logs/r/rank-0.jsonl"
    eventually(lambda: list(here.rglob("otel-train-config.json")))
    time.sleep(max(stepped_at + 2 - time.monotonic(), 1))
    killed.kill()
    killed.finish(-signal.SIGKILL)
    assert column(as_csv(log.parent, here), "loss") == printed(killed)
    eventually(lambda: any(r.HasField("exit") for r in wandb_records(here / "wandb")), 30)
    with log.open("a") as file:
        file.write('{"type":"step","created_at":"20')
    resumed = node.forked(script, 21, 42, cwd=here, **NO_TELEMETRY).finish()
    assert "Training goes on" not in resumed.err and "offline-run" in resumed.err

    losses = printed(killed) | printed(resumed)
    assert losses[25] != printed(killed)[25]
    mirrored = [(step, losses[step]) for step in (1, 5, 10, 15, 20, 21, 25, 30, 35, 40, 42)]
    assert column(as_csv(log.parent, here), "loss") == losses
    board = log.parent / "tensorboard"
    assert tensorboard_scalars(board, "train/loss") == mirrored
    assert tensorboard_scalars(board, "eval/loss") == [(22, 0.5)]
    assert tensorboard_scalars(board, "each") == [(step, step) for step, _ in mirrored]
    history = wandb_history(here / "wandb")
    history.sort(key=lambda row: row["_timestamp"])
    latest = {row["global_step"]: row["train/loss"] for row in history if "train/loss" in row}
    assert sorted(latest.items()) == mirrored
    config, tags = wandb_config_and_tags(here / "wandb")
    assert (config["width"], config["hf_token"], tags) == (8, "***", {"ours"})
    files = list(here.rglob("otel-train-config.json"))
    assert json.loads(files[0].read_text()) == {"width": 8, "hf_token": "***"}
    assert len({path.parents[1].name.rpartition("-")[2] for path in files}) == 1

    assert main(["export", str(here / "logs"), "--to=tensorboard"]) == 0
    assert dict(tensorboard_scalars(here / "logs/tensorboard-export/r", "train/loss")) == losses
    node.python("-m", "otel_train", "export", log.parent, "--to=wandb", **NO_TELEMETRY).finish()
    exported = wandb_history(log.parent / "wandb")
    assert {r["global_step"]: r["train/loss"] for r in exported if "train/loss" in r} == losses
    assert wandb_config_and_tags(log.parent / "wandb")[1] == {"ours"}


@pytest.mark.parametrize(
    ("keyword", "ending", "steps"),
    [("", "wandb.finish()", range(20)), (", step=10 * step", "", range(10, 210, 10))],
    ids=["counted by W&B, finished by the script", "given by the script, left open"],
)
def test_the_scripts_own_wandb_run_is_joined_and_keeps_its_steps(node, keyword, ending, steps):
    source = f"""{LEARNING}
import wandb
otel_train.instrument(model, wandb=True, log_every=5, **options)
wandb.init(config={{"width": 99}}, tags=["theirs"])
for step in learn(1, 20):
    wandb.log({{"mine": step}}{keyword})
    time.sleep(0.2 * (step < 10))
{ending}
"""
    job = node.script(source, cwd=node.directory, **NO_TELEMETRY).finish()
    assert len(list(node.directory.rglob("*.wandb"))) == 1
    history = wandb_history(node.directory)
    assert [(r["_step"], r["mine"]) for r in history if "mine" in r] == list(
        zip(steps, range(1, 21), strict=True)
    )
    ours = {
        r["otel_train/global_step"]: r["otel_train/loss"] for r in history if "otel_train/loss" in r
    }
    assert ours == {step: printed(job)[step] for step in (1, 5, 10, 15, 20)}
    config, tags = wandb_config_and_tags(node.directory)
    assert (config["width"], config["hf_token"], tags) == (99, "***", {"ours", "theirs"})


def test_a_run_too_short_for_the_background_thread_is_mirrored_at_exit(node):
    source = f"""{LEARNING}
otel_train.instrument(model, wandb=True, tensorboard=True, **options)
list(learn(1, 1))
"""
    job = node.script(source, cwd=node.directory, **NO_TELEMETRY).finish()
    assert [row["train/loss"] for row in wandb_history(node.directory)] == [printed(job)[1]]
    board = node.directory / "runs/r/tensorboard"
    assert dict(tensorboard_scalars(board, "train/loss")) == printed(job)


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
def test_a_wandb_that_fails_or_hangs_costs_one_warning_and_no_step(node, fault):
    arguments = {"refuses": {"project": "a/b"}, "hangs": {"mode": "online"}}[fault]
    source = f"""{LEARNING}
from otel_train.runlog.sinks import wandb_helper
from otel_train.runlog.sinks import wandb_mirror
from otel_train.runlog import outlet
if {fault == "hangs"}:
    outlet.STUCK_SECONDS = wandb_helper.ORPHAN_SECONDS = 5
    wandb_mirror.WandbMirror.closing_seconds = 1
run = otel_train.instrument(model, log_dir="logs", wandb={arguments}, **options)
for step in learn(1, 10**6):
    time.sleep(0.01)
    if run.snapshot().errors["export"]:
        break
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = {"WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        variables = {**NO_TELEMETRY, **server, "WANDB_API_KEY": "0" * 40, "HOME": node.directory}
        job = node.script(source, cwd=node.directory, **variables).finish(seconds=100)
    assert job.err.count("otel-train: the W&B mirror") == 1, job.err
    assert {"refuses": "Invalid project name", "hangs": "does not answer"}[fault] in job.err
    assert "Traceback" not in job.err
    assert column(as_csv(node.directory / "logs", node.directory), "loss") == printed(job)
