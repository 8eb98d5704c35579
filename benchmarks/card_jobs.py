"""Real models that train on a real card, bare or instrumented. A worker for benchmarks.card."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Client
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.profiler import ProfilerActivity, profile

import otel_train
from tests.support.cuda import one_rank_group
from tests.support.models import model_t

# Of one image's forward, from torchvision's page on the model.
RESNET_50_MULTIPLICATIONS = 4.089e9


class Job(NamedTuple):
    model: nn.Module
    loss: Callable[[], Tensor]
    flops: float  # in a step, by a formula that otel-train has no part in
    reads_loss: bool = False


def llama(width: int, layers: int, rows: int, length: int, kind: str = "eager") -> Job:
    vocabulary, heads = 32_000, width // 128
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads}
    with torch.device("cuda"):
        model = model_t(**sizes, num_hidden_layers=layers, use_cache=False)
        ids = torch.randint(vocabulary, (rows, length))
    if kind == "fsdp2":
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    else:
        model.bfloat16()
    call = torch.compile(model, mode=kind) if kind in ("default", "reduce-overhead") else model
    weights = layers * 16 * width**2 + width * vocabulary
    flops = rows * length * (6 * weights + 12 * layers * width * length)  # PaLM's, appendix B
    return Job(model, lambda: call(input_ids=ids, labels=ids).loss, flops, kind == "item")


def resnet(rows: int = 128) -> Job:
    from torchvision.models import resnet50

    model = resnet50().to("cuda", memory_format=torch.channels_last)
    images = torch.randn(rows, 224, 224, 3, device="cuda").permute(0, 3, 1, 2)
    classes = torch.randint(1000, (rows,), device="cuda")

    def loss() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return nn.functional.cross_entropy(model(images), classes)

    return Job(model, loss, 6 * rows * RESNET_50_MULTIPLICATIONS)


JOBS: dict[str, Callable[[], Job]] = {
    "llama": partial(llama, 2048, 8, 4, 1024),
    "llama-fsdp2": partial(llama, 2048, 8, 4, 1024, "fsdp2"),
    "llama-compiled": partial(llama, 2048, 8, 4, 1024, "default"),
    "resnet": resnet,
    "small": partial(llama, 256, 4, 8, 256, "item"),
    "small-graphs": partial(llama, 256, 4, 8, 256, "reduce-overhead"),
}


class Worker:
    """The benchmark calls its methods by name."""

    def begin(self, name: str, is_instrumented: bool) -> None:
        torch.manual_seed(0)
        self._job = JOBS[name]()
        self._optimizer = torch.optim.AdamW(self._job.model.parameters(), lr=1e-5, fused=True)
        if is_instrumented:
            otel_train.instrument(self._job.model, run_id=name)
        self.train(5)

    def train(self, steps: int) -> float:
        """Gives the seconds of a step."""
        began = time.perf_counter()
        for _ in range(steps):
            (loss := self._job.loss()).backward()
            nn.utils.clip_grad_norm_(self._job.model.parameters(), 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
            if self._job.reads_loss:
                loss.item()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    def kernel_seconds(self, steps: int) -> float:
        """How long the device has work in a step, by torch's profiler."""
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            self.train(steps)
        kernels = [e for e in profiler.events() or () if e.device_type.name == "CUDA"]
        busy = until = 0.0
        for start, end in sorted((e.time_range.start, e.time_range.end) for e in kernels):
            busy += max(end - max(start, until), 0)
            until = max(until, end)
        return busy / 1e6 / steps

    def figures(self, steps: int) -> dict[str, Any]:
        """Ours over these steps, beside the script's own."""
        run = otel_train.current()
        assert run is not None
        self.train(2)  # which take the pause before them
        before, seconds, after = run.snapshot(), self.train(steps), run.snapshot()

        def added(read: Callable[[otel_train.Snapshot], float | None]) -> float:
            return ((read(after) or 0) - (read(before) or 0)) / steps

        ours = added(lambda now: sum(now.phase_seconds.values()))
        flops = added(lambda now: now.flops)
        return {
            "seconds": seconds,
            "time": ours / seconds,
            "flops": flops / self._job.flops,
            "mfu": flops / ours / (after.peak_flops or float("nan")),
            "starved": added(lambda now: now.starved_seconds) / ours,
            "errors": sum(after.errors.values()),
        }

    def end(self) -> None:
        if (run := otel_train.current()) is not None:
            run.close()
        del self._job, self._optimizer
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def main(address: str) -> None:
    worker = Worker()
    with one_rank_group(), Client(address) as benchmark:
        while request := benchmark.recv():
            benchmark.send(getattr(worker, request[0])(*request[1:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
