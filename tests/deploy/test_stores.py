"""A real job that is killed and resumes, in Prometheus and in the VictoriaMetrics behind it."""

import json
import time
from types import SimpleNamespace

import pytest
import yaml

from deploy.generator import rules
from otel_train.core.catalogue import INFO_LABELS, RANK_LABELS
from tests.support.boards import MARKS, TARGETS, interpolate
from tests.support.ports import free_port
from tests.support.processes import ROOT, Prometheus, Store, eventually, fresh_node, get, program

STORES = ROOT / "deploy" / "stores"
SAVED, KILLED, LAST = 24, 34, 48
SOURCE = f"""
    import json, signal
    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    time.sleep(2 * attempt)  # as the imports of a rank that is no fork would
    store = f"file://{{sys.argv[1]}}/store-{{attempt}}"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    first = {SAVED} if attempt else 0
    run = otel_train.instrument(model, run_id="resumed", start_step=first)
    for step in range(first + 1, {LAST} + 1):
        began = time.time()
        time.sleep(0.4)
        torch.distributed.barrier()
        run.record(loss=1 + 1 / step)
        train(1)
        if rank == 0:
            with open(f"{{sys.argv[1]}}/steps", "a") as file:
                print(json.dumps([step, began, time.time()]), file=file)
        if step == {SAVED}:
            with run.phase("checkpoint"):
                time.sleep(2)
        if (step, attempt, rank) == ({KILLED}, 0, 1):
            os.kill(os.getpid(), signal.SIGKILL)
    run.close()
"""


@pytest.fixture(scope="module")
def resumed():
    with fresh_node() as node:
        address = f"127.0.0.1:{free_port()}"
        node.start(
            program("victoria-metrics"),
            f"-httpListenAddr={address}",
            f"-storageDataPath={node.directory}/victoria",
            "-maxLabelsPerTimeseries=50",
            "-search.latencyOffset=1s",
        )
        eventually(lambda: get(f"http://{address}/health"))
        more = (STORES / "victoriametrics.yaml").read_text().replace("127.0.0.1:8428", address)
        job = {"job_name": "train", "static_configs": [{"targets": [f"127.0.0.1:{node.port}"]}]}
        shipped = rules.filled({"intervalSeconds": 1, "windowSeconds": 10})
        prometheus = Prometheus(node, job, shipped, more=yaml.safe_load(more))
        script = node.write(SOURCE)
        node.torchrun(2, "--max-restarts=1", script, node.directory, **node.variables).finish()
        eventually(lambda: prometheus('run:train_ranks:count{state="finished"}') == {None: 2})
        steps = [json.loads(line) for line in (node.directory / "steps").read_text().splitlines()]
        yield SimpleNamespace(
            prometheus=prometheus, victoria=Store(f"http://{address}"), steps=steps
        )
        prometheus.process.kill()  # or it would try for long to write to a store that has gone


def test_the_lifetime_goodput_is_that_of_the_scripts_own_timestamps(resumed):
    steps, prometheus = resumed.steps, resumed.prometheus
    assert len(steps) == LAST + KILLED - SAVED
    wall = steps[-1][2] - steps[0][1]
    kept = sum({step: ended - began for step, began, ended in steps}.values())
    eventually(lambda: prometheus('run:train_lifetime:state{of="global_step"}') == {None: LAST})
    goodput = prometheus("run:train_lifetime_goodput:ratio")[None]
    print(f"goodput {goodput:.2%}, and by the script {kept / wall:.2%}")
    assert goodput == pytest.approx(kept / wall, abs=0.02)
    parts = {labels["part"]: s for labels, s in prometheus.query("run:train_lifetime_seconds:sum")}
    assert sum(parts.values()) == pytest.approx(wall, rel=0.03)
    assert parts["repeated"] > 2 and parts["checkpoint"] >= 2 and parts["downtime"] > 1


def test_victoriametrics_answers_every_boards_query_as_prometheus_does(resumed):
    prometheus, victoria, end = resumed.prometheus, resumed.victoria, int(time.time()) + 3
    eventually(lambda: victoria.query(f"max(timestamp(run:train_status:code)) > {end + 2}"))
    assert victoria("run:train_status:code") == {None: 0}
    assert prometheus.alerts_ever_fired() == set()

    def answer(store, query, at):
        rows = store.query(query, time=at, nocache=1)
        named = ({n: text for n, text in labels.items() if n != "__name__"} for labels, _ in rows)
        return {str(sorted(ls.items())): row[1] for ls, row in zip(named, rows, strict=True)}

    queries = [(panel["title"], target["expr"]) for _, panel, target in TARGETS]
    answered, unlike = 0, []
    for at in (int(resumed.steps[-3][1]), end):
        for title, expression in [*queries, *MARKS.items()]:
            query = interpolate(expression, "resumed", 1, 600, 2)
            expected, found = (answer(store, query, at) for store in (prometheus, victoria))
            answered += bool(expected)
            if found != pytest.approx(expected, rel=1e-3, abs=1e-3):
                unlike.append((title, at - end, expected, found))
    assert unlike == []
    assert answered > 80


def test_mimirs_limits_hold_the_largest_group_and_the_series_with_most_labels():
    limits = yaml.safe_load((STORES / "mimir.yaml").read_text())["limits"]
    groups = yaml.safe_load(rules.filled())["groups"]
    assert max(len(group["rules"]) for group in groups) <= limits["ruler_max_rules_per_rule_group"]
    added = ("__name__", "job", "instance", "namespace", "pod", "node", "container", "endpoint")
    assert len({*RANK_LABELS, *INFO_LABELS, *added}) <= limits["max_label_names_per_series"]
