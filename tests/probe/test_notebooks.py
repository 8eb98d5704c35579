"""In a real IPython shell, the time between cells is neither a step nor a stall."""

import sys
import time

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import otel_train
from otel_train.interpret import cells
from tests.support.incidents import why
from tests.support.models import Gpt, clean, train
from tests.support.processes import eventually

PAUSE = 0.3  # of which a phase counter may show a little less, since it cannot take time back


@pytest.fixture
def cell(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(cells, "EDGE_SECONDS", PAUSE / 2)
    names = {"otel_train": otel_train, "model": Gpt(), "train": train, "time": time}
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}), user_ns=names)

    def run(source):
        """Gives how long the cell took."""
        began = time.perf_counter()
        shell.run_cell(source).raise_error()
        return time.perf_counter() - began

    run("run = otel_train.instrument(model); train(model, 3)")
    yield run
    shell.cleanup()


def test_the_time_between_cells_is_idle(cell):
    run = otel_train.current()
    # A step begins where the last one ended, so it takes time in two cells.
    training = cell("train(model)")
    before = clean(run)
    time.sleep(PAUSE)
    waiting = clean(run)
    assert waiting.phase == "idle"
    assert waiting.last_idle_time >= waiting.last_step_time + PAUSE * 0.99
    training += cell("train(model, 2)")
    now = clean(run)
    assert now.steps == 6
    assert now.max_step_seconds <= max(before.max_step_seconds, training)
    assert now.phase_seconds["idle"] >= PAUSE * 0.9


def test_a_cell_that_does_not_use_the_model_is_idle(cell):
    cell(f"time.sleep({PAUSE}); assert run.snapshot().phase == 'idle'")
    assert clean(otel_train.current()).phase_seconds["idle"] >= PAUSE * 0.9


@pytest.mark.parametrize("slow", ["time.sleep({}); train(model)", "train(model); time.sleep({})"])
def test_other_work_in_a_cell_that_trains_is_in_no_steps_time(cell, slow):
    training = cell("train(model)")
    before = clean(otel_train.current()).max_step_seconds
    training += cell(slow.format(PAUSE)) - PAUSE + cell("train(model, 2)")
    assert clean(otel_train.current()).max_step_seconds <= max(before, training)


def test_a_script_is_never_idle():
    run = otel_train.instrument(model := Gpt())
    train(model, 2)
    assert (clean(run).last_idle_time, clean(run).phase) == (None, "other")


@pytest.mark.parametrize(
    ("source", "state"),
    [
        ("train(model, 2); 1 / 0", "failed"),
        ("model(None)", "failed"),
        ("train(model, 2); raise KeyboardInterrupt", "stopped"),
        ("1 / 0", "running"),
        ("model.eval()(None)", "running"),
    ],
)
def test_an_exception_ends_the_run_only_in_a_cell_that_trains(cell, source, state):
    run = otel_train.current()
    with pytest.raises((Exception, KeyboardInterrupt)):
        cell(source)
    cell("pass")
    assert run.snapshot().state == state
    run.close()
    assert run.snapshot().state == state.replace("running", "finished")


def test_a_failed_cell_is_a_crash_until_training_goes_on(cell, tmp_path):
    logs = tmp_path / "logs"
    cell(f"run.close(); run = otel_train.instrument(model, run_id='r', log_dir={str(logs)!r})")

    def verdict_comes(text):
        eventually(lambda: list(logs.glob("r/*")) and text in why(logs)["r"]["verdict"], 30)

    for error in ("KeyError", "ValueError"):
        with pytest.raises(Exception, match="in the loop"):
            cell(f"train(model, 2); raise {error}('in the loop')")
        verdict_comes(f"failed with {error}")
        assert otel_train.current().snapshot().incident["kind"] == "crash"
    cell("train(model, 2)")
    verdict_comes("The run has reached step 6")
    cell("run.close()")
    verdict_comes("The run finished at step 6.")
