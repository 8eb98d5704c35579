"""Trainers and compiled models make no more syncs with us than without us."""

import json

import pytest

from tests.jobs import cuda_trainers
from tests.support.cuda import mfu_of
from tests.support.processes import fresh_node

pytestmark = pytest.mark.standin


@pytest.fixture(scope="module")
def results():
    """Each in a new process with an empty cache, so that both do the same work."""
    with fresh_node() as node:
        jobs = [
            node.python(
                cuda_trainers.__file__,
                *arguments,
                TORCHINDUCTOR_CACHE_DIR=node.directory / f"cache-{len(arguments)}",
                **node.variables,
            )
            for arguments in ([], ["instrumented"])
        ]
        return [json.loads(job.finish(seconds=400).out.splitlines()[-1]) for job in jobs]


@pytest.mark.parametrize("name", cuda_trainers.JOBS)
def test_we_add_no_sync(results, name):
    plain, ours = (result[name] for result in results)
    assert ours["syncs"] <= plain["syncs"] > 0
    rows = {"Hugging Face": 4, "Lightning": 2}.get(name, 6)
    assert (ours["steps"], ours["tokens"]) == (cuda_trainers.STEPS, cuda_trainers.STEPS * rows * 32)
    assert ours["mfu"] == pytest.approx(mfu_of(ours), rel=0.01)
    assert not any(ours["errors"].values())
