"""Reads the host's limits from made-up trees of the kernel's files, and from real saves."""

import os
import resource
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.utils.data import DataLoader, IterableDataset, Sampler

import otel_train
from otel_train.core.faults import Faults
from otel_train.core.records import Facts, Placement
from otel_train.core.resources import HostRecord, Save, Use
from otel_train.probe.hooks import first_pass
from otel_train.sources import disk, limits
from tests.support.processes import eventually

GIB = 2**30
MEMINFO = f"MemTotal: {100 << 20} kB\nMemFree: 1024 kB\nMemAvailable: {70 << 20} kB\n"


def v2(folder, limit, used):
    """Each also holds 3 GiB that can be reclaimed, and counts 1 GiB of tmpfs among its files."""
    stat = f"file {3 * GIB}\nshmem {GIB}\ninactive_file {GIB}\nactive_file {GIB}\n"
    return {
        f"{folder}/memory.max": limit * GIB if limit else "max",
        f"{folder}/memory.current": (used + 3) * GIB,
        f"{folder}/memory.stat": f"{stat}slab_reclaimable {GIB}\n",
    }


def v1(folder, limit, used, above=None):
    unlimited = 9223372036854771712
    stat = f"active_file 0\ntotal_inactive_file {2 * GIB}\ntotal_active_file {GIB}\n"
    highest = (above or limit or 0) * GIB or unlimited
    return {
        f"memory/{folder}/memory.limit_in_bytes": limit * GIB if limit else unlimited,
        f"memory/{folder}/memory.usage_in_bytes": (used + 3) * GIB,
        f"memory/{folder}/memory.stat": f"hierarchical_memory_limit {highest}\n{stat}",
    }


def records(rank=0):
    source = limits.Limits(Faults())
    source.poll(Facts(Placement("h", rank, rank), "M", "2"))
    return source.take_records()


@pytest.mark.parametrize(
    ("membership", "files", "used", "limit"),
    [
        ("0::/", {}, 30, 100),
        ("0::/job", v2("job", None, 5), 30, 100),
        ("0::/job", v2("job", 200, 5), 30, 100),
        ("0::/job", v2("job", 16, 5) | {"job/memory.max": "nonsense"}, 30, 100),
        ("0::/pod/container", v2(".", 16, 5), 5, 16),
        ("0::/job/task", v2("job/task", 16, 5) | v2("job", 32, 6), 5, 16),
        ("0::/job/task", v2("job/task", 16, 5) | v2("job", 32, 30), 30, 32),
        ("4:memory:/job\n0::/", v1("job", None, 5), 30, 100),
        ("4:memory:/job/step\n0::/", v1("job/step", None, 2, 16) | v1("job", 16, 5), 5, 16),
        ("4:memory:/pod/container", v1(".", None, 5, 16), 5, 16),
    ],
)
def test_memory_is_counted_against_the_tightest_limit_without_the_page_cache(
    tmp_path, monkeypatch, membership, files, used, limit
):
    for name, text in {"meminfo": MEMINFO, "self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "PROC", str(tmp_path))
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    [host] = [record for record in records() if isinstance(record, HostRecord)]
    assert host.uses["memory"] == Use(used * GIB, limit * GIB)
    assert host.uses["shared_memory"].limit == shutil.disk_usage("/dev/shm").total


def test_without_proc_no_memory_is_known(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROC", str(tmp_path))
    own, host, *_ = records()
    assert (own.private_bytes, own.files, set(host.uses)) == (None, None, {"shared_memory"})


def test_a_later_rank_reads_only_its_own_process():
    own, *rest = records(rank=1)
    assert not any(isinstance(record, HostRecord) for record in rest)
    assert own.files.limit == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert own.files.used == pytest.approx(len(os.listdir("/proc/self/fd")), abs=3)


@pytest.fixture
def model():
    return torch.nn.Linear(512, 512, bias=False)  # 1 MiB


def step(model, batch=None):
    model(torch.ones(512) if batch is None else batch).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0).step()


def to_open_file(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


def with_lightning(state, path):
    from lightning.fabric import Fabric

    Fabric(accelerator="cpu").save(path, state)


SAVERS = {
    "torch": torch.save,
    "an open file": to_open_file,
    "safetensors": lambda state, path: save_file(state, filename=path),
    "distributed": lambda state, path: dcp.save(state, checkpoint_id=path),
    "asynchronous": lambda state, path: dcp.async_save(state, checkpoint_id=path).result(),
    "lightning": with_lightning,
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("saver", SAVERS)
def test_the_disk_is_that_of_the_saves(tmp_path, monkeypatch, model, saver):
    def statvfs(path):
        free = 3 if str(path) == str(tmp_path) or str(path).startswith(f"{tmp_path}/") else 9
        return SimpleNamespace(f_frsize=3 << 18, f_blocks=13, f_bfree=free + 1, f_bavail=free)

    monkeypatch.setattr(os, "statvfs", statvfs)
    monkeypatch.chdir(tmp_path)
    with otel_train.instrument(model) as run:
        step(model)
        torch.save(model.weight, "tensor.pt")
        torch.save(model.state_dict(), os.devnull)
        assert "checkpoint_disk" not in run.snapshot().resource_used_ratios
        SAVERS[saver](model.state_dict(), "checkpoint")
        monkeypatch.chdir("/")
        eventually(lambda: run.snapshot().checkpoint_room)
        assert run.snapshot().checkpoint_room == 2
        assert run.snapshot().resource_used_ratios["checkpoint_disk"] == 0.75


def test_a_small_save_is_no_checkpoint_and_a_deleted_one_is_seen(tmp_path, model):
    source = disk.CheckpointDisk(Faults())

    def saved(name, state):
        step(model)
        torch.save(state, tmp_path / name)
        facts = run._session.facts.current
        return eventually(lambda: source.poll_at_end(facts) or source.take_records())[-1]

    with otel_train.instrument(model) as run:
        first = saved("1.pt", model.state_dict())
        assert first.saved_bytes == (tmp_path / "1.pt").stat().st_size
        assert saved("scores.pt", {"score": 1}).save == first.save
        assert not saved("2.pt", model.state_dict()).has_deleted
        (tmp_path / "1.pt").unlink()
        assert saved("3.pt", model.state_dict()).has_deleted


@pytest.mark.parametrize("name", ["epoch0-rank{}.pt", "mp_rank_{:02}_epoch_0.pt", "{}/model.pt"])
@pytest.mark.parametrize("ranks", [1, 4, 64])
def test_a_checkpoint_holds_the_file_of_each_rank(tmp_path, name, ranks):
    paths = [tmp_path / name.format(rank) for rank in range(ranks)]
    for path in [*paths, older := tmp_path / "mp_rank_00_epoch_1.pt"]:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(1000))
    os.utime(older, (0, 0))
    source = disk.CheckpointDisk(Faults())
    facts = Facts(Placement("h", 0, 0, ranks), "M", "2", last_save=Save(1, (str(paths[0]),), 0.0))
    [record, *_] = eventually(lambda: source.poll(facts) or source.take_records())
    assert record.saved_bytes == 1000 * ranks


def test_a_filesystem_that_never_answers_holds_nothing_up(tmp_path, monkeypatch, model):
    asked, release = [], threading.Event()

    def hang(path):
        asked.append(path)
        release.wait(200)
        raise OSError

    monkeypatch.setattr(disk, "filesystem_use", hang)
    try:
        with otel_train.instrument(model) as run:
            step(model)
            torch.save(model.state_dict(), tmp_path / "1.pt")
            eventually(lambda: asked)
            step(model)
            torch.save(model.state_dict(), tmp_path / "2.pt")
            before = run.snapshot().telemetry_seconds
            eventually(lambda: run.snapshot().telemetry_seconds > before)
        last = run.snapshot()
        assert (last.state, last.steps, len(asked)) == ("finished", 2, 1)
        assert "checkpoint_disk" not in last.resource_used_ratios
    finally:
        release.set()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(10, 512))


@pytest.mark.parametrize(
    ("data", "seconds_left"), [(torch.ones(10, 512), [30, 20, 10]), (Stream(), [None] * 4)]
)
def test_the_first_pass_is_followed_to_its_end_and_no_later_one_is(
    monkeypatch, model, data, seconds_left
):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(first_pass, "perf_counter", lambda: clock.now)
    seen, loader = [], DataLoader(data, batch_size=2, shuffle=not isinstance(data, Stream))
    monkeypatch.setattr(first_pass.FirstPass, "take_records", lambda _: [])
    with otel_train.instrument(model) as run:
        [source] = [s for s in run._session.probe.sources if isinstance(s, first_pass.FirstPass)]
        next(iter(loader))
        for _ in range(2):
            for batch in loader:
                clock.now += 10
                step(model, batch)
                seen.append(source._latest)
    assert [record.seconds_left for record in dict.fromkeys(seen) if record] == seconds_left


def test_a_scripts_own_sampler_is_not_asked_for_its_length(model):
    class Buckets(Sampler):
        asked = 0

        def __iter__(self):
            return iter(range(4))

        def __len__(self):
            Buckets.asked += 1
            return 4

    with otel_train.instrument(model):
        for batch in DataLoader(torch.ones(4, 512), sampler=Buckets(), batch_size=2):
            step(model, batch)
    assert Buckets.asked == 0
