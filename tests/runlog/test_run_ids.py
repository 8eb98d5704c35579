"""Which processes make up one run. Each case starts real processes, one after another."""

import collections
import json
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as checkpoint

import otel_train
from otel_train.core import launch
from otel_train.runlog import starts
from tests.support.models import Gpt, train
from tests.support.processes import ROOT, eventually
from tests.support.run_logs import as_csv, column, strict_rows

# Each start is forked from one process that has imported torch, and is told that it is no worker.
LAUNCHER = """
    import json, socket, torch._dynamo, torch.distributed as dist
    from otel_train.core import launch
    def start(rank, steps=3, size=1, args=(), env={}, config=None, end="pass", load=None, **more):
        launch._IMPORTED_BY, sys.argv[1:] = os.getpid(), args
        os.environ.update(env)
        if size > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
            store = f"file://{os.getcwd()}/store-{number}"
            dist.init_process_group("gloo", store, rank=rank, world_size=size)
            socket.gethostname = lambda: f"node-{rank}"
        adam = torch.optim.Adam(model.parameters())
        folder = more.get("folder", "logs")
        config = {**(config or {}), "device": rank}
        run = otel_train.instrument(model, log_dir=folder and folder.format(rank), config=config)
        exec(more.get("first", "pass"))
        if load:
            saved = torch.load(f"{load}.pt")
            adam.load_state_dict(saved["adam"])
            if more.get("with_state"):
                run.load_state_dict(saved["run"])
        for _ in range(steps):
            model(torch.zeros(2, 4, dtype=torch.long)).mean().backward()
            size > 1 and dist.barrier()
            adam.step()
            adam.zero_grad()
        state = run.state_dict()
        if not rank:
            torch.save({"adam": adam.state_dict(), "run": state}, f"{number + 1}.pt")
        os.write(1, f"{number} {state.get('run_id')}\\n".encode())
        with run:
            exec(end)
    for number, options in enumerate(json.loads(sys.argv[1])):
        children = []
        for rank in range(options.get("size", 1)):
            if not (child := os.fork()):
                try:
                    start(rank, **options)
                finally:
                    os._exit(0)
            children.append(child)
        for child in children:
            os.waitpid(child, 0)
"""
JOB = {"SLURM_JOB_ID": "7"}
CRASH = "1 / 0"


def runs_of(node, *processes):
    """A letter for each start's run, in order of appearance. Its ranks must agree."""
    job = node.script(LAUNCHER, json.dumps(processes), cwd=node.directory).finish()
    ids = collections.defaultdict(set)
    for number, run_id in map(str.split, job.out.splitlines()):
        ids[int(number)].add(run_id)
    assert [len(ids[number]) for number in range(len(processes))] == [1] * len(processes), job.err
    found = [ids[number].pop() for number in range(len(processes))]
    return "".join("ABCDEFGH"[list(dict.fromkeys(found)).index(run_id)] for run_id in found)


def steps_by_run(node):
    rows = sorted(as_csv(node.directory / "logs", node.directory), key=lambda row: row["time"])
    found = collections.defaultdict(list)
    for row in rows:
        found[row["run_id"]].append(int(row["global_step"]))
    return list(found.values())


@pytest.mark.parametrize("size", [1, 2])
def test_in_one_allocation_only_a_crash_with_the_same_config_is_restarted(node, size):
    processes = [
        {"config": {"lr": 1}},
        {"config": {"lr": 1}, "end": CRASH},
        {"config": {"lr": 2}},
        {"config": {"lr": 1}, "steps": 2},
        {"config": {"lr": 2, "resume": True}, "load": 3, "steps": 1},
    ]
    assert runs_of(node, *({"env": JOB, "size": size} | own for own in processes)) == "ABCBC"
    assert steps_by_run(node) == [[1, 2, 3], [1, 2, 3, 1, 2], [1, 2, 3, 4]]


@pytest.mark.parametrize("folder", ["logs", None])
def test_under_plain_python_a_resume_with_the_same_arguments_goes_on(node, folder):
    processes = [
        {"args": ["--lr=1"], "steps": 5},
        {"args": ["--lr=1"], "steps": 1, "end": "raise KeyboardInterrupt"},
        {"args": ["--lr=1", "--resume", "1.pt"], "load": 1},
        {"args": ["--lr=2", "--resume", "1.pt"], "load": 1},
        {"args": ["--lr=1"], "load": 3, "env": {"SLURM_ARRAY_TASK_ID": "2"}},
    ]
    assert runs_of(node, *({"folder": folder} | own for own in processes)) == "ABACD"


def test_a_saved_state_names_its_run_where_no_record_of_the_start_is_left(node):
    resume = {"load": 1, "with_state": True}
    processes = [{}, {}, resume | {"folder": "elsewhere"}, resume, resume | {"args": ["--lr=2"]}]
    assert runs_of(node, *processes) == "ABAAC"


def test_a_later_job_on_several_hosts_goes_on_with_the_run(node):
    first, second = ({"size": 2, "env": {"SLURM_JOB_ID": job}} for job in "78")
    assert runs_of(node, first, second | {"load": 1}) == "AA"
    assert steps_by_run(node) == [[1, 2, 3, 4, 5, 6]]


def test_ranks_that_share_no_folder_keep_one_id_and_the_reader_tells_the_runs_apart(node):
    process = {"size": 2, "env": JOB, "folder": "logs/node-{}"}
    assert runs_of(node, process, process) == "AA"
    for path in list(node.directory.glob("logs/*/*/*.jsonl")):
        path.rename(node.directory / "logs" / path.name)
    assert steps_by_run(node) == [[1, 2, 3], [1, 2, 3]]


def test_what_came_before_the_first_step_moves_to_the_run_that_is_resumed(node):
    first = f"""
import glob, urllib.request
run.log({{"before": 1}})
while len(glob.glob("logs/*/*.jsonl")) < 2:
    time.sleep(0.1)
urllib.request.urlopen("{node.url}").read()
"""
    assert runs_of(node, {}, {"load": 1, "first": first}) == "AA"
    [log] = node.directory.glob("logs/*/*.jsonl")
    assert [row["values"] for row in strict_rows(log) if "values" in row] == [{"before": 1}]
    # A run that Prometheus has seen, and that just went, would page as vanished.
    states = [s.labels["state"] for s in node.scrape().select("train_run_state") if s.value]
    assert states == ["finished", "finished"]


def test_a_step_that_ends_in_the_middle_of_a_publication_is_filed_under_the_resumed_run(node):
    first = """
from threading import Event
held, stepped, written = Event(), Event(), Event()
def write(*args, held=held, stepped=stepped, written=written, write=run._monitor._write_journal):
    held.set()
    stepped.wait(60)
    write(*args)
    written.set()
def before_forward(*_, stepped=stepped, written=written, run=run):
    if run.snapshot().steps:
        stepped.set()
        written.wait(60)
run._monitor._write_journal = write
model.register_forward_pre_hook(before_forward)
held.wait(60)
"""
    assert runs_of(node, {}, {"load": 1, "first": first}) == "AA"
    assert steps_by_run(node) == [[1, 2, 3, 4, 5, 6]]


def test_a_damaged_record_loses_only_its_damaged_lines(tmp_path):
    starts.append(path := tmp_path / "record", "a", launch_id="first")
    with path.open("ab") as file:
        file.write(b'\xff\x00\n[]\n{"key": "a", "from_step": "3"}\n{"key": "b", "launch')
    starts.append(path, "a", from_step=5, added_later=1)
    assert starts.read(path) == [starts.Start("a", "first", from_step=5)]


def test_a_record_on_a_disk_that_hangs_holds_up_no_run(tmp_path):
    (tmp_path / ".starts").mkdir()
    with otel_train.instrument(Gpt(), log_dir=tmp_path) as run:
        suffix = int(run._identity._suffix[1:] or 1) + 1
    pipe = tmp_path / ".starts" / launch.command_digest(f"-{suffix}")
    os.mkfifo(pipe)
    with otel_train.instrument(model := Gpt(), log_dir=tmp_path) as run:
        train(model, 2)
    assert run._identity._path == pipe
    os.close(eventually(lambda: os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)))
    assert column(as_csv(tmp_path, tmp_path), "loss").keys() == {1, 2}


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_of_any_release_loads_at_the_start_and_later(tmp_path):
    old = json.loads((ROOT / "tests" / "data" / "state-format-1.json").read_text())
    with otel_train.instrument(model := Gpt()) as run:
        train(model, 2)
        new = pickle.loads(pickle.dumps(run.state_dict()))
    assert new["format"] == 1 and new.keys() > old.keys()
    for name, state in (("old", old), ("new", new)):
        checkpoint.save({"run": state, "weight": torch.ones(1)}, checkpoint_id=tmp_path / name)
        with otel_train.instrument(model) as run:
            for _ in range(2):
                template = {"run": run.state_dict()}
                checkpoint.load(template, checkpoint_id=tmp_path / name)
                run.load_state_dict(template["run"])
                train(model)
                assert run.snapshot().global_step == state["global_step"] + 1
