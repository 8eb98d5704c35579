"""Real torchrun jobs on NCCL, in which rank 2 is stuck until `top` and the alert have named it."""

import contextlib
import io
import re
from types import SimpleNamespace

import pytest

from deploy.generator import rules
from otel_train.cli import main
from tests.support.cases import selected_cases, slow_except
from tests.support.processes import ROOT, eventually, fresh_node

LAYOUTS = ("ddp", "fsdp1", "fsdp2", "hsdp", "tp", "pp", "pp_dp")
CASES = [f"hang-{layout}-{place}" for layout in LAYOUTS for place in ("host", "gpu")]
CASES += [f"late-{layout}-{place}" for layout in ("ddp", "fsdp2") for place in ("host", "gpu")]
FEW = ("hang-fsdp2-gpu", "hang-pp_dp-host", "late-fsdp2-gpu")
SOONER = {"intervalSeconds": 1, "windowSeconds": 6, "stallSeconds": 4, "confirmSeconds": 1}


@pytest.fixture(scope="module")
def stage(request):
    """One job goes through the cases in the tests' order, and hangs in each until its flag goes."""
    with fresh_node() as node:
        query = node.prometheus(rules=rules.filled(SOONER))
        script, cases = ROOT / "tests" / "jobs" / "cuda_troubles.py", selected_cases(request)
        job = node.torchrun(4, script, node.directory, *cases, **node.variables)
        yield SimpleNamespace(node=node, job=job, query=query)
        job.finish()


@pytest.fixture
def hanging(stage, case):
    flag = stage.node.directory / case
    eventually(lambda: flag.exists() or stage.job.poll() is not None)
    assert flag.exists(), stage.job.err
    yield stage
    flag.unlink()


@pytest.mark.parametrize("case", slow_except(FEW, CASES))
def test_top_and_the_alert_name_the_rank_that_is_stuck(hanging, case):
    def accusation():
        with contextlib.redirect_stdout(io.StringIO()) as out:
            main(["top", "--once", hanging.node.url])
        print(shown := out.getvalue())  # for a failure's report
        return re.search(rf"(?m)^{case} .*\n(Rank .*(stuck|has been).*)", shown)

    where = "in forward" if case.endswith("gpu") else "between steps"
    # Once the stall is an incident, the sentence names the place.
    later = "stuck on the GPU" if case.endswith("gpu") else "in `until_the_test_has_looked`"
    expected = rf"Rank 2 on \S+ (is stuck {where}, with no step for [\d.]+ s\.|has been {later}.*)"
    assert re.fullmatch(expected, eventually(accusation, 40)[1].strip())
    alert = f'ALERTS{{alertname="TrainStalled", alertstate="firing", run_id="{case}"}}'
    assert eventually(lambda: hanging.query(alert), 40) == {"2": 1}
