"""Loops composed at random, against a plain count that the loop keeps itself."""

import contextlib
import copy
import itertools
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import otel_train
from tests.support.models import Gpt, clean, gpt_flops, ids, loss_of, sgd

OPTIMIZERS = ["one", "two", "master", "closure", "scaler", "fused scaler", "by hand"]
CALLS = ["plain", "direct", "reentrant", "non-reentrant"]
INTERLUDES = ["none", "eval", "eval with gradients", "copy", "other model"]
FAILURES = ["forward", "loss", "backward", "optimizer"]
LONG_LOOP_STEPS = 70

shapes = st.tuples(st.integers(1, 3), st.integers(2, 12))
micro_batches = st.lists(shapes, min_size=1, max_size=2)  # the forwards in one loss
interludes = st.sampled_from(INTERLUDES)
steps = st.fixed_dictionaries(
    {
        "micro_batches": st.lists(st.tuples(micro_batches, interludes), min_size=1, max_size=3),
        "overflow": st.booleans(),
        "after": interludes,
    }
)
loops = st.fixed_dictionaries(
    {
        "steps": st.lists(steps, min_size=1, max_size=5),
        "optimizer": st.sampled_from(OPTIMIZERS),
        "call": st.sampled_from(CALLS),
        "training": st.booleans(),
        "start_step": st.sampled_from([0, 1000]),
    }
)


def long_plan(optimizer, call):
    """Stretches of equal steps, long enough for our shortcuts, each ended by a surprise."""
    draw = random.Random(f"{optimizer} {call}")

    def shape():
        return draw.randint(1, 3), draw.randint(2, 12)

    def accumulated(most):
        return [([shape()], "none")] * draw.randint(1, most)

    def surprises():
        yield {"micro_batches": [([shape()], "none")]}
        yield {"micro_batches": accumulated(3)}
        yield {"micro_batches": [([shape(), shape()], draw.choice(INTERLUDES))]}
        yield {"overflow": True}
        yield from ({"after": interlude} for interlude in INTERLUDES[1:])
        yield from ({"failure": failure} for failure in FAILURES)

    steps, usual = [], {"micro_batches": accumulated(1), "overflow": False, "after": "none"}
    while len(steps) < LONG_LOOP_STEPS:
        steps += [usual] * draw.randint(10, 18)
        steps += [usual | surprise for surprise in draw.sample(list(surprises()), 2)]
        if draw.random() < 0.4:
            usual = usual | {"micro_batches": accumulated(2)}
    return {
        "steps": steps,
        "optimizer": optimizer,
        "call": call,
        "training": draw.random() < 0.8,
        "start_step": draw.choice([0, 1000]),
    }


class Staged(Exception):
    pass


def fail(*_):
    raise Staged


@contextlib.contextmanager
def failing(register):
    with register(fail), pytest.raises(Staged):
        yield


class Loop:
    def __init__(self, plan, **options):
        self.plan, self.kind = plan, plan["optimizer"]
        self.model, self.other = Gpt(layers=1).train(plan["training"]), Gpt(layers=1)
        self.run = otel_train.instrument(self.model, start_step=plan["start_step"], **options)
        self.copy, self.other_optimizer = copy.deepcopy(self.model), sgd(self.other)
        parameters = list(self.model.parameters())
        self.masters = [p.detach().clone() for p in parameters]
        sets = {"two": [parameters[:4], parameters[4:]], "master": [self.masters], "by hand": []}
        self.optimizers = [
            torch.optim.SGD(group, lr=0.01, fused=self.kind == "fused scaler")
            for group in sets.get(self.kind, [parameters])
        ]
        self.scaler = torch.amp.GradScaler("cpu", enabled="scaler" in self.kind)
        self.tokens = self.samples = self.flops = self.skipped = 0

    def count(self, shape):
        self.tokens += math.prod(shape)
        self.samples += shape[0]
        self.flops += gpt_flops(*shape, layers=1)

    def forward(self, shape):
        how, model = self.plan["call"], self.model
        if how in ("plain", "direct"):
            return (model if how == "plain" else model.forward)(ids(*shape))
        anchor = torch.zeros((), requires_grad=True)
        return checkpoint(
            lambda x, a: model(x) + a, ids(*shape), anchor, use_reentrant=how == "reentrant"
        )

    def interlude(self, name):
        if name.startswith("eval"):
            with torch.set_grad_enabled(name != "eval"):
                self.model.eval()(ids())
            self.model.train(self.plan["training"])
        elif name == "copy":
            self.copy(ids())
        elif name == "other model":
            loss_of(self.other(ids())).backward()
            self.other_optimizer.step()

    def give_up_a_batch(self, failure, shape):
        """A batch counts once a backward has reached the model, even if that then raises."""
        if failure == "forward":
            with failing(self.model.blocks[0].mlp.register_forward_pre_hook):
                self.forward(shape)
        elif failure == "loss":
            self.forward(shape)
        elif failure == "backward":
            with failing(self.model.wte.weight.register_hook):
                self.scaler.scale(loss_of(self.forward(shape))).backward()
            self.count(shape)
            self.model.zero_grad()

    def gradients(self, step):
        self.loss = 0
        self.give_up_a_batch(step.get("failure"), step["micro_batches"][0][0][0])
        for shapes, interlude in step["micro_batches"]:
            for shape in shapes:
                self.count(shape)
            loss = sum(loss_of(self.forward(shape)) for shape in shapes) / len(
                step["micro_batches"]
            )
            self.scaler.scale(loss).backward()
            self.loss += loss.item()
            self.interlude(interlude)

    def step(self, step):
        if self.kind == "closure":
            self.optimizers[0].step(lambda: self.gradients(step))
        else:
            self.gradients(step)
            if step["overflow"] and self.scaler.is_enabled():
                self.model.head.bias.grad[0] = math.inf
                self.skipped += 1
            for parameter, master in zip(self.model.parameters(), self.masters, strict=True):
                master.grad = parameter.grad
            for optimizer in self.optimizers:
                if step.get("failure") == "optimizer":
                    with failing(optimizer.register_step_pre_hook):
                        optimizer.step()
                self.scaler.step(optimizer)
            self.scaler.update()
        if self.kind == "by hand":
            self.run.step()
        self.model.zero_grad()
        self.interlude(step["after"])


def assert_counts_are_the_loops_own(plan):
    torch.manual_seed(0)
    loop = Loop(plan)
    with loop.run:
        for number, step in enumerate(plan["steps"], 1):
            loop.step(step)
            now = clean(loop.run)
            assert (now.steps, now.global_step) == (number, plan["start_step"] + number)
            assert (now.tokens, now.samples, now.flops) == (loop.tokens, loop.samples, loop.flops)
            assert (now.loss, now.skipped_steps) == (pytest.approx(loop.loss), loop.skipped)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(loops)
def test_steps_tokens_flops_and_loss_equal_the_loops_own_count(plan):
    assert_counts_are_the_loops_own(plan)


@pytest.mark.parametrize(("optimizer", "call"), list(itertools.product(OPTIMIZERS, CALLS)))
def test_they_stay_equal_through_the_surprises_of_a_long_loop(optimizer, call):
    assert_counts_are_the_loops_own(long_plan(optimizer, call))
