import dataclasses

import pytest

import otel_train
from otel_train import Snapshot
from otel_train.cli import main
from otel_train.incidents.live import live_runs
from tests.support.accounts import diagnose
from tests.support.models import Gpt, train
from tests.support.ports import free_port


def test_the_table_shows_each_figure_and_labels_stay_text(node, capsys):
    model = Gpt()
    otel_train.instrument(model, run_id="[red]a\x1b[2J", total_steps=10**9, peak_flops=1e12)
    losses = train(model, 3)
    node.scrape_when(lambda scrape: scrape.value("train_steps_total") == 3)
    dead = f"127.0.0.1:{free_port()}"
    assert main(["top", "--once", f"127.0.0.1:{node.port}", dead]) == 0
    problem, title, _, header, row, windows = capsys.readouterr().out.splitlines()
    assert "over the last 2 minutes" in windows
    assert problem.startswith(f"Cannot read http://{dead}/metrics")
    assert title.strip() == r"[red]a\x1b[2J  Gpt, 1 rank"
    assert " ".join(header.split()) == "rank host step phase loss tok/s MFU memory ETA"
    assert row.split()[2:5] == ["3", "other", f"{losses[-1]:.4f}"]
    assert "-" not in row.split()[:-1]


@pytest.mark.parametrize(
    ("url", "cause"),
    [("file:///etc/hosts", "is no endpoint"), ("a:b", "is no endpoint"), (None, "refused")],
)
def test_an_endpoint_that_cannot_be_read_is_named(node, capsys, url, cause):
    assert main(["top", "--once", *filter(None, [url])]) == 2
    assert cause in capsys.readouterr().err


def job(*changes):
    """Ranks 100 s into a run of 1 s steps, each with its own changes."""
    healthy = Snapshot(
        {}, {"world_size": str(len(changes))}, start_time=0, last_step_time=99.5, steps=100
    )
    figures = {
        "step_seconds": 1,
        "max_step_seconds": 1,
        "phase": "backward",
        "collectives": 50,
        "loss": 2,
    }
    healthy = dataclasses.replace(
        healthy, phase_seconds={"other": 100}, busy_seconds=90, age_seconds=0, **figures
    )
    return [
        dataclasses.replace(healthy, labels={"rank": str(rank), "host": f"h{rank}"}, **change)
        for rank, change in enumerate(changes)
    ]


OOM = {"kind": "oom"}
STALLED = {"last_step_time": 40}


@pytest.mark.parametrize(
    ("ranks", "sentence"),
    [
        (job({}, {}), "The run is stepping, and no rank is behind."),
        (
            job({"busy_seconds": 70}, {"busy_seconds": 89.8}),
            "Rank 1 on h1 is slow: it is busy 200 ms longer than its peers in each step of 1.0 s.",
        ),
        (
            job({"steps": 10, "busy_seconds": 7}, {"steps": 10, "busy_seconds": 8.2}),
            "The run is stepping, and no rank is behind.",
        ),
        (job({"state": "finished"}, {"state": "finished"}), "The run has finished."),
        (
            job({"state": "finished"}, {"state": "finished", "nonfinite_steps": 70.0}),
            "The run has finished. Its loss was not finite in 70 steps.",
        ),
        (
            job({"state": "failed"}, {"state": "failed", "ooms": 1, "incident": OOM}),
            "Rank 1 on h1 failed after running out of memory.",
        ),
        (
            job(
                {"state": "failed"},
                {"state": "lost", "age_seconds": 2, "phase_seconds": {"other": 98}},
            ),
            "Rank 1 on h1 was killed or crashed.",
        ),
        (
            job(STALLED, {**STALLED, "age_seconds": 60, "info": {"device": "cpu"}}),
            "Rank 1 on h1 is stuck: it has been silent for 60 s.",
        ),
        (job(STALLED, {"state": "finished"}), "Rank 1 on h1 has left while the others wait."),
        (job({**STALLED, "phase": "idle", "last_idle_time": 100}), "The notebook is idle."),
        (job({**STALLED, "last_idle_time": 99}), "The run is stepping."),
        (job(STALLED, STALLED), "No step for 60 s, and no rank is behind the others."),
        (
            job(STALLED, STALLED, STALLED)[:2],
            "No step for 60 s. Nothing is known of rank 2, so look there.",
        ),
        (
            job({**STALLED, "phase": "checkpoint", "collectives": 49}, STALLED),
            "The run is in checkpoint; its last step was 60 s ago.",
        ),
        (
            job({}, {"loss": None, "nonfinite_steps": 1}),
            "Rank 1 on h1 has a loss that is not finite.",
        ),
        (
            job(*[{"phase_seconds": {"data": 49.5, "other": 50.5}}] * 2),
            "Rank 0 on h0 waits for data for 50% of each step (as does 1 other rank).",
        ),
    ],
)
def test_the_sentence(ranks, sentence):
    assert diagnose(ranks).sentence == sentence


@pytest.mark.parametrize(
    ("ranks", "eta"),
    [
        (job({}, {}), "50 s"),
        (job(STALLED, STALLED), "-"),
        (job({"age_seconds": 60}, {"age_seconds": 60}), "-"),
        (job({**STALLED, "phase": "checkpoint"}, STALLED), "-"),
        (job({}, {"state": "lost"}), "-"),
    ],
)
def test_only_a_run_that_is_stepping_has_an_eta(monkeypatch, capsys, ranks, eta):
    ranks = [dataclasses.replace(rank, global_step=100, target_steps=150) for rank in ranks]
    monkeypatch.setattr("otel_train.cli.endpoints.read", lambda *_: (live_runs(ranks, []), {}))
    monkeypatch.setattr("otel_train.cli.endpoints.READING_SECONDS", 0)
    assert main(["top", "--once", "127.0.0.1"]) == 0
    rows = capsys.readouterr().out.splitlines()[-3:-1]
    assert [row.rstrip().endswith(f" {eta}") for row in rows] == [True, True]
