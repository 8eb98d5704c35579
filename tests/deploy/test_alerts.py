"""The shipped thresholds on made-up runs. Each test lists every alert that ever fires."""

import json
import re
import shlex
from collections import defaultdict

import pytest

from tests.deploy.faults import (
    FAULTS,
    POD_1,
    QUIET,
    failed,
    hang,
    healthy,
    lose_peer,
    unscraped,
    wait_for_peer,
)
from tests.support.cases import selected_cases
from tests.support.processes import ROOT
from tests.support.promtool import STATUS_FIELDS, Story, rules_without_lifetime

EVER_FIRED = 'group without (alertstate) (max_over_time(ALERTS{alertstate="firing"}[1d]))'


def labels_of(alert, namespace="ml"):
    labels = {name: text for name, text in alert.items() if name != "summary"}
    return {**labels, "run_id": "llama", "namespace": namespace}


def shipped():
    content = rules_without_lifetime()
    return content, [r for group in content["groups"] for r in group["rules"] if "alert" in r]


def check(folder, stories):
    """Plays the stories side by side, each in a namespace of its own, and asks as each one ends."""
    content, rules = shipped()
    values, wordings = [], []
    for number, (case, story) in enumerate(stories.items()):
        namespace, alerts = f"ml-{number}", FAULTS[case][1:] if case in FAULTS else ()
        own = f'namespace="{namespace}"'
        fired = EVER_FIRED.replace("{", f'{{{own}, alertname!~"Copy.*", ')
        values.append((fired, [(labels_of(a, namespace), 1) for a in alerts], story.now))
        if not alerts:
            rules_ran = f"count(count_over_time(run:train_status:code{{{own}}}[1d]))"
            values.append((rules_ran, 1, story.now))
        elif (alert := alerts[-1])["summary"]:
            (rule,) = [rule for rule in rules if rule["alert"] == alert["alertname"]]
            copy = confined(rule, f"Copy{number}", namespace)
            next(g for g in content["groups"] if rule in g["rules"])["rules"].append(copy)
            expected = {
                "exp_labels": labels_of(alert | {"alertname": copy["alert"]}, namespace),
                "exp_annotations": {"summary": f"Run llama: {alert['summary']}"},
            }
            at = f"{story.now}s"
            wordings.append({"alertname": copy["alert"], "eval_time": at, "exp_alerts": [expected]})
    (path := folder / "rules.yaml").write_text(json.dumps(content))
    moved = (story.in_namespace(f"ml-{n}") for n, story in enumerate(stories.values()))
    Story.together(moved).check(folder, values, wordings, path)


def confined(rule, name, namespace):
    """promtool compares all the alerts of a name, and all of an alert's annotations or none."""
    only = f'label_replace(vector(1), "namespace", "{namespace}", "", "")'
    return rule | {
        "alert": name,
        "expr": f"({rule['expr']}) and on (namespace) {only}",
        "annotations": {"summary": rule["annotations"]["summary"]},
    }


def failures_among(folder, stories):
    try:
        check(folder, stories)
    except AssertionError as error:
        if len(stories) == 1:
            return dict.fromkeys(stories, str(error))
        alone = [failures_among(folder, {case: story}) for case, story in stories.items()]
        found = {case: text for failure in alone for case, text in failure.items()}
        return found or dict.fromkeys(stories, f"The stories fail only side by side: {error}")
    return {}


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    """By case. A rule costs about as much for one run as for many, so stories share a promtool."""
    alike_in_length, found = defaultdict(dict), {}
    for case in selected_cases(request):
        story = QUIET[case]() if case in QUIET else FAULTS[case][0]()
        alike_in_length[(story.now // 180).bit_length()][case] = story
    for stories in alike_in_length.values():
        found |= failures_among(tmp_path_factory.mktemp("stories"), stories)
    return found


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_gives_its_own_alert_once_and_no_other(failures, case):
    assert case not in failures, failures[case]


@pytest.mark.parametrize("case", QUIET)
def test_no_alert_ever_fires(failures, case):
    assert case not in failures, failures[case]


def test_runs_of_one_name_in_two_namespaces_stay_apart(tmp_path):
    story = Story().start(hosts="other")
    story.namespaces = {"other-0": "team", "other-1": "team"}
    story.wait(7).ranks[3].state = "failed"
    story.wait(7).check(tmp_path, [(EVER_FIRED, [(labels_of(failed("failed", "")), 1)])])


def test_a_target_that_never_has_a_rank_warns_and_one_that_had_ranks_does_not(tmp_path):
    def target(story, instance, up, **labels):
        labels = {"endpoint": "otel-train", "instance": instance, "job": "train", **labels}
        story.also(f"up{{{', '.join(f'{k}={v!r}' for k, v in labels.items())}}}", 40, up)

    story = Story()
    target(story, "node-0", 1, namespace="ml")
    target(story, "node-1", 0, namespace="ml")
    target(story, "10.0.0.9:9464", 1, namespace="ml", **POD_1)
    target(story, "127.0.0.1:9465", 0, endpoint="")
    story.wait(2).unreachable = {"node-1"}
    where = {"instance": "10.0.0.9:9464", "job": "train", "namespace": "ml", **POD_1}
    words = {
        "summary": "Target gpu-1 (pod llama-1): no rank has reported from it.",
        "description": "It may hang before it calls instrument, or serve on another address. "
        "To learn more, run: kubectl logs llama-1 --namespace ml --all-containers",
    }
    fired = [{"exp_labels": {"severity": "warning", **where}, "exp_annotations": words}]
    early = [('ALERTS{alertname="TrainTargetHasNoRank", alertstate="firing"}', [], 29 * 60)]
    alerts = [{"alertname": "TrainTargetHasNoRank", "exp_alerts": fired}]
    story.wait(33).check(tmp_path, early, alerts)


def test_a_job_whose_pods_are_replaced_before_any_has_a_rank_warns(tmp_path):
    def up(workload, attempt):
        pod = f"{workload}-{attempt}"
        own = f'instance="{pod}", pod="{pod}", workload="{workload}"'
        return f'up{{endpoint="otel-train", job="train", namespace="ml", {own}}}'

    story = Story().remove()
    for attempt in range(4):
        story.also(up("stuck", attempt), 10).also(up(f"once-{attempt}", 0), 10)
        story.also(up("trains", attempt), 10).wait(5)
        target = {"instance": f"trains-{attempt}", "pod": f"trains-{attempt}", "workload": "trains"}
        story.start(2, target=target, run_id=f"run-{attempt}").wait(3).set(state="finished")
        story.wait(2).remove().wait(1)
    labels = {"severity": "warning", "job": "train", "namespace": "ml", "workload": "stuck"}
    words = {
        "summary": "Job stuck: its pods keep being replaced, and no rank has reported from any.",
        "description": "It may never leave its rendezvous, or fail before it calls instrument. "
        "To learn more, run: kubectl logs job/stuck --all-containers --namespace ml",
    }
    fired = [{"exp_labels": labels, "exp_annotations": words}]
    since = 'min(count_over_time(ALERTS{alertstate="firing"}[1h])) >= bool 2 * 13'
    ever = [(EVER_FIRED, [({"alertname": "TrainNeverStarts", **labels}, 1)]), (since, 1)]
    story.check(tmp_path, ever, [{"alertname": "TrainNeverStarts", "exp_alerts": fired}])


@pytest.mark.parametrize("run_id", ["llama-8b.v2", "it's $(a run); `x`", "-x"])
def test_the_command_in_an_alert_holds_the_run_id_as_one_word(tmp_path, run_id):
    option = f"--run {run_id}" if run_id.startswith("llama") else None
    option = option or "--run='" + run_id.replace("'", "'\\''") + "'"
    assert shlex.split(option.replace("--run ", "--run=")) == [f"--run={run_id}"]
    words = {
        "summary": f"Run {run_id}: no rank reports any more, and none was seen to finish.",
        "description": "Ask the scheduler whether the job was preempted, evicted or deleted. To "
        f"learn more, run: otel-train why --prometheus http://prometheus:9090 {option} "
        "--namespace ml",
    }
    labels = {"severity": "critical", "run_id": run_id, "namespace": "ml"}
    fired = [{"exp_labels": labels, "exp_annotations": words}]
    alerts = [{"alertname": "TrainRunVanished", "exp_alerts": fired}]
    Story(STATUS_FIELDS, run_id=run_id).wait(1).remove().wait(7).check(tmp_path, alerts=alerts)


def test_ranks_that_fail_within_a_scrapes_jitter_do_not_take_turns_as_the_first(tmp_path):
    story = Story(STATUS_FIELDS).remove().start(4, per_host=1).wait(2).set(state="failed").wait(1)
    for rank in story.ranks * 2:
        rank.phases["other"] -= 0.04  # which adds to its age
        story.wait(1)
        rank.phases["other"] += 0.04
    named = "count(count_over_time(run:train_failure_timestamp_seconds:first[1h]))"
    story.check(tmp_path, [(named, 1)])


def test_a_host_that_misses_one_scrape_as_the_run_fails_is_not_listed_as_the_cause(tmp_path):
    story = lose_peer(Story((*STATUS_FIELDS, "incident")).wait(3), 0, 1).set(held_in="backward")
    unscraped(unscraped(story, "node-1").wait(1)).wait(3)
    listed = "count by (state) (count_over_time(run:train_failure_timestamp_seconds:first[1h]))"
    story.check(tmp_path, [(listed, [({"state": "unknown"}, 1)])])


def test_a_dead_node_is_no_straggler_and_the_wait_for_it_is_no_goodput(tmp_path):
    story = wait_for_peer(healthy(pp=1).remove(3)).wait(7)
    goodput = ("max(run:train_goodput:ratio) > 0.45 < bool 0.55", 1)
    seen = "count(count_over_time(rank:train_busy_time:{}[1h]))"
    story.check(tmp_path, [(seen.format("excess"), 4), (seen.format("straggler"), []), goodput])


def test_every_alert_is_tested_and_says_what_to_do_and_has_a_runbook_section():
    _, rules = shipped()
    names = {rule["alert"] for rule in rules}
    tested = {alert["alertname"] for _, *alerts in FAULTS.values() for alert in alerts}
    assert names == {*tested, "TrainTargetHasNoRank", "TrainNeverStarts"}
    assert all(rule["annotations"]["description"] for rule in rules)
    assert names == set(re.findall(r"(?m)^## (Train\w+)$", (ROOT / "docs/runbook.md").read_text()))


def test_a_stalled_run_has_no_eta(tmp_path):
    eta = "run:train_eta_seconds:estimate"
    values = [(f"count(last_over_time({eta}[1h]))", 1), (eta, [])]
    hang(Story().wait(2)).wait(7).check(tmp_path, values)
