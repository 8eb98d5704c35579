import argparse
import dataclasses
import enum
import json
import subprocess
import sys
import threading
from datetime import datetime, timezone
from pathlib import Path

import pydantic
import pytest
import torch

import otel_train
from otel_train.core.config import read_config
from otel_train.core.timestamps import unix_time
from otel_train.runlog.rows import safe_name
from otel_train.runlog.sinks.files import LogFile
from tests.support.models import Gpt, clean, gpt_flops, ids, loss_of, sgd, train
from tests.support.processes import program
from tests.support.run_logs import strict_rows


def rows_of(folder, kind=None, run="r"):
    return [r for r in strict_rows(folder / run / "rank-0.jsonl") if kind in (None, r["type"])]


def test_the_log_opens_with_the_run_and_has_every_step(tmp_path):
    model, began = Gpt(), datetime.now(timezone.utc).timestamp()
    options = {"config": {"lr": 0.01}, "tags": ["a", "b"], "labels": {"team": "t"}}
    with otel_train.instrument(model, run_id="r", log_dir=tmp_path, start_step=7, **options) as run:
        losses = train(model, 1500)
        clean(run)
    rows, steps = rows_of(tmp_path), rows_of(tmp_path, "step")
    opening = rows[0]
    assert (opening["type"], opening["format"], rows[-1]["state"]) == ("run", 1, "finished")
    assert (opening["config"], opening["tags"]) == ({"lr": 0.01}, ["a", "b"])
    assert {"team": "t", "rank": "0", "dp_rank": "0"}.items() <= opening["labels"].items()
    assert opening["parameters"] == sum(p.numel() for p in model.parameters())
    assert (opening["info"]["dp_size"], opening["versions"]["torch"]) == ("1", torch.__version__)
    assert [(s["global_step"], s["loss"]) for s in steps] == list(enumerate(losses, 8))
    assert {(s["tokens"], s["flops"]) for s in steps} == {(64, gpt_flops())}
    assert steps[0]["step_seconds"] is None
    assert steps[9]["step_seconds"] == pytest.approx(sum(steps[9]["phase_seconds"].values()), 1e-3)
    now = datetime.now(timezone.utc).timestamp()
    assert all(r["created_at"].endswith("Z") for r in rows)
    assert all(began - 1 < unix_time(r["created_at"]) < now + 1 for r in rows)


def test_non_finite_numbers_stay_json_and_scalars_keep_their_step(tmp_path):
    model = Gpt()
    with otel_train.instrument(model, run_id="r", log_dir=tmp_path) as run:
        run.log({"before": 1})
        train(model, 2)
        run.log({"up": float("inf"), "down": torch.tensor(-torch.inf)})
        (loss_of(model(ids())) * torch.nan).backward()
        sgd(model).step()
        run.log({"late": 0.5}, step=1)
    assert rows_of(tmp_path, "step")[2]["loss"] == "NaN"
    assert [(r["global_step"], r["values"]) for r in rows_of(tmp_path, "scalars")] == [
        (0, {"before": 1}),
        (2, {"up": "Infinity", "down": "-Infinity"}),
        (1, {"late": 0.5}),
    ]


def test_the_training_thread_writes_nothing(tmp_path, monkeypatch):
    writers, write = set(), LogFile.write
    monkeypatch.setattr(
        LogFile, "write", lambda *args: writers.add(threading.current_thread()) or write(*args)
    )
    model = Gpt()
    with otel_train.instrument(model, log_dir=tmp_path) as run:
        train(model, 3)
        run.snapshot()
    assert writers and threading.current_thread() not in writers


def test_the_commit_is_that_of_the_scripts_repository_and_variables_turn_the_log_on(node):
    script = node.write("otel_train.instrument(model); train(2); os.chdir('/')")
    git = [program("git"), "-C", script.parent, "-c", "user.name=t", "-c", "user.email=t@t"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Train"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    variables = {"LOG_DIR": "logs", "RUN_ID": "r", "TAGS": "a, b", "CONSOLE": "1", "LOG_EVERY": 2}
    variables = {f"OTEL_TRAIN_{name}": value for name, value in variables.items()}
    assert "step 2 |" in node.forked(script, cwd=node.directory, **variables).finish().err
    (opening,) = rows_of(node.directory / "logs", "run")
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (opening["git_commit"], opening["tags"]) == (head, ["a", "b"])


def test_any_run_id_gets_a_folder_of_its_own_inside_the_log_directory():
    run_ids = ["..", ".", "../up", "a/b", "a_b", "a b", "/etc", "-rf", "é", "e" * 300, "e" * 301]
    names = [safe_name(run_id) for run_id in run_ids]
    assert len(set(names)) == len(names) and safe_name("llama-8b_v1.2") == "llama-8b_v1.2"
    assert all(
        Path(name).name == name and name[0] not in ".-" and len(name) < 120 for name in names
    )


SECRETS = "hf_token HF_TOKEN token hub_token wandb_api_key apiKey password db_passwd client_secret"
SECRETS += " aws_secret_access_key AWSAccessKey credentials Authorization private-key sentry_dsn"
HARMLESS = "max_tokens tokenizer pad_token eos_token_id tokens_per_step flops_per_token text_key"
HARMLESS += " num_key_value_heads passes token_dropout author key_dim"


def test_secrets_are_masked_wherever_they_lie_and_nothing_else_is():
    secret, harmless = (dict.fromkeys(names.split(), "s3cr3t") for names in (SECRETS, HARMLESS))
    assert read_config("config", harmless) == harmless
    nested = {
        "deep": [{"er": secret}],
        "data": "postgres://ann:s3cr3t@db/set?api_key=s3cr3t&limit=5",
        "argv": ["--hf-token", "s3cr3t", "--password=s3cr3t", "--max-tokens", "5"],
        "client": type("Client", (), {"__repr__": lambda _: "s3cr3t"})(),
        "use_auth_token": True,
    }
    masked = read_config("config", nested)
    assert "s3cr3t" not in json.dumps(masked)
    assert masked["data"] == "postgres://***@db/set?api_key=***&limit=5"
    assert (masked["argv"][-1], masked["use_auth_token"]) == ("5", True)


def test_a_config_may_be_a_dataclass_a_pydantic_model_or_a_namespace():
    @dataclasses.dataclass
    class Optimizer:
        betas: tuple = (0.9, 0.95)
        clip: float = float("inf")

    class Model(pydantic.BaseModel):
        path: Path = Path("/data")
        optimizer: object = Optimizer()

    loop = []
    loop.append(loop)
    kind = enum.Enum("Kind", "DENSE").DENSE
    config = argparse.Namespace(
        model=Model(), dtype=torch.bfloat16, weights=torch.ones(3), kind=kind, loop=loop, ids={2, 1}
    )
    assert read_config("config", config) == {
        "model": {"path": "/data", "optimizer": {"betas": [0.9, 0.95], "clip": "Infinity"}},
        "dtype": "torch.bfloat16",
        "weights": "<Tensor>",
        "kind": "DENSE",
        "loop": ["<nested>"],
        "ids": [1, 2],
    }


@pytest.mark.parametrize("extra", ["tensorboard", "wandb"])
def test_a_missing_extra_gives_the_install_command(extra, monkeypatch, caplog):
    monkeypatch.setattr("otel_train.core.extras._is_installed", lambda _: False)
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ImportError, match=rf"pip install 'otel-train\[{extra}\]'"):
        otel_train.instrument(Gpt(), **{extra: True})
    monkeypatch.setenv(f"OTEL_TRAIN_{extra.upper()}", "true")
    otel_train.instrument(Gpt())
    assert f"otel-train[{extra}]" in caplog.text
