"""The diagnosis and the alerts name the same rank, which is the one that stories.py gives."""

import pytest
import yaml

from otel_train.cli import ranks
from otel_train.incidents.account import account_of
from otel_train.incidents.live import live_runs
from tests.incidents.stories import STORIES
from tests.support.promtool import STATUS_FIELDS, Story, rules_without_lifetime

HEALTHY_MINUTES, ALL_MINUTES = 2, 18
# What the alerts in the table go by.
FIELDS = (
    *STATUS_FIELDS,
    *("global_step", "target_steps", "steps", "nonfinite_steps", "loss", "max_step_seconds"),
    *("phase_seconds", "busy_seconds", "collectives"),
)


def told(name):
    """The story's job, ten seconds before its end."""
    job = Story(FIELDS, run_id=name).wait(HEALTHY_MINUTES)
    STORIES[name].happens(job)
    return job.wait(ALL_MINUTES - (job.now + 10) / 60)


def read(job, *before):
    return live_runs(ranks.parse(job.metrics_page()), [], before)


@pytest.mark.parametrize("name", STORIES)
def test_the_diagnosis(name):
    case, job = STORIES[name], told(name)
    first = read(job)
    [run] = read(job.wait(1 / 6), first)
    verdict = account_of(run).verdict
    blamed = () if case.culprit is None else (case.culprit,)
    assert (verdict.ranks, verdict.healthy) == (blamed, case.healthy), verdict.sentence
    assert case.words in verdict.sentence


@pytest.mark.parametrize("name", STORIES)
def test_one_reading_may_name_nobody_but_never_the_wrong_rank(name):
    """The endpoint's page has no second reading."""
    [run] = read(told(name))
    assert account_of(run).verdict.ranks in ((), (STORIES[name].culprit,))


def test_the_alerts(tmp_path):
    (path := tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules_without_lifetime()))
    expected = []
    for name, case in STORIES.items():
        fired = f'max_over_time(ALERTS{{alertstate="firing", run_id="{name}"}}[1d])'
        named = {} if case.culprit is None else {"rank": str(case.culprit)}
        alerts = [({"alertname": case.alert, **named}, 1)] if case.alert else []
        expected.append((f"group by (alertname, rank) ({fired})", alerts))
    expected.append(("count(run:train_status:code)", len(STORIES)))
    Story.together(told(name).wait(1 / 6) for name in STORIES).check(tmp_path, expected, rules=path)
