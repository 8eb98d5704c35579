"""Each cause of an OOM, staged on torch's real allocator, gets its own verdict."""

import contextlib
import ctypes
import json
import re
import sys

import pytest
import torch

import otel_train
from otel_train.cli import main
from tests.support.cuda import ON_STANDIN
from tests.support.memory import ROWS, WIDTH, Stack, steps
from tests.support.processes import fresh_node
from tests.support.run_logs import strict_rows

# The stand-in has 16 GiB. A real card, which must have no other user, gets sizes in proportion.
SCALE = torch.cuda.get_device_properties(0).total_memory / 2**34
GIB, MANY_ROWS = int(SCALE * 2**10) * 2**20, int(SCALE * 32 * ROWS)
WIDE = int(SCALE**0.5 * 16) * WIDTH


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def activations(model, optimizer):
    steps(model, optimizer)
    steps(model, optimizer, rows=3 * GIB // (4 * WIDTH))


def optimizer_state(model, _):
    """With 6 GiB of weights and as much of gradients, Adam's 12 GiB do not fit."""
    steps(model, torch.optim.AdamW(model.parameters()), rows=8, width=WIDE)


def fragmentation(model, optimizer):
    """Each GiB that is freed lies in a segment that a small tensor keeps from being released."""
    steps(model, optimizer)
    segments = [allocate(GIB + GIB // 32) for _ in range(14)]
    holes, pins = [], []
    while segments:
        segments.pop()
        holes.append(allocate(GIB))
        pins.append(allocate(GIB // 32))
    holes.clear()
    steps(model, optimizer, rows=int(1.1 * GIB) // (4 * WIDTH))


def graph_that_needs(size):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        allocate(size).zero_()
    return graph


def graph_pools(model, optimizer):
    steps(model, optimizer)
    graph = graph_that_needs(14 * GIB)
    try:
        steps(model, optimizer, rows=MANY_ROWS)
    finally:
        graph.reset()


def leak(model, optimizer):
    kept = []
    steps(model, optimizer, 1000, after=lambda: kept.append(allocate(GIB // 8)))


def another_process(model, optimizer):
    """Each process has a stand-in card of its own, so the memory is taken behind torch's back."""
    steps(model, optimizer)
    address, runtime = ctypes.c_void_p(), ctypes.CDLL(None)
    assert not runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(14 * GIB))
    try:
        steps(model, optimizer, rows=MANY_ROWS)
    finally:
        runtime.cudaFree(address)


def limit(model, optimizer):
    torch.cuda.set_per_process_memory_fraction(0.125)
    try:
        steps(model, optimizer, rows=MANY_ROWS)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def scored(model, rows=8 * ROWS):
    return [model(torch.ones(rows, WIDTH, device="cuda")).mean() for _ in range(1000)]


def eval_with_gradients(model, optimizer):
    steps(model, optimizer)
    scored(model.eval())


def kept_graphs(model, optimizer):
    steps(model, optimizer)
    scored(model)


def held_from_the_start(model, optimizer):
    checkpoint = allocate(14 * GIB)
    steps(model, optimizer, rows=MANY_ROWS)
    del checkpoint


def after_the_forward(model, optimizer):
    """The operand of the last line is freed before the error reaches Python."""
    steps(model, optimizer)
    output = model(torch.ones(ROWS, WIDTH, device="cuda"))
    pairs = allocate(6 * GIB)
    return output, pairs.clone() * pairs


def trains_in_eval_mode(model, optimizer):
    activations(model.eval(), optimizer)


def tries_smaller_batches(model, optimizer):
    for gibs in range(8, 3, -1):
        with contextlib.suppress(torch.OutOfMemoryError):
            steps(model, optimizer, rows=gibs * GIB // (4 * WIDTH))
        torch.cuda.empty_cache()
    steps(model, optimizer, rows=3 * GIB // (4 * WIDTH))


def resumes_with_a_large_state(model, optimizer):
    optimizer.state[next(model.parameters())]["moments"] = allocate(14 * GIB)
    steps(model, optimizer, rows=MANY_ROWS)


# These look like the ones above, and are none of them.
LOOK_ALIKES = {
    trains_in_eval_mode: "activations",
    tries_smaller_batches: "activations",
    resumes_with_a_large_state: "optimizer",
}
CAUSES = {
    "eval with gradients": eval_with_gradients,
    "kept graphs": kept_graphs,
    "after the forward": after_the_forward,
    "held from the start": held_from_the_start,
    "activations": activations,
    "optimizer": optimizer_state,
    "fragmentation": fragmentation,
    "graph pools": graph_pools,
    "leak": leak,
    "another process": another_process,
    "limit": limit,
    "one tensor": lambda *_: allocate(2**40),
}


WORDS = {
    "eval with gradients": r"eval mode with gradients still on.* \d+ forwards held 15.*no_grad",
    "kept graphs": r"\d+ forwards had run with gradients on and no backward.* held 15.*no_grad",
    "after the forward": r"after the model's forward, up to `after_the_forward` .* held 12.0 GiB",
    "held from the start": r"14.0 GiB of 16.0 GiB was already taken before.* map_location",
    "activations": r"asked for 3.0 GiB in forward, on the largest batch so far "
    r"\(786,432 . 1,024\)\. Activations held 15.0 GiB of 16.0 GiB\. Try activation checkpointing",
    "optimizer": r"in the optimizer's step.* beside 12.0 GiB of parameters.* Try sharding it",
    "fragmentation": r"fragmented: 1\d.\d GiB of 16.0 GiB was free.*expandable_segments",
    "graph pools": r"private pools of CUDA graphs held 14.0 GiB of 16.0 GiB.* Try fewer graphs",
    "leak": r"leaked: 15.\d GiB of 16.0 GiB.* kept from step to step",
    "another process": r"Another process.* held 14.0 GiB of 16.0 GiB.* nvidia-smi",
    "limit": r"may use only 2.0 GiB of 16.0 GiB",
    "one tensor": r"asked for 1,024 GiB.* larger than the device's 16.0 GiB",
}


def run_out(cause, folder, caught):
    model = Stack(width=WIDE if cause == "optimizer" else WIDTH)
    optimizer = torch.optim.SGD(model.parameters())
    with (
        contextlib.nullcontext() if caught else pytest.raises(torch.OutOfMemoryError),
        otel_train.instrument(model, log_dir=folder, run_id="r"),
    ):
        with contextlib.suppress(torch.OutOfMemoryError if caught else ()):
            (CAUSES.get(cause) or globals()[cause])(model, optimizer)
        steps(model, optimizer)


def stage(cause, folder, *, caught=False):
    """In a process of its own, since earlier tests leave memory behind, as in a graph's pool."""
    with fresh_node() as node:
        node.forked(__file__, cause, folder, caught).finish()
    rows = strict_rows(folder / "r" / "rank-0.jsonl")
    [oom] = [r for r in rows if r.get("kind") == "oom" and r["evidence"]["fatal"] != caught]
    return oom


@pytest.mark.parametrize(("script", "verdict"), LOOK_ALIKES.items())
def test_what_only_looks_like_waste_is_not_called_so(tmp_path, script, verdict):
    assert stage(script.__name__, tmp_path)["evidence"]["verdict"] == verdict


@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause_gets_its_own_verdict(tmp_path, capsys, cause):
    evidence = stage(cause, tmp_path)["evidence"]
    assert (evidence["verdict"], evidence["fatal"]) == (cause, True), evidence
    assert sum(evidence["part_bytes"].values()) == evidence["reserved_bytes"]
    if not ON_STANDIN:
        return
    assert main(["why", "--json", str(tmp_path)]) == 0
    [finding] = json.loads(capsys.readouterr().out)["runs"][0]["findings"]
    said = f"{finding['sentence']} {finding['advice']}"
    assert [name for name, words in WORDS.items() if re.search(words, said)] == [cause], said


@pytest.mark.standin
@pytest.mark.parametrize("caught", [False, True])
def test_the_evidence_is_from_before_the_stack_unwound(tmp_path, caught):
    oom = stage("activations", tmp_path, caught=caught)
    evidence = oom["evidence"]
    assert (oom["global_step"], evidence["fatal"], evidence["phase"]) == (4, not caught, "forward")
    assert (evidence["requested_bytes"], oom["place"]["function"]) == (3 * GIB, "forward")
    assert (evidence["batch_shape"], evidence["is_largest_batch"]) == ([786_432, 1024], True)
    # The batch, and as many more of its size as fit into 16 GiB.
    assert evidence["part_bytes"]["activations"] == pytest.approx(15 * GIB, rel=0.01)


@pytest.mark.parametrize("verdict", ["graph pools", "cache"])
def test_a_request_from_outside_the_allocator_is_not_put_down_to_fragmentation(tmp_path, verdict):
    model = Stack(width=WIDTH)
    with otel_train.instrument(model, log_dir=tmp_path, run_id="r"):
        steps(model, torch.optim.SGD(model.parameters()))
        # Either way the memory is reserved and free.
        graph = graph_that_needs(14 * GIB if verdict == "graph pools" else 1)
        allocate(14 * GIB if verdict == "cache" else 1)
        with contextlib.suppress(torch.AcceleratorError):
            raise torch.AcceleratorError("CUDA error: out of memory")
        graph.reset()
    [oom] = [
        row for row in strict_rows(tmp_path / "r" / "rank-0.jsonl") if row.get("kind") == "oom"
    ]
    assert oom["evidence"]["verdict"] == verdict
    assert oom["evidence"]["part_bytes"][verdict] == pytest.approx(14 * GIB, rel=0.05)


if __name__ == "__main__":
    run_out(*sys.argv[1:3], caught=sys.argv[3] == "True")
