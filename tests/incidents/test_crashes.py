"""Real exceptions of torch's, and what `why` makes of them. Python's traceback is the yardstick."""

import contextlib
import errno
import importlib.util
import os
import signal
import time
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import otel_train
from otel_train.core import stacks
from otel_train.core.failures import failure_of
from otel_train.core.incidents import public
from tests.support.incidents import frame, output_of, why
from tests.support.processes import ROOT

HERE = ROOT / "tests" / "incidents" / "test_crashes.py"


def crashed(tmp_path, action, model=None):
    """The finding, the text of `why`, and the exception."""
    with (
        pytest.raises(Exception) as caught,
        otel_train.instrument(model or nn.Linear(1, 1), log_dir=tmp_path, run_id="r"),
    ):
        action()
    return why(tmp_path)["r"]["findings"][0], output_of("why", tmp_path), caught.value


def parse_row():
    raise ValueError("row 7 has two labels:\n  cat\n\n  dog")


def read_from():
    try:
        parse_row()
    except ValueError as error:
        raise RuntimeError("the shard is unreadable") from error


def read_while_handling():
    try:
        parse_row()
    except ValueError:
        raise RuntimeError("the shard is unreadable")  # noqa: B904


def read_from_none():
    try:
        parse_row()
    except ValueError:
        raise RuntimeError("the shard is unreadable") from None


class Rows:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.read()


def in_a_worker(read):
    return lambda: list(DataLoader(Rows(read), num_workers=1, multiprocessing_context="fork"))


@pytest.mark.parametrize("where", [lambda read: read, in_a_worker])
@pytest.mark.parametrize(
    ("read", "how"), [(read_from, "was raised from"), (read_while_handling, "came while handling")]
)
def test_every_line_of_every_chained_exception_is_told(tmp_path, where, read, how):
    finding, text, error = crashed(tmp_path, where(read))
    first = frame("parse_row", "raise", HERE)
    assert f"RuntimeError in {frame(read.__name__, 'raise', HERE)}" in finding["sentence"]
    assert finding["sentence"].endswith(f"That {how} ValueError in {first}.")
    printed = "".join(traceback.format_exception(error))
    for line in ("RuntimeError: the shard is unreadable", "row 7 has two labels:", "cat", "dog"):
        assert f"{line}\n" in printed
        assert f"{line}\n" in text
    assert "labels" not in str(public(finding["evidence"]))


@pytest.mark.parametrize("where", [lambda read: read, in_a_worker])
def test_an_exception_that_the_script_has_hidden_stays_hidden(tmp_path, where):
    assert "ValueError" not in crashed(tmp_path, where(read_from_none))[1]


def test_exceptions_that_are_each_others_cause_are_told_once():
    one, other = ValueError("one"), KeyError("other")
    one.__cause__, other.__cause__ = other, one
    assert [cause.type for cause in failure_of(one).incident(0).evidence.causes] == ["KeyError"]


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (signal.SIGBUS, "was killed by SIGBUS, as when shared memory is full"),
        (signal.SIGKILL, "was killed by SIGKILL, as when the host runs out of memory"),
        (signal.SIGSEGV, "was killed by SIGSEGV, as on a fault in native code"),
        (None, "exited"),
    ],
)
def test_a_dead_worker_is_named_with_its_signal(tmp_path, number, words):
    def die():
        (tmp_path / "pid").write_text(str(os.getpid()))
        time.sleep(0.2)
        return os.kill(os.getpid(), number) if number else os._exit(3)

    finding, _, _ = crashed(tmp_path / "logs", in_a_worker(die))
    pid = (tmp_path / "pid").read_text()
    assert f"A DataLoader worker (pid {pid}) {words}. The script's own line" in finding["sentence"]
    room = os.statvfs("/dev/shm")
    size = room.f_blocks * room.f_frsize if number == signal.SIGBUS else None
    assert finding["evidence"].get("shared_memory_bytes") == size


def test_a_save_to_a_full_disk_is_said_to_be_one(tmp_path):
    finding, _, _ = crashed(tmp_path, lambda: torch.save(torch.zeros(100_000), "/dev/full"))
    assert finding["sentence"].endswith("torch could not write a file, as when its disk is full.")


@pytest.mark.parametrize(
    ("error", "sign"),
    [
        (OSError(errno.EMFILE, os.strerror(errno.EMFILE)), "open_files"),
        (RuntimeError("received 0 items of ancdata"), "open_files"),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "full_disk"),
        (
            RuntimeError("unable to write to file </torch_1_2_3>: No space left on device (28)"),
            "shared_memory",
        ),
        (RuntimeError("CUDA error: device-side assert triggered"), "device_assert"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "device_error"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling"), "device_error"),
        (RuntimeError("CUDA error: invalid device ordinal"), None),
        (IndexError("index out of range in self"), None),
    ],
)
def test_a_message_has_its_sign(error, sign):
    assert failure_of(error).incident(0).evidence.sign == sign


@pytest.mark.parametrize("blocking", ["0", "1"])
def test_a_gpus_error_may_be_on_an_innocent_line_unless_launches_block(
    tmp_path, monkeypatch, blocking
):
    def fail():
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", blocking)
    sentence = crashed(tmp_path, fail)[0]["sentence"]
    assert ("may be innocent" in sentence) == (blocking == "0")


@pytest.mark.parametrize(
    ("rows", "words"),
    [(3, "has no batch at all."), (8, "for more after its last batch, which was number 2.")],
)
def test_a_loader_that_has_no_more_is_named(tmp_path, rows, words):
    batches = iter(DataLoader(range(rows), 4, drop_last=True))
    finding, _, _ = crashed(tmp_path, lambda: [next(batches) for _ in range(3)])
    assert finding["sentence"].endswith(words)


@pytest.mark.parametrize(
    ("sizes", "is_odd"), [([4] * 12 + [1], True), ([4, 3] * 6 + [1], False), ([1], False)]
)
def test_a_crash_on_the_first_batch_of_another_size_says_so(tmp_path, sizes, is_odd):
    model = nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(model.parameters())

    def train():
        for rows in sizes:
            model(torch.randn(rows, 2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    sentence = crashed(tmp_path, train, model)[0]["sentence"]
    assert sentence.endswith("had 1 row, where every batch before had 4.") == is_odd


class WithSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(2, 2).requires_grad_(False)
        self.used, self.spare = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, rows):
        return self.used(self.frozen(rows)).sum()


def test_the_parameters_that_ddp_missed_are_named(tmp_path):
    with contextlib.ExitStack() as stack:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        model = nn.parallel.DistributedDataParallel(WithSpare())
        finding, _, _ = crashed(
            tmp_path, lambda: [model(torch.ones(2)).backward() for _ in range(2)], model
        )
    assert "`spare.weight` and `spare.bias` took no part in the last" in finding["sentence"]


def test_a_torch_that_was_built_from_source_is_not_taken_for_the_script(monkeypatch):
    built = importlib.util.spec_from_file_location("torch", "/opt/pytorch/torch/__init__.py")
    monkeypatch.setattr(torch, "__spec__", built)
    stacks._torch_folder.cache_clear()
    try:
        paths = ["/opt/pytorch/train.py", "/opt/pytorch/torch/nn/modules/linear.py"]
        script, linear = (stacks.frame_at(path, 1, "forward") for path in paths)
    finally:
        stacks._torch_folder.cache_clear()
    assert (linear.file, linear.owner) == ("torch/nn/modules/linear.py", "torch")
    assert stacks.place_in([script, linear]) == script
