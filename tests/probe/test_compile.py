"""Each way to compile: the same graphs, breaks and results as without us, and the right counts."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import otel_train
from tests.support.models import (
    Block,
    Gpt,
    clean,
    ids,
    loss_of,
    model_t,
    needs_torch,
    sgd,
    torch_flops,
)
from tests.support.processes import program
from tests.support.stacks import roomy

LENGTHS = (32, 32, 16, 24, 8, 12, 20)


def plain(forward):
    return lambda batch: loss_of(forward(batch))


def in_place(model, **options):
    model.compile(**options)
    return plain(model)


def blocks_in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return plain(model)


def blocks_replaced(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, **options)
    return plain(model)


def inner_function(model, **options):
    model.blocks[1].mlp.forward = torch.compile(model.blocks[1].mlp.forward, **options)
    return plain(model)


def checkpointed(model, **options):
    return torch.compile(lambda x: loss_of(checkpoint(model, x, use_reentrant=False)), **options)


def sequential():
    return nn.Sequential(nn.Embedding(32, 16), Block(16), nn.Linear(16, 32))


def whole(model, **options):
    return plain(torch.compile(model, **options))


def function(model, **options):
    return torch.compile(plain(model), **options)


def small_gpt():
    """Tracing takes a second for each layer, so only the ways that need two have them."""
    return Gpt(layers=1)


def small_llama():
    return model_t(num_hidden_layers=1)


WAYS = {
    "whole": (Gpt, whole),
    "whole, Llama": (small_llama, whole),
    "whole, Sequential": (sequential, whole),
    "in place": (small_gpt, in_place),
    "blocks in place": (Gpt, blocks_in_place),
    "blocks replaced": (Gpt, blocks_replaced),
    "an inner function": (Gpt, inner_function),
    "forward and loss": (small_gpt, function),
    "forward and loss, Llama": (small_llama, function),
    "forward alone": (small_gpt, lambda model, **options: whole(model.forward, **options)),
    "checkpoint": (small_gpt, checkpointed),
}


@roomy
def outcome(build, loop, when, backend="eager"):
    """What compiling did and what training gave; and the run."""
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    counter, model, runs = CompileCounterWithBackend(backend), build(), []

    def instrument(now):
        if now == when:
            runs.append(otel_train.instrument(model))

    instrument("before")
    losses = loop(model, counter, lambda: instrument("after"))
    compiled = counter.frame_count, sum(counters["graph_break"].values())
    assert counter.frame_count
    weights = [p.detach().numpy().tobytes() for p in model.parameters()]
    return (compiled, losses, weights), *runs


@pytest.mark.parametrize("way", WAYS)
def test_a_compiled_model_with_two_forwards_for_each_backward(subtests, way):
    build, compile_it = WAYS[way]

    def loop(model, backend, compiled):
        forward = compile_it(model, backend=backend, fullgraph=True)
        compiled()
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
        for length in LENGTHS:
            loss = forward(ids(2, length)) + forward(ids(2, length))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        with torch.no_grad():
            model.eval()
            forward(ids())
        return losses

    (expected,) = outcome(build, loop, None)
    flops = sum(2 * torch_flops(build(), ids(2, length)) for length in LENGTHS)
    for when in ("before", "after"):
        with subtests.test(when):
            found, run = outcome(build, loop, when)
            run.close()
            assert found == expected
            if way == "checkpoint":
                needs_torch("2.10", "counting inside a compiled checkpoint()")
            now = clean(run)
            assert (now.steps, now.tokens, now.samples) == (7, 4 * sum(LENGTHS), 28)
            assert now.loss == expected[1][-1]
            assert now.flops == pytest.approx(flops, rel=0.001)


@pytest.mark.parametrize("part", ["optimizer", "step"])
def test_a_compiled_optimizer_or_a_whole_compiled_step(part):
    norms = []

    def loop(model, backend, compiled):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.25)
        update = (
            torch.compile(optimizer.step, backend=backend)
            if part == "optimizer"
            else optimizer.step
        )

        def step(batch):
            loss = loss_of(model(batch))
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            update()
            optimizer.zero_grad()
            return loss, norm

        step = torch.compile(step, backend=backend) if part == "step" else step
        results = [step(ids()) for _ in range(5)]
        norms.append(results[-1][1].item())
        return [loss.item() for loss, _ in results]

    (expected,) = outcome(small_gpt, loop, None)
    found, run = outcome(small_gpt, loop, "before")
    assert found == expected
    now = clean(run)
    assert (now.steps, now.tokens, now.loss) == (5, 320, expected[1][-1])
    assert (now.grad_norm, now.learning_rates) == (norms[0], {"0": 0.25})
    assert now.flops == 5 * torch_flops(small_gpt(), ids())


def test_inductor_gives_the_same_results_and_log_causes_no_break():
    program("g++")

    def loop(model, backend, compiled):
        run = otel_train.current()

        @torch.compile(backend=backend, fullgraph=True)
        def forward(batch):
            loss = loss_of(model(batch))
            if run is not None:
                run.log({"inside": loss})
            return loss

        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
        for _ in range(3):
            losses.append(forward(ids()))
            losses[-1].backward()
            optimizer.step()
        return [loss.item() for loss in losses]

    def build():
        return nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 8))

    (expected,) = outcome(build, loop, None, "inductor")
    found, run = outcome(build, loop, "before", "inductor")
    assert found == expected
    assert (clean(run).tokens, clean(run).custom) == (192, {"inside": expected[1][-1]})


def test_a_model_that_was_compiled_and_run_before_the_call():
    torch._dynamo.reset()
    model = torch.compile(Gpt(), backend="eager")
    loss_of(model(ids())).backward()
    run = otel_train.instrument(model)
    loss_of(model(ids())).backward()
    torch.optim.SGD(model.parameters()).step()
    assert (clean(run).tokens, clean(run).flops) == (64, torch_flops(Gpt(), ids()))


def test_compiled_autograd():
    needs_torch("2.6", "this way to turn it on")

    def loop(model, backend, compiled):
        forward, optimizer, losses = torch.compile(model, backend=backend), sgd(model), []
        for _ in range(5):
            losses.append(loss_of(forward(ids())))
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
                losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return [loss.item() for loss in losses]

    (expected,) = outcome(small_gpt, loop, None, "aot_eager")
    found, run = outcome(small_gpt, loop, "before", "aot_eager")
    assert found == expected
    assert (clean(run).steps, clean(run).tokens, clean(run).loss) == (5, 320, expected[1][-1])


def test_no_activation_becomes_an_output_of_the_compiled_graph():
    """One that did would be kept in memory, and a DTensor among them would fail the backward."""
    model, outputs = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), []

    def backend(graph, _):
        outputs.extend(list(graph.graph.nodes)[-1].args[0])
        return graph

    with otel_train.instrument(model):
        torch.compile(model, backend=backend, fullgraph=True)(torch.ones(2, 4)).sum().backward()
    assert len(outputs) == 1
