from itertools import combinations, pairwise

import pytest

from otel_train.core.budget import PARTS
from tests.grafana.colours import SIGHTS, distance
from tests.support.boards import PANELS, expression_of, interpolate
from tests.support.promtool import Story

(BUDGET,) = (panel for _, panel in PANELS if panel["title"] == "The budget of a step")
DARK_PANEL, WHITE = "#181b1f", "#ffffff"


def test_the_budget_is_stacked_in_the_order_and_colours_of_its_parts():
    colours = {
        override["matcher"]["options"]: override["properties"][0]["value"]["fixedColor"]
        for override in BUDGET["fieldConfig"]["overrides"]
    }
    drawn = [(t["legendFormat"], colours[t["legendFormat"]]) for t in BUDGET["targets"]]
    assert drawn == [look for part, look in PARTS.items() if part != "imbalance"]
    assert BUDGET["fieldConfig"]["defaults"]["custom"]["stacking"]["mode"] == "normal"


@pytest.mark.parametrize("sight", SIGHTS)
def test_the_parts_can_be_told_apart_and_from_either_background(sight):
    """A distance of 2 is just noticeable."""
    colours = [look.colour for look in PARTS.values()]

    def closer_than(least, pairs):
        return [pair for pair in pairs if distance(*pair, sight) < least]

    assert closer_than(9, combinations(colours, 2)) == []
    assert closer_than(14, pairwise(colours)) == []
    assert closer_than(12, ((c, ground) for c in colours for ground in (DARK_PANEL, WHITE))) == []


def test_the_panels_show_the_step_its_waits_and_the_rank_that_its_host_holds_up(tmp_path):
    # In steps of 2 s, rank 3 starves for 0.5 s, and the other stage waits for it.
    story = Story(starved_share=0, cpu_wait_share=0, wait_weights={"dp": 1, "pp": 2})
    story.set(2, wait_weights={"dp": 1})
    story.set(3, busy_share=0.95, starved_share=0.25, cpu_wait_share=0.2, wait_weights={"dp": 1})

    def in_ms(title, kind, column=0, rank=None):
        query = interpolate(expression_of("ranks", title, kind, column), "llama", rank)
        return f"round(1000 * {query}) > 0"

    def by(label, **values):
        return [({label: text.lstrip("_")}, value) for text, value in values.items()]

    stack = " + ".join(
        f"({interpolate(target['expr'], 'llama')} or vector(0))" for target in BUDGET["targets"]
    )
    slow = {"rank": "3", "host": "node-1"}
    answers = {
        f"round(1000 * ({stack}))": 2000,
        in_ms("Waits by axis", "timeseries", 0): (200 + 200 + 600 + 100) / 4,
        in_ms("Waits by axis", "timeseries", 1): [],
        in_ms("Waits by axis", "timeseries", 2): (400 + 400) / 4,
        in_ms("Waits by axis", "timeseries", -1): [],
        in_ms("Waits by axis", "timeseries", -1, rank=1): by("axis", dp=200, pp=400),
        in_ms("Waits by pipeline stage", "table", 0): by("pp_rank", _0=600, _1=350),
        in_ms("Waits by pipeline stage", "table", 3): by("pp_rank", _0=400),
        in_ms("Starved by the host", "table"): [(slow, 500)],
        in_ms("Waiting for a core", "table"): [(slow, 200)],
    }
    story.wait(7).check(tmp_path, answers.items())
