"""Runs jobs whose ranks are forked from this process, so that a trainer is imported only once.

Usage: forked.py PLAN, a JSON file with the modules to import and the jobs to run in turn. A job
has a script, its arguments, a number of ranks, variables and a folder. Each rank runs in that
folder, and leaves its output there as RANK.out.
"""

import importlib
import json
import multiprocessing
import os
import runpy
import sys
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # which would keep the made-up answers below

from tests.support.ports import free_port

SECONDS = 600


def run_rank(job, rank, port):
    os.chdir(job["folder"])
    with open(f"{rank}.out", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": job["ranks"], "MASTER_PORT": port}
    place |= {"LOCAL_WORLD_SIZE": job["ranks"], "MASTER_ADDR": "127.0.0.1"}
    os.environ.update({name: str(value) for name, value in (place | job["variables"]).items()})
    sys.argv = [job["script"], *job["arguments"]]
    runpy.run_path(job["script"], run_name="__main__")
    # A forked process runs no exit handlers.
    if "otel_train" in sys.modules and (run := sys.modules["otel_train"].current()) is not None:
        run.close()
        Path(f"{rank}.snapshot").write_text(json.dumps(vars(run.snapshot())))


def run_job(job):
    fork, port = multiprocessing.get_context("fork"), free_port()
    ranks = [fork.Process(target=run_rank, args=(job, rank, port)) for rank in range(job["ranks"])]
    for rank in ranks:
        rank.start()
    running = {rank.sentinel: rank for rank in ranks}
    try:
        while running:
            ended = wait(list(running), SECONDS)
            assert ended, f"the job in {job['folder']} hangs"
            for rank in map(running.pop, ended):
                rank.join()
                output = Path(job["folder"], f"{ranks.index(rank)}.out")
                assert rank.exitcode == 0, output.read_text()[-5000:]
    finally:
        for rank in running.values():
            rank.kill()


if __name__ == "__main__":
    plan = json.loads(Path(sys.argv[1]).read_text())
    # Trainers ask about the card as they are imported. CUDA, once asked, would forbid a fork.
    card = SimpleNamespace(name="NVIDIA H100", major=9, minor=0)
    has_card = os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    answers = {"is_available": lambda: has_card, "get_device_properties": lambda *_: card}
    with mock.patch.multiple(torch.cuda, **answers):
        for module in plan["imports"]:
            importlib.import_module(module)
    for job in plan["jobs"]:
        run_job(job)
