"""The table that a report of several runs opens with."""

import json
import re
import shutil

import pytest

from tests.support.chromium import drawn
from tests.support.processes import ROOT
from tests.support.run_logs import as_report, part, row, words_of, write


def trial(folder, name, arguments="", *, evals=(), data=0.25, tokens=100, more=(), **recorded):
    """Eleven steps of 0.75 s and the time in data loading. The peak is 1,000 FLOP/s."""
    opening, *steps, end = part(range(1, 12), float, run_id=name, config=recorded.pop("config", {}))
    for step in steps[1:]:
        step |= {"step_seconds": 0.75 + data, "tokens": tokens, "flops": 400, "peak_flops": 1000}
        step["phase_seconds"]["data"] = data
    opening["info"]["device"] = "cpu"
    end |= dict(more)
    settings = row("settings", 0, script="train.py", arguments=arguments.split(), **recorded)
    scalars = [
        row("scalars", 20, global_step=step, values={"eval_loss": loss, "eval_runtime": 1})
        for step, loss in enumerate(evals, 1)
    ]
    write(folder / name, [opening, settings, *steps, *scalars, end])


def table_of(folder, name="runs"):
    page = (folder / "report.html").read_text(encoding="utf-8")
    rows = re.findall(r"<tr>(.*?)</tr>", page.split(f'id="{name}"')[1].split("</table>")[0], re.S)
    return [list(map(words_of, re.findall(r"<t[hd]\b.*?</t[hd]>", own, re.S))) for own in rows]


def sweep(folder):
    for name, rate, flag, evals, options in [
        ("a", "1e-5", "", [4, 3.5], {}),
        ("b", "1e-4", "--resume last", [3, 2, 2.5], {}),
        ("c", "1e-3", "--lazy", [5, "NaN"], {"data": 1.25, "more": {"state": "lost"}}),
    ]:
        trainer = {"learning_rate": float(rate), "output_dir": name, "run_name": name, "seed": 1}
        recorded = {"trainer": trainer, "optimizers": [{"class": "AdamW", "lr": float(rate)}]}
        arguments = f"--lr {rate} --output-dir={name} {flag}"
        trial(folder, name, arguments, evals=evals, **options, **recorded)


def test_it_opens_with_which_run_won_and_why_one_was_slower(tmp_path):
    sweep(tmp_path)
    text, charts = as_report(tmp_path)
    assert text.startswith(
        "3 runs lr=1e-4 has the lowest eval_loss, 2.0000 at step 2. The next is 3.5000, for "
        "lr=1e-5. A step of lr=1e-3, lazy takes 2.0 s, against 1.0 s for lr=1e-4. The largest "
        "difference is in data loading: 1.2 s against 250 ms. Run lr lazy Ended"
    )
    assert [cells[:-1] for cells in table_of(tmp_path)[1:]] == [
        ["b", "1e-4", "false", "Finished at step 11", "2.5000", "2.0000", "100", "40.0%", "1.0 s"],
        ["a", "1e-5", "false", "Finished at step 11", "3.5000", "3.5000", "100", "40.0%", "1.0 s"],
        ["c", "1e-3", "true", "Killed at step 11", "nan", "5.0000", "50", "20.0%", "2.0 s"],
    ]
    assert table_of(tmp_path, "budgets")[3] == ["lr=1e-3, lazy", "2.0 s", "750 ms", "1.2 s"]
    assert list(charts)[:2] == ["Loss", "Eval loss"] and "eval_loss" not in charts
    assert [t["name"] for t in charts["Loss"]["traces"]] == ["lr=1e-4", "lr=1e-5", "lr=1e-3, lazy"]
    assert "--output-dir b a c --resume last (not set) (not set)" in text
    assert "trainer.learning_rate 0.0001 1e-05 0.001" in text and "Goodput" not in text


def test_with_no_eval_loss_the_lowest_training_loss_comes_first(tmp_path):
    for name, loss in {"a": "NaN", "b": 3.0, "c": 2.0}.items():
        write(tmp_path / name, part(range(1, 4), lambda _, loss=loss: loss, run_id=name))
    as_report(tmp_path)
    assert [cells[0] for cells in table_of(tmp_path)[1:]] == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("one", "other", "columns"),
    [
        # The trainer shows what an argument's default was.
        (
            {"arguments": "--bs 8", "trainer": {"train_batch_size": 8}},
            {"trainer": {"train_batch_size": 4}},
            [("bs", "8", "4")],
        ),
        (
            {"arguments": "--wd=0", "optimizers": [{"weight_decay": 0.0}]},
            {"optimizers": [{"weight_decay": 0.0}]},
            [],
        ),
        (
            {"arguments": "--use-lora", "trainer": {"use_cpu": True}},
            {"trainer": {"use_cpu": True}},
            [("use-lora", "true", "false")],
        ),
        (
            {"arguments": "--seed 1 --layers 1", "config": {"seed": 1}},
            {"arguments": "--seed 2 --layers 2", "config": {"seed": 2}},
            [("seed", "1", "2"), ("layers", "1", "2")],
        ),
        (
            {"arguments": "a.yaml +optim.lr=1e-3 hydra.run.dir=x --shift -1"},
            {"arguments": "b.yaml +optim.lr=0.001 hydra.run.dir=y --shift -2"},
            [("argument 1", "a.yaml", "b.yaml"), ("shift", "-1", "-2")],
        ),
        (
            {"optimizers": [{"class": "SGD", "momentum": 0.9}], "versions": {"nccl": "2.1"}},
            {"optimizers": [{"class": "Adam", "eps": 1}], "versions": {"nccl": "2.10"}},
            [("optimizer", "SGD", "Adam"), ("nccl", "2.1", "2.10")],
        ),
        ({"config": {"lr": 1, "token": "***"}}, {"arguments": "--lr 2"}, [("lr", "1", "2")]),
        (
            {"trainer": {"remat": None, "groups": [{"lr": 1}]}, "optimizers": [{"lr": 1}]},
            {
                "trainer": {"remat": {"class": "Full"}, "groups": [{"lr": 2}]},
                "optimizers": [{"lr": 2}],
            },
            [("remat", "null", "Full"), ("lr", "1", "2")],
        ),
        ({"trainer": {"seed": 1}}, {}, []),  # which ended before its trainer was seen
    ],
)
def test_each_setting_that_differs_has_one_column(tmp_path, one, other, columns):
    trial(tmp_path, "a", **one)
    trial(tmp_path, "b", **other)
    text, _ = as_report(tmp_path)
    assert list(zip(*table_of(tmp_path), strict=True))[1:-6] == columns
    assert ("No recorded setting differs, apart from" in text) == (not columns)


def on_cpu(step_seconds, waiting_seconds, data=0.25):
    cpu = {"step_seconds": step_seconds, "waiting_seconds": waiting_seconds, "threads": 1}
    cpu |= {"running_seconds": step_seconds - waiting_seconds, "cores": 1}
    parts = {"compute": (1 - data) * step_seconds, "data": data * step_seconds}
    phases = {"forward": parts["compute"], "data": parts["data"]}
    return {"profile": {"steps": 10, "phase_seconds": phases, "part_seconds": parts, "cpu": cpu}}


@pytest.mark.parametrize(
    ("slow", "sentence"),
    [
        ({"data": 0.3}, ""),
        (
            {"tokens": 50},
            "b trains 50 tokens/s, against 100 for a. They differ in tokens a step: 50 against "
            "100.",
        ),
        (
            {"data": 1.25, "more": on_cpu(20, 10)},
            "A step of b takes 2.0 s, against 1.0 s for a. The largest difference is in the wait "
            "for a free CPU core: 1.0 s against 0 ms.",
        ),
        (
            {"data": 4.25, "more": on_cpu(50, 37)},
            "A step of b takes 5.0 s, against 1.0 s for a. The largest difference is in the wait "
            "for a free CPU core: 3.7 s against 0 ms.",
        ),
        (
            {"data": 4.25, "more": on_cpu(50, 35, data=0.5)},
            "A step of b takes 5.0 s, against 1.0 s for a. The largest difference is in the wait "
            "for a free CPU core: 3.5 s against 0 ms. Next comes data loading: 2.5 s against "
            "250 ms.",
        ),
        # Its profile is not of the steps that were slow.
        ({"data": 1.25, "more": on_cpu(10, 0)}, "A step of b takes 2.0 s, against 1.0 s for a."),
    ],
)
def test_no_part_is_blamed_without_evidence(tmp_path, slow, sentence):
    trial(tmp_path, "a")
    trial(tmp_path, "b", **slow)
    assert as_report(tmp_path)[0].partition("Run Ended")[0].strip() == f"2 runs {sentence}".strip()


def test_users_text_stays_text_in_the_opening_sentences(tmp_path):
    line = {"file": "<i>.py", "line": 1, "function": "<lambda>", "share": 0.9}
    slow = {"steps": 10, "phase_seconds": {"forward": 7.5, "data": 12.5}, "lines": {"data": [line]}}
    trial(tmp_path, "a", "--mix <img>", evals=[1], data=1.25, more={"profile": slow})
    trial(tmp_path, "b", "--mix <hr>", evals=[2])
    text, _ = as_report(tmp_path)
    assert text.startswith("2 runs mix=<img> has the lowest") and "1.0 s for mix=<hr>." in text
    assert "1.2 s against 250 ms, mostly in <lambda> (<i>.py:1)." in text


def test_an_old_logs_settings_are_called_unknown(tmp_path):
    shutil.copytree(ROOT / "tests/data/run-log-format-1", tmp_path / "sample")
    write(tmp_path / "bare", part(range(1, 9), float, run_id="bare"))
    text, _ = as_report(tmp_path)
    assert "settings of these runs are not known" in text and "What differs is not known" in text
    assert "No recorded setting differs" not in text


@pytest.mark.slow
def test_the_losses_are_smoothed_and_get_a_log_axis_on_request(tmp_path):
    sweep(tmp_path)
    as_report(tmp_path)
    page = tmp_path / "report.html"
    user = """<script>setTimeout(() => {
        controls.log.click();
        controls.smoothing.value = 1;
        controls.smoothing.dispatchEvent(new Event("input", { bubbles: true }));
        const plots = [...document.querySelectorAll(".plot")];
        const [raw, smooth] = plots[0].data;
        document.title = JSON.stringify([plots.map((p) => p.layout.yaxis.type), raw.y, smooth.y]);
    }, 5000)</script>"""
    page.write_text(page.read_text(encoding="utf-8") + user, encoding="utf-8")
    axes, raw, smooth = json.loads(re.search("<title>(.*?)</title>", drawn(page, tmp_path))[1])
    assert axes[:3] == ["log", "log", "linear"] and raw == list(range(1, 12))
    # Over 10 steps the weights fall by e in each, and the mean trails a ramp by 1 / (e - 1).
    assert (smooth[0], smooth[-1]) == (1, pytest.approx(11 - 0.582, abs=1e-3))
