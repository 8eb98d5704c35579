import io
import os
import re
import sys
import time
from statistics import median

import pytest
import torch
import tqdm

import otel_train
from otel_train.runlog.sinks import console_lines
from otel_train.runlog.sinks.console import Console
from tests.support.made_up_card import GIB, MadeUpCard
from tests.support.models import Gpt, gpt_flops, ids, loss_of, sgd, train
from tests.support.processes import run_cases
from tests.support.run_logs import part, row


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """What is left to see once each carriage return has had its effect."""
        lines = []
        for text in re.sub(r"\x1b\[[\d;]*m", "", self.getvalue()).split("\n"):
            line = ""
            for stroke in text.split("\r"):
                line = stroke + line[len(stroke) :]
            lines.append(line.rstrip())
        return lines


def test_the_lines_hold_the_scripts_own_numbers(capsys, monkeypatch):
    monkeypatch.setattr(console_lines, "FILE_COLUMNS", 400)
    model, losses = Gpt(), []
    optimizer = sgd(model)
    options = {"total_steps": 1000, "peak_flops": 1e9, "run_id": "r"}
    with otel_train.instrument(model, console=True, log_every=15, **options) as run:
        MadeUpCard(run, 20 * GIB)
        for step in run.track(time.sleep(0.01) or n for n in range(1, 31)):
            (loss := loss_of(model(ids()))).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            run.log({"reward\x1b": step})
            losses.append(loss.item())
    printed = capsys.readouterr().err
    lines, summary = re.findall(r"(?m)^step .*", printed), printed[printed.index("r finished") :]
    assert [line.split()[1] for line in lines] == ["1/1,000", "15/1,000", "30/1,000"]
    parts = lines[-1].split(" | ")
    assert re.fullmatch(r"step +30/1,000 ETA [\d.]+ (s|min)", parts[0])
    assert parts[1:4] == [
        f"median loss {median(losses[-20:]):.4f}",
        f"grad norm {norm:.3g}",
        "lr 1.00e-02",
    ]
    tokens, flops, mfu, step, data = map(
        float,
        re.fullmatch(
            r"(.+?)k? tokens/s (.+) MFLOP/s MFU (.+)% peak 20.0 GiB \(25%\) (.+) ms/step "
            r"\(data (.+) ms\) median reward\\x1b 20.5",
            " ".join(parts[4:]),
        ).groups(),
    )
    assert 10 <= data < step
    assert tokens * (1000 if "k tokens" in parts[4] else 1) == pytest.approx(64_000 / step, 0.06)
    assert flops == pytest.approx(gpt_flops() / step / 1000, 0.06)
    assert mfu == pytest.approx(flops / 10, 0.02)
    assert summary.startswith("r finished: 30 steps in ") and "data" in summary
    assert "\x1b" not in "".join(lines)


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_is_for_terminals_and_a_bar_stays_whole(monkeypatch, no_color, coloured):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    model = Gpt()
    with (
        tqdm.tqdm(total=4, ncols=60, mininterval=0) as bar,
        otel_train.instrument(model, console=True, log_every=2),
    ):
        for _ in range(4):
            train(model)
            bar.update()
    assert ("\x1b[" in terminal.getvalue()) == coloured
    screen = terminal.screen()
    assert [line[:6] for line in screen if "lr 1.00e-02" in line] == ["step 1", "step 2", "step 4"]
    assert [line[:4] for line in screen if "%|" in line] == ["100%"]


def test_under_each_schedule_the_rank_with_the_loss_prints_and_says_whose_it_is():
    cases = ["gpipe", "zbv", "gpipe_all", "gpipe_hidden"]
    results, _, _ = run_cases("consoles", 4, cases)
    printed = {
        case: {rank: re.findall(r"step 2 \| (.*?) \|", text) for rank, text in enumerate(texts)}
        for case, texts in results.items()
    }
    assert {case: [r for r, lines in by.items() if lines] for case, by in printed.items()} == {
        "gpipe": [2],
        "zbv": [0],
        "gpipe_all": [0, 1, 2, 3],
        "gpipe_hidden": [2],
    }
    assert printed["gpipe"][2][0].startswith("rank 2's median loss 5.")
    warning = "come from rank 2, which LOG_RANK hides. Add 2"
    warned = [(c, r) for c in cases for r, text in enumerate(results[c]) if "LOG_RANK" in text]
    assert warned == [("gpipe_hidden", 0)] and warning in results["gpipe_hidden"][0]


def lines_for(capsys, losses, every, end="finished"):
    rows = part(range(1, len(losses) + 1), [None, *losses].__getitem__, end=end)
    rows[0]["target_steps"], rows[-1]["total_phase_seconds"] = 100, {}
    Console(every).write(rows)
    return capsys.readouterr().err.splitlines()


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ([4, 3, "NaN", "NaN"], "loss nan | not finite in 2 steps"),
        (["Infinity"], "loss inf | not finite in 1 step"),
        ([4, "NaN", 2], "loss 3.0000 | not finite in 1 step"),
    ],
)
def test_the_summary_hides_no_loss_that_is_not_finite(capsys, losses, words):
    *_, line, summary = lines_for(capsys, losses, every=1000)
    assert words in summary and words.partition(" | ")[2] in line


def test_the_line_that_the_end_of_a_run_brings_out_has_no_eta(capsys):
    lines = lines_for(capsys, [1] * 7, every=5, end="stopped")
    assert [line.split(" | ")[0] for line in lines[1:3]] == [
        "step   5/100 ETA 95 s",
        "step   7/100",
    ]


def printed(capsys, logged, **step_values):
    """Of 40 steps, after each of which `logged` gives the scalars."""
    rows = []
    for each in part(range(1, 41), float):
        rows.append(each | step_values if each["type"] == "step" else each)
        if each["type"] == "step" and (values := logged(step := each["global_step"])):
            rows.append(row("scalars", 0, global_step=step, values=values))
    rows[0]["target_steps"], rows[-1]["total_phase_seconds"] = 100, {"data": 9, "forward": 40}
    rows.insert(1, row("sample", 0, peak_allocated_bytes=7 * GIB, capacity_bytes=70 * GIB))
    rows[-1] |= {"peak_allocated_bytes": 2 * GIB, "capacity_bytes": 70 * GIB}
    Console(20).write(rows)
    return capsys.readouterr().err.splitlines()


FIGURES = {"grad_norm": 1.5, "learning_rates": {"0": 1e-3}, "flops": 3e12, "peak_flops": 1e13}


@pytest.mark.parametrize("columns", [40, 80, 120, None])
def test_no_line_is_wider_than_the_terminal_and_no_scalar_is_lost(capsys, monkeypatch, columns):
    if columns:
        monkeypatch.setattr(sys.stderr, "fileno", lambda: 2, raising=False)
        monkeypatch.setattr(os, "get_terminal_size", lambda _: os.terminal_size((columns, 24)))
    names = [f"rewards/function_{number}/mean" for number in range(8)]
    lines = printed(capsys, lambda _: dict.fromkeys(names, 2.0), **FIGURES)
    assert max(map(len, lines)) < (columns or 161)
    text = " ".join(lines)
    assert all(text.count(f"median {name} 2") == 2 for name in names)
    assert "median loss 10.5000" in text and text.count("100 tokens/s") == 3
    assert ("TFLOP/s" in text) == (columns is None)


def test_a_trainers_bookkeeping_is_left_out_and_an_eval_is_shown_once_at_its_step(capsys):
    def logged(step):
        # As Hugging Face's Trainer and Lightning name them.
        own = {"epoch": 1, "train_loss": 9, "train/loss_step": 9, "lr-AdamW": 9, "num_tokens": 9}
        evals = {"eval_loss": 2.5, "val_acc_epoch": 0.75, "eval_runtime": 9}
        evals |= {"eval_samples_per_second": 9, "train_steps_per_second": 9, "total_flos": 9}
        return own | (evals if step == 30 else {})

    lines = printed(capsys, logged, **FIGURES)
    assert [line for line in lines if "val_" in line] == [
        "step  30/100 | eval_loss 2.5 | val_acc_epoch 0.75"
    ]
    assert [line[:8] for line in lines[:4]] == ["step   1", "step  20", "step  30", "step  40"]
    assert not re.search(r"epoch 1| 9( |$)", "\n".join(lines), re.MULTILINE)


def test_the_summary_has_the_figures_of_the_whole_run(capsys):
    assert printed(capsys, lambda _: {}, **FIGURES)[-1] == (
        "toy finished: 40 steps in 49 s | median loss 30.5000 | 100 tokens/s | MFU 30.0% | "
        "peak 7.0 GiB (10%) | 1.0 s/step | of all its time: forward 82%, data 18%"
    )
