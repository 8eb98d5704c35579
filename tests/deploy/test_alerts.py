"""The shipped thresholds on made-up runs. Each test lists every alert that ever fires."""

import json
import re
from collections import defaultdict

import pytest

from tests.support.cases import selected_cases
from tests.support.processes import ROOT
from tests.support.promtool import Story, rules_without_lifetime

NAN = float("nan")
EVER_FIRED = 'group without (alertstate) (max_over_time(ALERTS{alertstate="firing"}[1d]))'
RANK_3 = {"rank": "3", "host": "node-1"}
POD_1 = {"node": "gpu-1", "pod": "llama-1"}


def healthy(**fields):
    return Story(**fields).wait(7)


def hang(story, phase="forward"):
    story.set(held_in="backward", busy_share=0)
    return story.set(3, held_in=phase, busy_share=1, collectives_behind=1)


def stall(place):
    return {"kind": "stall", "place": place}


def wander(story):
    story.set(3, incident=stall("data.py:read")).wait(6)
    return story.set(3, incident=stall("a.py:b")).wait(1).set(3, incident=stall("a.py:c")).wait(1)


def crash(story, state="failed", **fields):
    story.set(3, state=state, **fields).wait(1 / 6)
    return story.set(0, 1, 2, state="stopped")


def restart(story, size=4, **fields):
    story.start(size, held_in="startup", has_layout=False, **fields).wait(2)
    for rank in story.ranks[-size:]:
        rank.held_in, rank.has_layout = None, True
    return story


def retry_storm(story, per_minute):
    for _ in range(15):
        for rank in story.ranks:
            rank.retries += per_minute * (2 if rank.rank == 3 else 1)
        story.wait(1)
    return story


def crash_loop(story):
    for _ in range(4):
        restart(crash(story).wait(1).remove().wait(1)).wait(1)
    return story


def unreachable(story, minutes):
    ranks = story.ranks
    story.remove(2, 3).wait(minutes).ranks = ranks
    return story


def in_pods(story):
    for rank in story.ranks:
        rank.target = {"node": f"gpu-{rank.rank // 2}", "pod": f"llama-{rank.rank // 2}"}
    return story


def deleted(story):
    for pod in ("llama-0", "llama-1"):
        story.also(f'kube_pod_deletion_timestamp{{namespace="ml", pod="{pod}"}}', 0.5, story.now)
    return story


def critical(name, summary, **labels):
    return {"alertname": name, "severity": "critical", "summary": summary, **labels}


def warning(name, summary, **labels):
    return {**critical(name, summary, **labels), "severity": "warning"}


def failed(state, words):
    summary = f"rank 3 on node-1 {words}, and the run has not restarted."
    return critical("TrainRankFailed", summary, state=state, **RANK_3)


OOM = warning("TrainOutOfMemory", "rank 3 on node-1 ran out of memory.", **RANK_3)
STUCK = critical("TrainStalled", None, **RANK_3)

FAULTS = {
    "a hang": (
        lambda: hang(healthy()).wait(8),
        critical("TrainStalled", "no step for 8m 0s, and rank 3 on node-1 is stuck.", **RANK_3),
    ),
    "a hang beyond the target step": (
        lambda: hang(healthy(first_step=100_000)).wait(8),
        STUCK,
    ),
    "a hang in a rank that wanders": (
        lambda: wander(hang(healthy()).set(incident=stall("c10d.py:all_reduce"))),
        critical(
            "TrainStalled",
            "no step for 8m 0s, and rank 3 on node-1 is stuck in data.py:read.",
            place="data.py:read",
            **RANK_3,
        ),
    ),
    "a hang of all ranks, most in one place": (
        lambda: (
            healthy()
            .set(held_in="backward", busy_share=0, incident=stall("train.py:step"))
            .set(0, incident=stall("train.py:log"))
            .wait(8)
        ),
        critical(
            "TrainStalled",
            "no step for 8m 0s, and no rank is behind the others. Most are in train.py:step.",
            place="train.py:step",
        ),
    ),
    "a crash whose place is long gone from the endpoint": (
        lambda: (
            crash(Story().wait(2), incident={"kind": "oom", "place": "model.py:forward"})
            .wait(1)
            .remove()
            .wait(30)
        ),
        critical(
            "TrainRankFailed",
            "rank 3 on node-1 ran out of memory in model.py:forward, "
            "and the run has not restarted.",
            state="failed",
            kind="oom",
            place="model.py:forward",
            **RANK_3,
        ),
    ),
    "a long hang": (lambda: hang(healthy()).wait(25), STUCK),
    "a frozen process": (
        lambda: healthy().set(held_in="backward", busy_share=0).set(3, frozen=True).wait(8),
        STUCK,
    ),
    "a hang of all ranks alike": (
        lambda: healthy().set(held_in="backward", busy_share=0).wait(8),
        critical("TrainStalled", "no step for 8m 0s, and no rank is behind the others."),
    ),
    "a hang of the only rank": (
        lambda: Story().remove().start(1, pp=1).wait(7).set(held_in="forward").wait(8),
        critical("TrainStalled", None, rank="0", host="node-0"),
    ),
    "a start-up that one rank never ends": (
        lambda: Story(held_in="startup").set(3, has_layout=False).wait(33),
        STUCK,
    ),
    "a checkpoint that never ends": (lambda: hang(healthy(), "checkpoint").wait(33), STUCK),
    "a crash": (lambda: crash(healthy()).wait(2).remove().wait(6), failed("failed", "failed")),
    "a crash that takes the others with it": (
        lambda: crash(healthy()).set(state="failed").wait(1).remove(2, 3).wait(2).remove().wait(9),
        failed("failed", "failed"),
    ),
    "a killed rank for which the others wait": (
        lambda: healthy().set(held_in="backward").set(3, state="lost").wait(2).remove(3).wait(9),
        failed("lost", "died without a word"),
    ),
    "a crash after a restart": (
        lambda: crash(restart(crash(healthy()).wait(1).remove()).wait(3)).wait(7),
        failed("failed", "failed"),
    ),
    "a lost node": (
        lambda: healthy().remove(2, 3).set(held_in="backward").wait(12),
        critical(
            "TrainRanksMissing",
            "only 2 of 4 ranks report as running. The first to go silent was node-1.",
            world_size="4",
            host="node-1",
        ),
    ),
    "a crash in a pod": (
        lambda: crash(in_pods(Story()).wait(3)).wait(2).remove().wait(6),
        critical(
            "TrainRankFailed",
            "rank 3 on gpu-1 (pod llama-1) failed, and the run has not restarted.",
            state="failed",
            **RANK_3 | POD_1,
        ),
    ),
    "a straggler in a pod": (
        lambda: in_pods(Story()).set(3, busy_share=0.85).wait(17),
        warning("TrainStraggler", None, **RANK_3 | POD_1),
    ),
    "the only pod's node is lost, and the pod deleted later": (
        lambda: deleted(in_pods(Story().remove().start(2)).wait(3).remove().wait(6)).wait(3),
        critical(
            "TrainRunVanished",
            "no rank reports any more, and none was seen to finish. "
            "It was last seen on gpu-0 (pod llama-0).",
            host="node-0",
            node="gpu-0",
            pod="llama-0",
        ),
    ),
    "a run that vanishes": (
        lambda: healthy().remove().wait(7),
        critical("TrainRunVanished", "no rank reports any more, and none was seen to finish."),
    ),
    "a crash loop": (lambda: crash_loop(healthy()), critical("TrainRestartLoop", None)),
    "a NaN that spreads": (
        lambda: healthy().set(3, loss_factor=NAN).wait(1 / 6).set(loss_factor=NAN).wait(15),
        critical(
            "TrainLossNotFinite", "the loss is not finite, first on rank 3 on node-1.", **RANK_3
        ),
    ),
    "a loss spike": (
        lambda: healthy().set(3, loss_factor=3).wait(2),
        warning("TrainLossSpike", None),
    ),
    "skipped steps": (
        lambda: healthy().set(skipped_share=0.5).wait(15),
        warning("TrainStepsSkipped", "the gradient scaler skips 50% of the steps."),
    ),
    "an OOM that is caught": (lambda: healthy().set(3, ooms=1).wait(2), OOM),
    "an OOM that others follow": (
        lambda: healthy().set(3, ooms=1).wait(2).set(0, ooms=5).wait(1),
        OOM,
    ),
    "an OOM before the first scrape": (
        lambda: (
            (Story(held_in="startup", has_layout=False).set(3, ooms=1).wait(1 / 6))
            .set(3, state="failed")
            .wait(2)
            .remove()
            .wait(6)
        ),
        OOM,
        failed("failed", "failed"),
    ),
    "a retry storm": (
        lambda: retry_storm(healthy().set(peak_gib=78), 10),
        warning("TrainAllocatorRetries", None, **RANK_3),
    ),
    "full memory": (
        lambda: healthy().set(peak_gib=77).set(3, peak_gib=78).wait(12),
        warning(
            "TrainMemoryNearlyFull",
            "rank 3 on node-1 has peaked at 97.5% of its device's memory.",
            **RANK_3,
        ),
    ),
    "memory that grows": (
        lambda: healthy().set(memory_seconds_left=9000).set(3, memory_seconds_left=3600).wait(4),
        warning(
            "TrainMemoryGrowing",
            "the part other of the memory keeps growing on rank 3 on node-1, and the device will "
            "be full in 1h 0m 0s.",
            part="other",
            **RANK_3,
        ),
    ),
    "one replica of four that drifts": (
        lambda: healthy(pp=1, layers_step=10).set(3, checksum=4_000_000_001).wait(4),
        critical(
            "TrainReplicasDrifted",
            "the weights of rank 3 on node-1 differ from those of its replicas.",
            **RANK_3,
        ),
    ),
    "two replicas that differ": (
        lambda: healthy(layers_step=10).set(3, checksum=1).wait(4),
        critical(
            "TrainReplicasDrifted",
            "the replicas' weights differ, and no majority shows which are right.",
        ),
    ),
    "a hot card that slows the run": (
        lambda: (
            healthy()
            .set(step_seconds=4, busy_share=0.4)
            .set(3, throttled="hw_thermal", busy_share=0.9)
            .wait(15)
        ),
        warning("TrainGpuThrottled", None, **RANK_3),
    ),
    "an ECC error": (
        lambda: healthy().set(3, ecc_errors=1).wait(2),
        warning("TrainGpuEccError", None, **RANK_3),
    ),
    "slow data": (
        lambda: (
            healthy()
            .set(step_seconds=4, busy_share=0.4)
            .set(3, data_share=0.5, busy_share=0.9)
            .wait(17)
        ),
        warning("TrainInputBound", "rank 3 on node-1 waits for data 50% of the time.", **RANK_3),
    ),
    "a straggler in a stage of two": (
        lambda: healthy().set(3, busy_share=0.85).wait(17),
        warning(
            "TrainStraggler", "the others wait for rank 3 on node-1 15% of the time.", **RANK_3
        ),
    ),
    "a straggler outside its CUDA graph": (
        lambda: healthy(in_graphs=True, busy_share=0.05).set(3, busy_share=0.2).wait(17),
        warning(
            "TrainStraggler", "the others wait for rank 3 on node-1 15% of the time.", **RANK_3
        ),
    ),
    "a slowdown of all ranks": (
        lambda: Story().wait(20).set(step_seconds=4).wait(12),
        warning("TrainThroughputDrop", "throughput is 50% below its usual value."),
    ),
    "no more checkpoints": (
        lambda: Story().wait(1).set(0, saved_at=60.0).wait(182),
        warning("TrainCheckpointStale", "no checkpoint for 3h 2m 0s."),
    ),
}

QUIET = {
    "a healthy run": lambda: healthy().wait(20),
    "a heavier last stage": lambda: Story().set(2, 3, busy_share=0.95).wait(20),
    "a long start-up": lambda: Story(held_in="startup").wait(25).set(held_in=None).wait(12),
    "a long eval and a slow step after it": lambda: (
        healthy().set(held_in="eval").wait(25).set(held_in="forward").wait(3).set(held_in=None)
    ).wait(5),
    "a long checkpoint by one rank": lambda: (
        healthy().set(held_in="forward", busy_share=0).set(0, held_in="checkpoint").wait(20)
    ),
    "an idle notebook": lambda: (
        Story().remove().start(1, pp=1).wait(7).set(held_in="idle").wait(35)
    ),
    "steps of ten minutes": lambda: (
        Story(step_seconds=600).wait(11).set(held_in="backward").wait(9)
    ),
    "a finished run": lambda: healthy().set(state="finished").wait(1).remove().wait(70),
    "a finished run whose first node saves at length": lambda: (
        (healthy().set(2, 3, state="finished").set(0, 1, held_in="checkpoint").wait(2))
        .remove(2, 3)
        .wait(15)
    ),
    "a stopped run": lambda: healthy().set(state="stopped").wait(1).remove().wait(10),
    "pods without a sidecar that are deleted": lambda: (
        deleted(in_pods(Story()).wait(3)).wait(0.5).remove().wait(10)
    ),
    "a restart on the same hosts": lambda: restart(crash(healthy()).wait(1).remove()).wait(15),
    "a restart on other hosts": lambda: restart(crash(healthy()).wait(1), hosts="spare").wait(15),
    "a restart after the run vanished": lambda: restart(healthy().remove().wait(3)).wait(15),
    "an elastic restart on fewer ranks": lambda: restart(
        crash(healthy()).wait(1), 2, hosts="spare", step_seconds=1
    ).wait(15),
    "a few failed scrapes": lambda: unreachable(healthy(), 3).wait(12),
    "a replica that is a measurement ahead, and memory that grows slowly": lambda: (
        healthy(layers_step=10, memory_seconds_left=22_000).set(3, layers_step=20, checksum=1)
    ).wait(4),
    "memory that will last until the target step": lambda: healthy(
        first_step=99_000, memory_seconds_left=3600
    ),
    "a script that goes on after its last step": lambda: (
        healthy().set(held_in="other", first_step=100_000, steps=0).wait(15)
    ),
    "one NaN step": lambda: healthy().set(3, nonfinite=1).wait(10),
    "figures just under each threshold": lambda: retry_storm(
        Story(peak_gib=75, skipped_share=0.15, data_share=0.25, saved_at=1.0)
        .wait(20)
        .set(step_seconds=2.6)
        .set(3, busy_share=0.78, loss_factor=1.4),
        0.5,
    ),
    "a moment of throttling": lambda: (
        healthy().set(3, throttled="sw_thermal").wait(2).set(throttled=None).wait(15)
    ),
}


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
        "description": "Read the job's log. It may hang before it calls instrument, or serve on "
        "another address.",
    }
    fired = [{"exp_labels": {"severity": "warning", **where}, "exp_annotations": words}]
    early = [('ALERTS{alertname="TrainTargetHasNoRank", alertstate="firing"}', [], 29 * 60)]
    alerts = [{"alertname": "TrainTargetHasNoRank", "exp_alerts": fired}]
    story.wait(33).check(tmp_path, early, alerts)


def test_every_alert_is_tested_and_says_what_to_do_and_has_a_runbook_section():
    _, rules = shipped()
    names = {rule["alert"] for rule in rules}
    tested = {alert["alertname"] for _, *alerts in FAULTS.values() for alert in alerts}
    assert names == {*tested, "TrainTargetHasNoRank"}
    assert all(rule["annotations"]["description"] for rule in rules)
    assert names == set(re.findall(r"(?m)^## (Train\w+)$", (ROOT / "docs/runbook.md").read_text()))


def test_a_stalled_run_has_no_eta(tmp_path):
    eta = "run:train_eta_seconds:estimate"
    values = [(f"count(last_over_time({eta}[1h]))", 1), (eta, [])]
    hang(Story().wait(2)).wait(7).check(tmp_path, values)
