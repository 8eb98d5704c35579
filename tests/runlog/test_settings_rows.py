"""What tells runs apart is kept in the run log with no `config=`, and goes nowhere else."""

import json
import re
from collections.abc import Sequence
from importlib import metadata

import pytest
import torch
from torch.optim import SGD, AdamW, lr_scheduler

import otel_train
from otel_train.core.config import read_found_config
from otel_train.runlog import environment
from tests.support.collectors import http_collector
from tests.support.models import clean
from tests.support.processes import eventually, get
from tests.support.run_logs import last_settings


def test_they_are_masked_and_reach_neither_the_endpoint_nor_a_collector(node, tmp_path):
    source = "otel_train.instrument(model)\n"
    source += "optimizer.param_groups[0]['weight_decay'] = 0.0731597\ntrain(3)\nraise KeyError"
    arguments = ["--corpus", "walrus", "--hf-token", "swordfish", "url=s3://me:hunter22@bucket"]
    with http_collector() as (url, received):
        variables = {f"OTEL_{signal}_EXPORTER": "otlp" for signal in ("TRACES", "LOGS")}
        variables |= {"OTEL_METRICS_EXPORTER": "prometheus,otlp", "OTEL_TRAIN_LOG_DIR": tmp_path}
        variables |= {"OTEL_EXPORTER_OTLP_ENDPOINT": url}
        node.script(source, *arguments, **variables).finish(1)
        pages = [
            get(node.url.replace("/metrics", path)) for path in ("/metrics", "/incidents", "/")
        ]
        eventually(lambda: len({type(request) for _, request in received}) == 3)
    (log,) = tmp_path.glob("*/rank-0.jsonl")
    found = last_settings(log.parent)
    assert found["arguments"] == ["--corpus", "walrus", "--hf-token", "***", "url=s3://***@bucket"]
    assert (found["script"], found["optimizers"][0]["weight_decay"]) == ("train.py", 0.0731597)
    assert not re.search("swordfish|hunter22", log.read_text())
    files = [p for p in node.directory.glob("*/**/*") if p.is_file() and tmp_path not in p.parents]
    stored = [path.read_text(errors="replace") for path in files if path.name != "train.py"]
    assert any("KeyError" in text for text in stored)
    for text in (*pages, *stored, *(str(request) for _, request in received)):
        assert not re.search(r"walrus|swordfish|hunter22|0\.0731597|weight_decay|numpy", text)


def optimizers_of(folder, make, schedule=lambda optimizer: lambda step: None):
    model = torch.nn.Linear(4, 4)
    optimizers = make(model.weight, model.bias)
    before_step = schedule(optimizers[0])
    with otel_train.instrument(model, log_dir=folder, run_id="r") as run:
        for step in range(5):
            before_step(step)
            model(torch.ones(2, 4)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
    clean(run)
    return last_settings(folder / "r")["optimizers"]


def scheduled(kind, *arguments):
    def schedule(optimizer):
        scheduler = kind(optimizer, *arguments)
        return lambda step: step and scheduler.step()

    return schedule


def by_hand(rate_at):
    return lambda optimizer: lambda step: optimizer.param_groups[0].update(lr=rate_at(step))


@pytest.mark.parametrize(
    ("rate", "schedule", "expected"),
    [
        (0.02, scheduled(lr_scheduler.LambdaLR, lambda step: step / 100), 0.02),
        (torch.tensor(0.5), scheduled(lr_scheduler.LinearLR), 0.5),
        (0.02, scheduled(lr_scheduler.OneCycleLR, 0.3, 100), 0.3),
        (0.02, by_hand(lambda step: 0.02 * step / 100), 0.02),
        (0.001, by_hand(lambda step: 0.001 * step / 100), 0.001),  # which is AdamW's default
        (0.02, by_hand(lambda step: 0.002), 0.02),  # the first epoch of a warm-up
    ],
)
def test_the_rate_is_the_configured_one_and_not_the_warm_ups(tmp_path, rate, schedule, expected):
    (found,) = optimizers_of(tmp_path, lambda *p: [AdamW(p, rate, (0.8, 0.9))], schedule)
    assert (found["class"], found["lr"], found["betas"]) == ("AdamW", expected, [0.8, 0.9])


def test_each_optimizer_has_the_values_of_its_groups(tmp_path):
    def make(weight, bias):
        groups = [{"params": [weight], "lr": 0.1}, {"params": [], "lr": 0.1, "weight_decay": 0}]
        return [AdamW(groups), SGD([{"params": [bias], "lr": 0.25}], momentum=0.9)]

    first, second = optimizers_of(tmp_path, make)
    assert (first["lr"], first["weight_decay"]) == (0.1, [0.01, 0])
    assert (second["class"], second["lr"], second["momentum"]) == ("SGD", 0.25, 0.9)


def test_a_trainers_dataset_is_not_read_and_its_vocabulary_is_not_copied():
    class Augmented(Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            raise SystemExit("this would have drawn random numbers")

    cycle = []
    cycle += [cycle] * 200
    settings = {"data": Augmented(), "words": dict.fromkeys(range(50_000)), "cycle": cycle, "n": 1}
    found = read_found_config(settings)
    assert len(json.dumps(found.pop("cycle"))) < 100_000
    assert found == {"data": "<Augmented>", "words": "<50,000 items>", "n": 1}


@pytest.mark.parametrize(
    ("place", "text"),
    [
        (0, "550.54.15\n"),
        (1, "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 2024\nGCC 1.2 "),
        (1, "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.54.15  Release Build"),
        (2, "r-xp /lib/libcudart.so.12.4.127\nr-xp /usr/lib/libcuda.so.550.54.15\n"),
    ],
)
def test_the_drivers_version_is_read_from_any_of_its_places(tmp_path, monkeypatch, place, text):
    places = [(tmp_path / str(n), own[1]) for n, own in enumerate(environment._DRIVER_PLACES)]
    places[place][0].write_text(text)
    monkeypatch.setattr(environment, "_DRIVER_PLACES", places)
    monkeypatch.setattr(torch.version, "cuda", "12.4")
    found = environment.versions(on_accelerator=True)
    assert (found["driver"], found["cuda"]) == ("550.54.15", "12.4")
    assert found["numpy"] == metadata.version("numpy")
    assert "driver" not in environment.versions(on_accelerator=False)
