import re

import pytest
import yaml

from deploy.generator import rules
from otel_train.cli import main
from otel_train.core.rollups import ROLLUPS
from tests.support.boards import BOARDS, ask, expression_of, interpolate
from tests.support.cluster import output
from tests.support.processes import Prometheus, fresh_node
from tests.support.run_logs import START, backfilled, part, row, write

RUN = 'a "b"\\c'
# A multiple of the 30 s between samples, well into the second process.
MOMENT = (START + 5000) // 30 * 30
STEP = 1501 + MOMENT - (START + 2400 + 10)


def rank(number):
    options = {"rank": number, "size": 2, "run_id": RUN}
    rows = part(range(1, 2001), lambda _: 4 + number, end=None, **options)
    rows += part(range(1501, 4501), lambda _: 2 + number, at=2400, **options)
    memory = {"peak_allocated_bytes": 30 + 10 * number, "capacity_bytes": 80}
    for opening in (r for r in rows if r["type"] == "run"):
        opening |= {"target_steps": 4500, "restarts": int(opening is not rows[0])}
    for step in (r for r in rows if r["type"] == "step"):
        step |= {"flops": 4e11, "peak_flops": 1e12, "padding_tokens": 25, "grad_norm": 0.5}
        step |= {"learning_rates": {"0": 0.001}, "loss_scale": 8}
    rows.insert(2100, row("sample", 2500, last_checkpoint_at=row("", 2450)["created_at"], **memory))
    rows.insert(2100, row("scalars", 2500, global_step=1590, values={"reward": number}))
    return rows


@pytest.fixture(scope="module")
def prometheus():
    with fresh_node() as node:
        logs, data = node.directory / "logs", node.directory / "data"
        write(logs / "a", rank(0), rank(1))
        write(logs / "b", part(range(1, 20), float, run_id="killed", end=None))
        assert main(["export", str(logs), "--to=openmetrics"]) == 0
        output("promtool", "tsdb", "create-blocks-from", "openmetrics", logs / "metrics.om", data)
        yield Prometheus(node, None, data=data)


def values(prometheus, board, title, kind="stat", column=0, at=MOMENT):
    query = interpolate(expression_of(board, title, kind, column), RUN, seconds=6 * 3600)
    return prometheus.query(query, time=at)


@pytest.mark.parametrize(
    ("board", "title", "expected"),
    [
        ("run", "Status", 3),
        ("run", "Step", STEP),
        ("run", "Loss", 2.5),
        ("run", "Tokens/s", 200),
        ("run", "MFU", 0.4),
        ("run", "ETA", 4500 - STEP),
        ("run", "Goodput", (STEP - 1501) / (STEP - 1501 + 10)),
        ("run", "Checkpoint age", MOMENT - START - 2450),
        ("run", "Restarts", 1),
        ("runs", "Ranks running", 2),
        ("memory", "Fullest device", 0.5),
    ],
)
def test_the_headlines_of_a_backfilled_run_are_right(prometheus, board, title, expected):
    ((_, value),) = values(prometheus, board, title)
    assert value == pytest.approx(expected)


def test_every_graph_of_the_run_board_has_data_and_the_runs_have_their_ends(prometheus):
    # Of a trainer's usual metrics, the logs have only a reward. They have no layer statistics.
    absent = "none logged", "off: pass layer_stats_every="
    graphs = (p for p in BOARDS["run"]["panels"] if p["type"] == "timeseries")
    noted = (p for p in graphs if p["fieldConfig"]["defaults"]["noValue"] not in absent)
    assert values(prometheus, "run", "Rewards", "timeseries")
    for panel in (p for p in noted if p["title"] != "The budget of a step"):  # the report has it
        for target in panel["targets"]:
            assert ask(prometheus, target, RUN, end=MOMENT), panel["title"]
    shares = values(prometheus, "run", "Where the time goes", "timeseries")
    assert {labels["phase"]: v for labels, v in shares} == {
        "data": 0.25,
        "forward": 0.25,
        "backward": 0.5,
    }
    ends = values(prometheus, "runs", "Runs", "table", at=START + 4 * 3600)
    assert {labels["run_id"]: status for labels, status in ends} == {RUN: 0, "killed": 8}


def test_the_boards_split_a_backfilled_runs_whole_life(prometheus):
    def at_end(title, kind="stat", column=0):
        return values(prometheus, "run", title, kind, column, at=START + 4 * 3600)

    # Steps of a second, of which 500 were repeated, and a last start 2,400 s after the first.
    wall = 2400 + 10 + 3000
    assert at_end("Lifetime goodput")[0][1] == pytest.approx(4500 / wall, abs=0.002)
    assert at_end("GPU-hours")[0][1] == pytest.approx(2 * wall / 3600, abs=0.002)
    parts = {labels["part"]: s for labels, s in at_end("Where the run's life went", "table", 1)}
    assert parts["repeated"] == pytest.approx(500, abs=2)


def test_the_shipped_rules_give_what_the_export_worked_out(prometheus):
    groups = yaml.safe_load(rules.filled())["groups"]
    expressions = {rule.get("record"): rule["expr"] for group in groups for rule in group["rules"]}
    compared = 0
    for name in (entry.name for entry in ROLLUPS):
        expression = re.sub(r" and on \([^)]*\) run:train_ranks:complete", "", expressions[name])
        stored, computed = (
            sorted(value for _, value in prometheus.query(query, time=MOMENT))
            for query in (name, expression)
        )
        assert stored == pytest.approx(computed), name
        compared += len(stored)
    assert compared > 20


def test_a_run_has_no_eta_while_it_hangs(tmp_path):
    rows = part(range(1, 51), float, end=None)
    rows[0]["target_steps"] = 1000
    rows += [row("sample", at, phase="backward") for at in range(60, 900, 5)]
    samples = backfilled(write(tmp_path / "run", rows), tmp_path)
    assert max(at for _, at, _ in samples["train_global_step"]) > 890
    # Step n ends at 9 + n s, and the last at 59 s.
    etas = {at: eta for _, at, eta in samples["run:train_eta_seconds:estimate"] if at <= 59}
    assert etas and etas == {at: 1000 - (at - 9) for at in etas}
    assert max(at for _, at, _ in samples["run:train_eta_seconds:estimate"]) < 59 + 3
