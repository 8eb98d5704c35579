import copy
import gc
import io
import logging
import pickle
import random
import signal
import subprocess
import sys
import weakref

import numpy
import pytest
import torch
from torch import nn

import otel_train
from otel_train.probe.analysis.flops import watch
from otel_train.probe.forwards import tracker
from tests.support.marks import needs_torchscript
from tests.support.models import Gpt, clean, gpt_flops, ids, loss_of, model_t, sgd, train


class Noisy(Gpt):
    """Draws from every generator, and keeps state of its own."""

    def __init__(self):
        super().__init__(dropout=0.1)
        self.norm, self.calls = nn.BatchNorm1d(32), []

    def forward(self, ids):
        self.calls.append(random.random() + numpy.random.rand())
        return self.norm(super().forward(ids).transpose(1, 2)) * self.calls[-1]


class FrozenEncoder(nn.Module):
    """Its encoder takes torch's fused inference path, unless a hook or a mode is in the way."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 4)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()

    def forward(self, ids):
        with torch.no_grad():
            features = self.encoder(self.embed(ids))
        return self.head(features)


@pytest.mark.parametrize("counted_by", ["watching", "twin"])
@pytest.mark.parametrize("build", [Noisy, FrozenEncoder, lambda: model_t(attention_dropout=0.1)])
def test_weights_and_random_state_are_bit_identical(monkeypatch, build, counted_by):
    if counted_by == "twin":
        monkeypatch.setattr(watch, "obstacle", lambda _: watch.COMPILED)

    def outcome(instrumented):
        torch.manual_seed(1), random.seed(1), numpy.random.seed(1)
        model = build()
        run = instrumented and otel_train.instrument(model)
        lengths = [random.randint(4, 32) for _ in range(20)]
        batches = (ids(2, length) for length in lengths)
        train(model, 20, batches.__next__, torch.optim.AdamW(model.parameters()))
        if run:
            now = clean(run)
            assert (now.steps, now.tokens, now.flops > 0) == (20, 2 * sum(lengths), True)
        tensors = [*model.state_dict().values(), torch.get_rng_state()]
        states = random.getstate(), numpy.random.rand(), getattr(model, "calls", None)
        return [t.numpy().tobytes() for t in tensors], states

    assert outcome(False) == outcome(True)


@pytest.mark.parametrize(
    "build", [lambda: nn.Sequential(nn.Embedding(32, 4), nn.Linear(4, 4)), lambda: nn.LSTM(4, 4)]
)
def test_a_saved_model_loads_where_otel_train_is_not_installed(tmp_path, build):
    model = build()
    run = otel_train.instrument(model)
    batch = (lambda: torch.ones(3, 2, 4)) if isinstance(model, nn.LSTM) else ids
    train(model, 1, batch)
    torch.save((model, batch()), tmp_path / "model.pt")
    code = "import sys, torch; sys.modules['otel_train'] = None\n"
    code += "model, batch = torch.load(sys.argv[1], weights_only=False); model(batch)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)
    train(model, 1, batch)
    assert clean(run).steps == 2


def test_copies_keep_the_scripts_hooks_and_none_of_ours():
    model = Gpt()
    model.register_forward_hook(print)
    names = list(model.state_dict())
    otel_train.instrument(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        hooks = [
            h
            for m in twin.modules()
            for h in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())
        ]
        assert (hooks, list(twin.state_dict())) == ([print], names)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.export.export(model, (x,), strict=False).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        pytest.param(lambda model, x: torch.jit.script(model), marks=needs_torchscript),
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=needs_torchscript),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.vmap(model),
    ],
    ids=["export", "strict export", "script", "trace", "fx", "vmap"],
)
def test_the_model_can_be_converted_while_the_run_is_open(convert):
    model, batch = nn.Sequential(nn.Embedding(32, 4), nn.Linear(4, 4)), ids()
    run = otel_train.instrument(model)
    converted = convert(model, batch)
    with torch.no_grad():
        assert torch.allclose(converted(batch), model(batch))
    train(model, 2)
    assert (clean(run).steps, clean(run).tokens) == (2, 128)


def test_no_graph_is_kept_alive_and_a_dropped_model_is_freed():
    model = Gpt()
    run, optimizer = otel_train.instrument(model), sgd(model)
    alive = []
    model.blocks[0].register_forward_hook(lambda m, a, output: alive.append(weakref.ref(output)))
    gc.disable()
    try:
        for differentiate in (True, False, True):
            loss = loss_of(model(ids()))
            run.record(loss=loss)
            run.log({"loss": loss})
            if differentiate:
                loss.backward(retain_graph=True)
                optimizer.step()
            del loss
            assert alive[-1]() is None
    finally:
        gc.enable()
    alive = [weakref.ref(thing) for thing in (model, optimizer, *model.parameters())]
    del model, optimizer
    gc.collect()
    assert [ref() for ref in alive if ref() is not None] == []
    assert clean(run).steps == 2


def test_close_undoes_every_hook_and_patch():
    model = model_t()
    train(model)
    owners = [
        sys,
        torch,
        torch.autograd,
        torch.serialization,
        torch.nn.utils,
        torch.nn.utils.clip_grad,
    ]
    owners += [torch.amp.GradScaler, torch.optim.Optimizer, torch.utils.data.DataLoader]
    owners += [torch._dynamo.eval_frame, torch.jit._recursive, *type(model).__mro__[:-1]]

    def state():
        hooks = [
            (dict(v), dict(vars(v)))
            for m in model.modules()
            for k, v in vars(m).items()
            if k.startswith("_forward_")
        ]
        # A copy of a wrapped function's code goes on needing the global that it calls.
        functions = [
            {k: v for k, v in vars(owner).items() if callable(v) and "_otel_train_" not in k}
            for owner in owners
        ]
        loggers = [
            (log.level, list(log.handlers)) for log in map(logging.getLogger, ("", "otel_train"))
        ]
        optimizers = dict(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks)
        return (
            hooks,
            functions,
            loggers,
            optimizers,
            list(sys.meta_path),
            signal.getsignal(15),
            list(gc.callbacks),
        )

    before = state()
    with otel_train.instrument(model):
        train(model)
        assert state() != before
    assert state() == before


def test_a_hook_that_keeps_failing_is_logged_once_counted_and_turned_off(monkeypatch, caplog):
    monkeypatch.setattr(tracker, "signature", lambda *_: 1 / 0)
    model = Gpt()
    run = otel_train.instrument(model)
    losses = train(model, 20)
    now = run.snapshot()
    assert (now.steps, now.loss, now.flops) == (20, losses[-1], None)
    assert 5 <= now.errors["capture"] < 20
    assert ["ZeroDivisionError" in message for message in caplog.messages] == [True]


def test_a_tensor_still_pickles_through_torch_save():
    otel_train.instrument(Gpt())
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    buffer = io.BytesIO(pickle.dumps(torch.arange(3)))
    assert pickle.load(buffer).tolist() == [0, 1, 2]


def test_a_model_that_holds_its_run_can_be_copied_and_saved():
    model = Gpt()
    model.run = otel_train.instrument(model)
    assert copy.deepcopy(model).run is copy.copy(model.run) is model.run
    assert b"otel_train" not in (saved := pickle.dumps(model))
    assert pickle.loads(saved).run is None


@pytest.mark.parametrize("moved", ["ours", "another"])
def test_parameters_can_still_be_swapped(monkeypatch, moved):
    """As `to` and `load_state_dict` do with every DTensor."""

    class Casting(Gpt):
        def forward(self, ids):
            return super().forward(ids) + self.head.bias.float()

    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    models = {"ours": Casting(), "another": Casting()}
    run = otel_train.instrument(models["ours"])
    for _ in range(2):
        for model in models.values():
            loss_of(model(ids())).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            sgd(model).step()
        models[moved](ids(3, 5))
        models[moved].double().float()
    assert (clean(run).steps, clean(run).tokens) == (2, 128)


def test_a_model_can_be_made_a_graphed_callable(monkeypatch):
    class PastTheChecks(Exception):
        pass

    def first_use_of_the_device(**_):
        raise PastTheChecks

    run = otel_train.instrument(model := Gpt())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", first_use_of_the_device)
    with pytest.raises(PastTheChecks):
        torch.cuda.make_graphed_callables(model, (ids(),))
    train(model)
    assert clean(run).flops == gpt_flops()
