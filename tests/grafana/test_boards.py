import re

import pytest

from otel_train.catalogue import METRICS
from tests.support.boards import BOARDS, TARGETS, expression_of, interpolate
from tests.support.processes import ROOT
from tests.support.promtool import Story


def asked(board, title, kind="stat", column=0):
    return interpolate(expression_of(board, title, kind, column), "llama")


def test_the_generated_files_are_up_to_date():
    pytest.importorskip("grafana_foundation_sdk")
    from scripts.generate import files

    stale = [path.name for path, text in files().items() if path.read_text() != text]
    assert not stale, "run: python -m scripts.generate"


def test_every_series_that_a_board_or_rule_reads_exists():
    rules = (ROOT / "deploy/prometheus/rules.yaml").read_text()
    known = {metric.prometheus_name for metric in METRICS}
    known |= set(re.findall(r"record: (\S+)", rules))
    text = " ".join([rules, *(target["expr"] for _, _, target in TARGETS)])
    assert set(re.findall(r"\b(?:run:|rank:)?train_[\w:]+", text)) - known == set()


@pytest.mark.parametrize("name", BOARDS)
def test_a_board_shares_the_variables_and_explains_each_panel(name):
    board = BOARDS[name]
    variables = [variable["name"] for variable in board["templating"]["list"]]
    assert variables == ["datasource", "namespace", "run", "host", "rank"]
    (link,) = board["links"]
    assert link["tags"] == board["tags"] and link["includeVars"] and link["keepTime"]
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
    for panel in board["panels"]:
        defaults = panel["fieldConfig"]["defaults"]
        assert panel["description"] and defaults["unit"], panel["title"]
        assert not re.search(r"^\d", defaults["noValue"]), panel["title"]
        assert panel["gridPos"]["x"] + panel["gridPos"]["w"] <= 24, panel["title"]
    uids = {other["uid"] for other in BOARDS.values()}
    assert set(re.findall(r"/d/([\w-]+)", str(board))) <= uids


def test_no_query_gives_a_row_or_a_line_for_each_of_many_ranks(tmp_path):
    story = Story().remove().start(64, per_host=8).wait(1).set(ooms=1, throttled="hw_thermal")
    sizes = [f"count({interpolate(target['expr'], 'llama')}) > 24" for _, _, target in TARGETS]
    ranks = asked("runs", "Ranks running")
    story.wait(2).check(tmp_path, [(ranks, 64), *((size, []) for size in sizes)])


def test_at_a_60_s_scrape_and_after_a_move_every_query_has_data(tmp_path):
    story = Story().wait(5).set(state="stopped").wait(1)
    story.start(hosts="spare", first_step=100, restarts=1, held_in="startup").wait(2)
    story.set(held_in=None, saved_at=480.0).wait(2)
    del story.ranks[:4]
    story.wait(4).set(3, ooms=1, retries=1, ecc_errors=1).wait(1).set(held_in="eval").wait(3)
    answers = [
        (f"count({interpolate(target['expr'], 'llama', 3)}) > bool 0", 1)
        for _, panel, target in TARGETS
    ]
    values = {
        asked("run", "Step"): 100 + 7 * 30,
        asked("run", "Tokens/s"): 4 * 16_384 / 2,
        asked("run", "ETA"): (100_000 - 310) * 2,
        asked("runs", "Ranks running"): 4,
        asked("memory", "OOMs"): 1,
        # Seven minutes in steps, two in start-up, and two or three in eval as the scrapes fell.
        f"{asked('run', 'Goodput')} >= 7 / 12 <= bool 7 / 11": 1,
    }
    story.check(tmp_path, [*answers, *values.items()])


def test_what_is_unknown_is_absent(tmp_path):
    titles = ("Loss", "Tokens/s", "MFU", "ETA", "Checkpoint age")
    unknown = [(asked("run", title), []) for title in titles]
    Story(held_in="startup").wait(3).check(tmp_path, [(asked("run", "Status"), 2), *unknown])
    half = [(asked("run", "Tokens/s"), []), (asked("run", "Status"), 6)]
    Story().wait(3).remove(0, 1).wait(2).check(tmp_path, half)


def test_a_hang_is_no_goodput_and_its_rank_is_listed_with_its_phase(tmp_path):
    story = Story().wait(10).set(held_in="backward", busy_share=0)
    story.set(3, held_in="forward", busy_share=1, collectives_behind=2).wait(10)
    title = "In a hang: who is behind, and where"
    values = {
        f"{asked('run', 'Goodput')} > 0.45 < bool 0.52": 1,
        f"max by (rank) (({asked('ranks', title, 'table', 1)}) > 0)": [({"rank": "3"}, 1)],
        f"max by (rank) (({asked('ranks', title, 'table', 0)}) > 0)": [({"rank": "3"}, 3)],
        f"max by (rank) (({asked('ranks', title, 'table', 2)}) > 0)": [({"rank": "3"}, 2)],
        f"count by (phase) ({asked('ranks', title, 'table', 5)})": [
            ({"phase": "forward"}, 1),
            ({"phase": "backward"}, 3),
        ],
    }
    story.check(tmp_path, values.items())
