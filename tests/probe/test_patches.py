"""The table of patches: each is made once, can be turned off, and leaves what was there."""

import importlib
import inspect
import io
import os
import pickle
import sys
import time
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

import otel_train
from otel_train.probe import patching
from otel_train.probe.like_importlib_bootstrap.redirect import redirect
from otel_train.runtime.patches import all_patches, probe_patches
from tests.support.models import Gpt, clean, ids, loss_of, sgd, train
from tests.support.trial import trial

_INSTALLED = ("torch", "transformers", "safetensors", "accelerate", "peft")


def targets():
    """Each function that a patch wraps, as its owner and its name there."""
    for wrap in (wrap for patch in probe_patches() for wrap in patch.wraps):
        if wrap.module.partition(".")[0] in _INSTALLED:
            owner, (*steps, name) = importlib.import_module(wrap.module), wrap.path.split(".")
            for step in steps:
                owner = getattr(owner, step, None)
            if hasattr(owner, name):
                yield owner, name
            else:
                assert wrap.optional, wrap


def stored(owner, name):
    found = inspect.getattr_static(owner, name)
    found = found.__func__ if isinstance(found, staticmethod) else found
    code, attributes = getattr(found, "__code__", None), dict(getattr(found, "__dict__", {}))
    # A copy of a wrapped function's code goes on needing the global that it calls.
    names = [name for name in vars(owner) if not name.startswith("_otel_train_")]
    return id(found), name in vars(owner), code, attributes, len(names)


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_patch_is_made_once_and_leaves_the_very_object_that_was_there(group, order):
    models, places = (Gpt(), Gpt()), list(targets())
    train(models[0])
    before, runs, during = [stored(*place) for place in places], [], []
    for index, model in enumerate(models):
        runs.append(otel_train.instrument(model, run_id=str(index)))
        during.append([stored(*place) for place in places])
    assert len(places) > 50 and during[0] == during[1]
    assert all(old[:3] != new[:3] for old, new in zip(before, during[0], strict=True))
    for index in order:
        train(models[index])
        runs[index].close()
        assert clean(runs[index]).steps == 1
    assert ([stored(*place) for place in places], patching._points) == (before, {})
    dist.all_reduce(torch.zeros(1))
    dist.barrier()


@pytest.mark.filterwarnings("ignore")
def test_a_wrapped_function_keeps_its_identity_signature_and_source_and_can_be_pickled():
    functions = [getattr(*place) for place in targets() if isinstance(place[0], types.ModuleType)]
    functions = [function for function in functions if inspect.isfunction(function)]

    def looks():
        return [(inspect.signature(f), inspect.getsource(f), pickle.dumps(f)) for f in functions]

    before = looks()
    with otel_train.instrument(Gpt()):
        assert looks() == before
        assert [pickle.loads(data) for *_, data in before] == functions
    assert len(functions) > 8


def test_a_function_that_was_imported_by_name_is_seen(tmp_path):
    save, backward = torch.save, torch.autograd.backward
    run = otel_train.instrument(model := Gpt())
    backward(loss := loss_of(model(ids())))
    sgd(model).step()
    before = time.time()
    save({}, tmp_path / "checkpoint")
    assert clean(run).loss == loss.item()
    assert before - 0.01 < clean(run).last_checkpoint_time < time.time() + 0.01


def test_redirecting_passes_on_every_kind_of_parameter():
    offset = 100

    def function(a, b=2, /, c=3, *rest, d, e=5, **others):
        return offset, a, b, c, rest, d, e, others

    undo = redirect(function, lambda copy: lambda *args, **kwargs: [copy(*args, **kwargs)])
    assert function(1, d=4, a=6) == [(100, 1, 2, 3, (), 4, 5, {"a": 6})]
    assert function(0, 0, 0, 7, d=0, e=0) == [(100, 0, 0, 0, (7,), 0, 0, {})]
    undo()
    assert function(1, d=4) == (100, 1, 2, 3, (), 4, 5, {})


def test_a_process_group_written_in_python_may_call_its_base_class():
    class Polite(dist.ProcessGroup):
        def allreduce(self, *args):
            return super().allreduce(*args)

    def outcome():
        with pytest.raises(RuntimeError) as error:
            Polite(0, 1).allreduce([torch.zeros(1)], dist.AllreduceOptions())
        return error.type, str(error.value)

    expected = outcome()
    otel_train.instrument(Gpt())
    assert outcome() == expected


def test_a_wrapper_of_the_scripts_around_ours_goes_on_working(monkeypatch):
    run, calls = otel_train.instrument(model := Gpt()), []
    ours = torch.optim.Optimizer.zero_grad
    torch.optim.Optimizer.zero_grad = lambda *args: calls.append(1) or ours(*args)
    try:
        run.close()
        train(model)
    finally:
        torch.optim.Optimizer.zero_grad = ours.__wrapped__
    assert calls == [1]


def figures(tmp_path):
    """Of a loop that gives every figure that a CPU can."""
    model, scaler = Gpt(), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    with otel_train.instrument(model, peak_flops=1e9) as run:
        for batch in DataLoader(ids(6), 2):
            scaler.scale(loss_of(model(batch))).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            torch.save({}, tmp_path / "checkpoint")
        time.sleep(0.01)
    now = clean(run)
    known = {name: value for name, value in vars(now).items() if value not in (None, {})}
    known.pop("checkpoint_room", None)  # which goes once a reading has seen the file overwritten
    return known | {f"{phase} phase": 0 for phase in now.phase_seconds}


LOSS = {"loss", "loss_mean", "loss_max", "nonfinite_steps"}
FLOPS = {"flops", "flops_per_second", "mfu", "token_flops"}
TOKENS = {"tokens", "tokens_per_second", "samples"}
LOST = {
    "forward": {*FLOPS, *TOKENS, "forward phase", "eval phase", "generate phase"},
    "flops": FLOPS,
    "backward": {*LOSS, "busy_seconds", "backward phase"},
    "scaler": {*LOSS, "loss_scale", "skipped_steps"},
    "clipping": {"grad_norm", "grad_norm_max"},
    "dataloader": {"data phase"},
    "checkpoint": {"checkpoint phase", "last_checkpoint_time"},
    "collectives": {"busy_seconds"},
    "gc": {"gc_seconds"},
    "graphs": set(),
    "recomputation": set(),
}


@pytest.mark.parametrize("name", LOST)
def test_what_a_disabled_patch_gave_is_absent_and_the_rest_is_right(
    monkeypatch, tmp_path, capfd, name
):
    whole = figures(tmp_path)
    monkeypatch.setenv("OTEL_TRAIN_DISABLE", f" {name.upper()}, ")
    torch.manual_seed(0)
    rest = figures(tmp_path)
    assert whole.keys() - rest.keys() == LOST[name]
    for figure in {"steps", "tokens", "flops", "loss", "grad_norm", "learning_rates"} & rest.keys():
        assert rest[figure] == whole[figure]
    assert capfd.readouterr().err.count(f"OTEL_TRAIN_DISABLE turns {name} off") == 1


def test_without_the_optimizer_patch_steps_are_absent_until_the_script_gives_them(monkeypatch):
    monkeypatch.setenv("OTEL_TRAIN_DISABLE", "optimizer")
    run = otel_train.instrument(model := Gpt())
    (loss,) = train(model)
    assert (clean(run).steps, clean(run).global_step) == (None, None)
    run.step()
    assert (clean(run).steps, clean(run).tokens, clean(run).loss) == (1, 64, loss)


@pytest.mark.filterwarnings("ignore")
def test_with_every_patch_disabled_nothing_is_changed(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRAIN_DISABLE", ",".join(patch.name for patch in all_patches()))
    places = [*targets(), (sys, "exit"), (sys, "excepthook"), (os, "_exit")]
    before = [stored(*place) for place in places]
    with trial(caplog, ...):
        assert [stored(*place) for place in places] == before


def test_a_name_that_is_no_patch_is_named_with_the_choices(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRAIN_DISABLE", "sclaer")
    otel_train.instrument(Gpt())
    assert ["'sclaer'" in message and " scaler," in message for message in caplog.messages] == [
        True
    ]


def test_a_wrapped_name_that_has_gone_costs_its_one_signal(monkeypatch, tmp_path, capfd):
    whole = figures(tmp_path)
    monkeypatch.delattr(dist.Work, "wait")
    assert whole.keys() - figures(tmp_path).keys() == {"busy_seconds"}
    assert (
        "No busy time: this version of torch.distributed has no Work.wait" in capfd.readouterr().err
    )


def test_a_wrapped_function_names_its_own_file_and_its_code_works_after_the_run():
    save, path = torch.save, inspect.getfile(torch.save)
    with otel_train.instrument(Gpt()):
        assert os.path.samefile(inspect.getfile(save), path)
        copy = types.FunctionType(save.__code__, save.__globals__, "save", save.__defaults__)
    copy(7, buffer := io.BytesIO())
    assert torch.load(io.BytesIO(buffer.getvalue())) == 7


def test_a_wrapped_functions_warning_names_the_scripts_line():
    class Scaler(torch.amp.GradScaler):
        def update(self):
            warnings.warn("of a method", stacklevel=2)

    def places():
        scaler, loss = Scaler("cpu"), torch.ones((), requires_grad=True) * 2
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.autograd.backward(loss, grad_variables=torch.tensor(1.0))
            scaler.update()
        return [(warning.filename, warning.lineno) for warning in caught]

    expected = places()
    otel_train.instrument(Gpt())
    assert places() == expected and [file for file, _ in expected] == [__file__] * 2


def test_a_sys_exit_that_a_library_has_replaced_before_our_import_stays_its_own(node):
    source = """
        import sys
        class Hooks:
            def exit(self, code, original=sys.exit):
                original(code + 1)
        sys.exit = Hooks().exit  # as W&B does
        import torch, otel_train
        otel_train.instrument(torch.nn.Linear(1, 1))
        sys.exit(6)
    """
    node.python(node.write(source, prelude="")).finish(7)


def test_the_exit_functions_can_be_pickled_whenever_they_were_looked_up():
    early = sys.exit, os._exit
    with otel_train.instrument(Gpt()):
        functions = (*early, sys.exit, os._exit)
        assert pickle.loads(pickle.dumps(functions)) == functions
    assert (sys.exit, os._exit, sys.exit.__module__) == (*early, "sys")
