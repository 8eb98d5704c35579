"""A rank's labels are kept between snapshots, and must follow all that they are made from."""

from dataclasses import replace

import pytest

from otel_train.aggregate.labels import RankLabels
from otel_train.core.records import Axis, Facts, Layout, Placement, StepRecord
from otel_train.core.settings import Settings

FACTS = Facts(Placement("h"), "M", "2.4")


def test_labels_follow_the_run_id_and_the_facts():
    labels = RankLabels(Settings())
    assert labels.current("a", FACTS, None)[0] == {"run_id": "a", "host": "h"}
    assert labels.current("b", FACTS, None)[0] == {"run_id": "b", "host": "h"}
    later = replace(FACTS, placement=Placement("h", rank=3), layout=Layout("mesh", dp=Axis(3, 4)))
    own, info = labels.current("b", later, None)
    assert (own["rank"], own["dp_rank"], info["dp_size"]) == ("3", "3", "4")


@pytest.mark.parametrize("name", ["dtype", "flops_source", "peak_source"])
def test_info_follows_the_last_step(name):
    labels, values = RankLabels(Settings()), ["first", "second", None]
    steps = [StepRecord(1, 1, 0.0, **{name: value}) for value in values]
    assert [labels.current("a", FACTS, step)[1].get(name) for step in steps] == values


def test_a_change_to_one_snapshots_labels_reaches_no_other():
    labels = RankLabels(Settings())
    for mapping in labels.current("a", FACTS, None):
        mapping.clear()
    own, info = labels.current("a", FACTS, None)
    assert (own["run_id"], info["model"]) == ("a", "M")
