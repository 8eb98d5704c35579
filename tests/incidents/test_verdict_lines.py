"""What a rank says on stderr by itself."""

import contextlib
import math
import os
import time
from dataclasses import replace

import pytest
import torch

import otel_train
from otel_train.core.bad_steps import Diverged, Nonfinite
from otel_train.core.bugs import NOT_CLEARED, Bug
from otel_train.core.facts import FactSheet
from otel_train.core.incidents import Incident
from otel_train.core.records import Axis, Facts, Layout, Placement
from otel_train.incidents.watch import News
from otel_train.runtime import verdict_lines
from otel_train.runtime.verdict_lines import VerdictLines
from tests.support.models import Gpt, ids, loss_of, sgd, train
from tests.support.processes import eventually


def lines(caplog):
    return [message for message in caplog.messages if "reports to" not in message]


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(verdict_lines, "_SETTLING_SECONDS", 0)


def test_a_nan_is_said_while_the_run_goes_on_and_never_again(caplog, at_once):
    with otel_train.instrument(model := Gpt()):
        train(model, 3)
        next(model.parameters()).data.fill_(math.nan)
        train(model, 5)
        eventually(lambda: lines(caplog))
        train(model, 5)
    [line] = lines(caplog)
    assert "it became NaN at step 4" in line


@pytest.mark.accuses("bug")
def test_a_bug_and_the_verdict_on_a_fatal_oom_get_a_line_each(caplog):
    optimizer = sgd(model := Gpt(), lr=1e-4)
    with pytest.raises(RuntimeError), otel_train.instrument(model):
        for _ in range(40):
            loss_of(model(ids())).backward()
            optimizer.step()
        torch.empty(2**50)
    [bug], [oom] = ([x for x in lines(caplog) if w in x] for w in ("cleared:", "out of memory"))
    assert "Call optimizer.zero_grad()" in bug and "smaller batches" in oom
    assert len(lines(caplog)) == 2


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 25

    def __getitem__(self, index):
        time.sleep(0.04)
        return ids()[0]


@pytest.mark.parametrize("is_long_enough", [True, False])
def test_the_end_names_what_cost_over_a_fifth_of_a_step(caplog, monkeypatch, is_long_enough):
    if is_long_enough:
        monkeypatch.setattr(verdict_lines, "_JUDGED_SECONDS", 0.5)
        monkeypatch.setattr(verdict_lines, "_EXIT_SECONDS", 60)
    with otel_train.instrument(model := Gpt(layers=1)):
        batches = iter(torch.utils.data.DataLoader(SlowData()))
        train(model, 25, lambda: next(batches))
    said = " ".join(lines(caplog))
    assert len(lines(caplog)) <= 5 and bool(said) == is_long_enough
    assert ("Data loading limits it." in said and "workers" in said) == is_long_enough


class Rank:
    """One of a job's 1,000, of which a node has 8."""

    def __init__(self, number, root, **figures):
        self.directory = root / f"node-{number // 8}"
        self.directory.mkdir(exist_ok=True)
        labels = {"run_id": "r", "rank": str(number), "host": self.directory.name}
        figures = {"start_time": time.time(), "global_step": 30, "steps": 30, **figures}
        self.snapshot = otel_train.Snapshot(labels, {"world_size": "1000"}, **figures)
        placement = Placement(labels["host"], number, number % 8, 1000)
        layout = Layout("given", dp=Axis(number, 1000))
        self._lines = VerdictLines(FactSheet(Facts(placement, "Model", "2", layout)))

    def tell(self, *incidents, final=False):
        news = News(list(incidents), list(incidents), None)
        self._lines.tell(news, self.snapshot, self.directory, final=final)


def incident(kind, evidence, **fields):
    return Incident(
        kind, 20, "It went wrong.", time.time(), evidence, id="1", steps=(20,), **fields
    )


NAN = Nonfinite(figure="loss", loss=math.nan)


@pytest.mark.parametrize(
    ("found", "size", "count"),
    [
        (incident("nonfinite", NAN), 1000, 1),
        (incident("diverged", Diverged(loss=9.0, first_loss=2.0, level=9.0)), 1000, 1),
        (incident("nonfinite", NAN.revised(bad_steps=1), ended_at=1.0), 40, 5),
        (incident("bug", Bug(), cause=NOT_CLEARED), 40, 5),
    ],
)
def test_what_many_ranks_all_see_is_said_by_the_first_or_once_on_each_node(
    tmp_path, caplog, at_once, found, size, count
):
    ranks = [Rank(number, tmp_path) for number in range(size)]
    for final in (False, True):
        for rank in ranks:
            rank.tell(found, final=final)
    assert len(lines(caplog)) == count and "`otel-train why` says more." in lines(caplog)[0]


def test_a_nan_that_ends_one_rank_is_said_by_it_and_again_after_a_restart(
    tmp_path, caplog, at_once
):
    for said in (0, 1):
        rank = Rank(37, tmp_path, global_step=20)
        rank.tell(incident("nonfinite", NAN))
        assert len(lines(caplog)) == said  # it may yet spread
        rank.tell(incident("nonfinite", NAN), final=True)
        assert "Rank 37 on node-4" in lines(caplog)[said]


def test_a_brief_nan_does_not_use_up_the_line_of_a_lasting_one(tmp_path, caplog, at_once):
    rank, brief = Rank(0, tmp_path), incident("nonfinite", NAN.revised(bad_steps=1), ended_at=1.0)
    lasting = replace(incident("nonfinite", NAN), id="2", global_step=25, steps=(25,))
    rank.tell(brief)
    rank.tell(brief, lasting)
    rank.tell(brief, replace(lasting, ended_at=2.0, evidence=NAN.revised(bad_steps=9)))
    first, second = lines(caplog)
    assert "recovered after 1 step" in first and "step 25" in second


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"resource_seconds_left": {"memory": 300}}, "running out of host memory"),
        ({"resource_seconds_left": {"open_files": 300}}, "running out of file descriptors"),
        ({"resource_seconds_left": {"shared_memory": 300}}, "running out of shared memory"),
        ({"checkpoint_room": 0}, "the next checkpoint will not fit"),
        ({"memory_seconds_left": {"other": 900}, "memory_growth": {"other": 1e6}}, "in 15 min"),
        ({"memory_seconds_left": {"other": 9000}, "memory_growth": {"other": 1e6}}, None),
        ({"resource_seconds_left": {"memory": 300}, "target_steps": 40, "step_seconds": 1}, None),
    ],
)
def test_a_resource_is_named_once_if_it_runs_out_within_the_hour_and_before_the_end(
    tmp_path, caplog, at_once, figures, words
):
    rank = Rank(0, tmp_path, **figures)
    rank.tell(), rank.tell(), rank.tell(final=True)
    assert [words in line for line in lines(caplog)] == ([True] if words else [])


def test_a_full_stderr_is_not_waited_for(tmp_path, caplog, at_once):
    rank, (out, into), stderr = Rank(0, tmp_path), os.pipe(), os.dup(2)
    os.set_blocking(into, False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(1024):
            os.write(into, bytes(4096))
    try:
        os.dup2(into, 2)
        rank.tell(incident("nonfinite", NAN), final=True)
    finally:
        os.dup2(stderr, 2)
        for descriptor in (out, into, stderr):
            os.close(descriptor)
    assert not lines(caplog)
    rank.tell(incident("nonfinite", NAN))
    assert len(lines(caplog)) == 1
