"""`why --prometheus` on made-up jobs whose pods cannot be reached, in a real Prometheus."""

import json
import re
import time
from collections import defaultdict
from dataclasses import replace
from datetime import datetime

import pytest

from otel_train.cli import main
from otel_train.core.catalogue import METRICS, points
from tests.support import fleet
from tests.support.processes import fresh_node
from tests.support.promtool import Story
from tests.support.remote_write import Receiver

SCRAPE = 30
WAITS = {"kind": "stall", "role": "effect", "place": "train.py:main"}
STUCK = {"kind": "stall", "role": "cause", "place": "data.py:read_shard"}
LOST_PEER = {"kind": "crash", "role": "effect", "place": "train.py:main"}
RAISED = {"kind": "crash", "role": "cause", "place": "model.py:forward"}
FILLING = {"resource_ratios": {"memory": 0.8}}
SHOWN = [m for m in METRICS if not m.field.startswith(("gpu", "memory", "errors", "custom"))]


class Job:
    """Six ranks in three pods. Each pod is scraped at its own moment in the interval."""

    set, remove = Story.set, Story.remove

    def __init__(self):
        self.now, self.blocked, self.without_ranks = 0, set(), set()
        self.scrapes, self.link_drops = [], [0, 0, 0]
        self.start().wait(420)

    def start(self, **fields):
        self.ranks = fleet.job(6, float(self.now), hosts="pod", pp=1, **fields)
        return self

    def wait(self, seconds):
        for self.now in range(self.now + 1, self.now + seconds + 1):  # noqa: B020
            for rank in self.ranks:
                rank.advance(self.now)
            if self.now % 10 == 0:
                pod = self.now % SCRAPE // 10
                own = [r for r in self.ranks if r.host == f"pod-{pod}" and pod not in self.blocked]
                snapshots = [rank.snapshot(self.now) for rank in own]
                errors = {"infiniband_link_drop": self.link_drops[pod]}
                first = [replace(snapshot, network_errors=errors) for snapshot in snapshots[:1]]
                self.scrapes.append((self.now, pod, first + snapshots[1:]))
        return self

    def all_wait(self):
        return self.set(held_in="backward", busy_share=0)

    def hang(self, rank=3, seconds=240):
        self.all_wait().set(rank, held_in="data", collectives_behind=1).wait(10)
        return self.set(incident=WAITS).set(rank, incident=STUCK).wait(seconds - 10)

    def delete(self):
        return self.set(state="stopped", incident=None).wait(SCRAPE).remove().wait(SCRAPE)

    def series(self, run_id, namespace, ends_at, clocks=(0, 0, 0), markers=True):
        found, served, began = defaultdict(list), defaultdict(set), ends_at - self.now
        for at, pod, snapshots in self.scrapes:
            target = {"namespace": namespace, "pod": f"pod-{pod}", "node": f"gpu-{pod}"}
            # It is no address, so nothing is asked.
            target |= {"instance": f"{namespace}/{run_id}/{pod}", "endpoint": "otel-train"}
            target["job_name"] = run_id
            values = (
                {(("__name__", "up"), *target.items()): 1} if self._is_up(pod, snapshots) else {}
            )
            for snapshot in snapshots:
                snapshot = fleet.on_clock(snapshot, began + clocks[pod])
                shared = tuple((snapshot.labels | target | {"run_id": run_id}).items())
                for metric in SHOWN:
                    for labels, value in points(metric, snapshot):
                        name = ("__name__", metric.prometheus_name)
                        values[(name, *labels.items(), *shared)] = value
            for key, value in values.items():
                found[key].append((began + at, float(value)))
            for key in served[pod] - values.keys() if markers else ():
                found[key].append((began + at, None))
            served[pod] = set(values)
        return [(dict(key), samples) for key, samples in found.items()]

    def _is_up(self, pod, snapshots):
        return snapshots or pod in self.without_ranks


def dead_node(job):
    return job.remove(4, 5).all_wait().wait(10).set(incident=WAITS).wait(600)


def crash(job):
    """Its launcher stops rank 2. The others lose their peer."""
    job.set(3, state="failed", incident=RAISED).set(2, state="stopped").wait(2)
    return job.set(0, 1, 4, 5, state="failed", incident=LOST_PEER).wait(SCRAPE)


def killed(job):
    job.set(4, state="lost", incident={"kind": "crash", "role": "cause"}).all_wait().wait(3)
    return job.set(state="lost", incident={"kind": "crash", "role": "cause"}).wait(SCRAPE)


def evicted(job):
    return job.set(2, 3, state="stopped").all_wait().wait(10).set(0, 1, 4, 5, incident=WAITS)


def before_instrument(job):
    job.delete().wait(60).start(held_in="startup", busy_share=0).remove(4, 5).without_ranks.add(2)
    return job.wait(100).set(incident=WAITS).wait(300)


def link_goes_down(job):
    """Another pod's went down long before, and came back."""
    job.link_drops[0] = 1
    job.wait(180).link_drops[1] = 1
    return job.all_wait().wait(10).set(incident=WAITS).wait(120)


def blocked(job):
    job.blocked.add(1)
    return job.wait(120)


HANG = "Rank 3 on gpu-1 {} in `read_shard` (data.py) for 4 min. The other 5 ranks wait"
DEAD = "Ranks 4 and 5 on gpu-2 went out of reach after step"
CRASH = "ank 3 on gpu-1 failed in `forward` (model.py), after step 210."
# What happens, the ranks that are to blame, whether the run is healthy, and words of the verdict.
STORIES = {
    "healthy": (lambda job: job, [], True, "The run is stepping, and no rank is behind."),
    "finished": (
        lambda job: job.set(state="finished").wait(SCRAPE).remove().wait(900),
        [],
        True,
        "The run finished at step 210.",
    ),
    "workers that grow": (
        lambda job: job.set(2, **FILLING).set(3, host_memory_growth={"workers": 2**27}).wait(60),
        [3],
        False,
        "Node gpu-1 is running out of host memory, with 80% in use. The private memory of the "
        "DataLoader workers of rank 3 grows by 128 MiB a second.",
    ),
    "workers that grew": (
        lambda job: killed(
            job.set(4, **FILLING, host_memory_growth={"workers": 2**30}).wait(60)
        ).remove(),
        [4],
        False,
        "It had been running out of host memory, with 80% in use. The private memory of the",
    ),
    "hang": (Job.hang, [3], False, HANG.format("has been")),
    "hang, deleted": (lambda job: job.hang().delete(), [3], False, HANG.format("was")),
    "hang, gone unseen": (
        lambda job: job.hang().remove().wait(600),
        [3],
        False,
        HANG.format("was"),
    ),
    "hang, aborted": (
        lambda job: job.hang().set(state="failed", incident=RAISED).wait(SCRAPE).remove().wait(60),
        [3],
        False,
        HANG.format("was"),
    ),
    "hang, stopped by an abort": (
        lambda job: job.hang().set(state="stopped").wait(120).remove().wait(60),
        [3],
        False,
        HANG.format("was"),
    ),
    "a link goes down": (
        lambda job: link_goes_down(job).delete(),
        [2, 3],
        False,
        "An InfiniBand link of gpu-1 went down.",
    ),
    "hang, got over": (
        lambda job: job.hang().set(held_in=None, incident=None).wait(SCRAPE).delete(),
        [],
        True,
        "The run was stopped at step 225.",
    ),
    "hang with a wait that no hook sees": (
        lambda job: job.hang().set(0, incident=STUCK | {"place": "train.py:log"}).wait(SCRAPE),
        [3],
        False,
        "Rank 3 on gpu-1 has been in `read_shard`",
    ),
    "crash": (lambda job: crash(job).remove().wait(300), [3], False, CRASH),
    "crash, restarted": (lambda job: crash(job).start().wait(200), [], True, "is stepping"),
    "killed": (killed, [4], False, "The first was rank 4 on gpu-2."),
    "dead node": (dead_node, [4, 5], False, DEAD),
    "dead node, deleted": (lambda job: dead_node(job).delete(), [4, 5], False, DEAD),
    "dead node, restarted": (
        lambda job: dead_node(job).delete().wait(1200).start().wait(90),
        [],
        True,
        "is stepping",
    ),
    "dead node, peers lost": (
        lambda job: (
            job.remove(4, 5)
            .set(0, 2, state="failed", incident=LOST_PEER)
            .set(1, 3, state="stopped")
            .wait(120)
            .remove()
            .wait(60)
        ),
        [4, 5],
        False,
        DEAD,
    ),
    "partition": (
        lambda job: (
            job.set(state="stopped").set(0, 2, 4, state="failed", incident=LOST_PEER).wait(60)
        ),
        [],
        False,
        "look at the network",
    ),
    "evicted": (
        lambda job: evicted(job).wait(SCRAPE).remove(2, 3).wait(300),
        [2, 3],
        False,
        "Ranks 2 and 3 on gpu-1 were stopped after step 210. The other 4 ranks wait for them",
    ),
    "blocked": (blocked, [], False, "is stepping. Nothing has come from ranks 2 and 3 lately."),
    "blocked during a hang that it got over": (
        lambda job: blocked(job.hang()).set(held_in=None, incident=None).wait(60),
        [],
        False,
        "The run is stepping. Nothing has come from ranks 2 and 3 lately.",
    ),
    "evicted, and the rest gone unseen": (
        lambda job: evicted(job).wait(90).remove().wait(300),
        [2, 3],
        False,
        "Ranks 2 and 3 on gpu-1 were stopped after step 210.",
    ),
    "blocked, hang elsewhere": (
        lambda job: blocked(job).hang(0),
        [0],
        False,
        "Rank 0 on gpu-0 has",
    ),
    "blocked, hang there": (
        lambda job: blocked(job).hang(3),
        [],
        False,
        "Nothing has come from ranks 2 and 3 on gpu-1 lately, so look there.",
    ),
    "before instrument": (
        before_instrument,
        [],
        False,
        "No rank has reported from pod pod-2 on gpu-2",
    ),
    "straggler": (lambda job: job.set(1, busy_share=0.95).wait(300), [1], False, "is slow"),
    "all wait": (
        lambda job: job.all_wait().set(incident=WAITS).wait(120),
        [],
        False,
        "their collectives are not known",
    ),
}
ENDED = ("hang, deleted", "crash", "dead node, deleted")
SKEWED = (*ENDED, "hang", "killed", "evicted", "dead node", "crash, restarted")
UNMARKED = ("hang, deleted", "hang, got over", "dead node", "crash", "blocked")
ODD_ID = 'a"} or up{b=~"\\.*$ é'


@pytest.fixture(scope="module")
def prometheus():
    with fresh_node() as node:
        yield Receiver(node)


@pytest.fixture(scope="module")
def old_prometheus():
    """One of its own, since a Prometheus that has newer samples takes no old ones."""
    with fresh_node() as node:
        server = Receiver(node)
        jobs = {name: STORIES[name][0](Job()) for name in ENDED}
        ends_at = time.time() - 7 * 3600
        server.write([one for name in jobs for one in jobs[name].series(name, "ml", ends_at)])
        yield server


@pytest.fixture
def why(prometheus, capsys):
    def ask(name, namespace, **options):
        prometheus.write(STORIES[name][0](Job()).series(name, namespace, time.time(), **options))
        return account(prometheus, capsys, "--run", name, "--namespace", namespace)

    return ask


def account(prometheus, capsys, *arguments):
    status = main(["why", "--json", "--check", "--prometheus", prometheus.url, *arguments])
    out, err = capsys.readouterr()
    assert err == ""
    [run] = json.loads(out)["runs"]
    assert status == (0 if run["healthy"] else 1)
    return run


def check(run, name):
    _, blamed, healthy, words = STORIES[name]
    assert (run["ranks"], run["healthy"]) == (blamed, healthy), run["verdict"]
    assert words in run["verdict"]
    current = [finding for finding in run["findings"] if finding["section"] == "current"]
    assert {rank for finding in current for rank in finding["ranks"]} == set(blamed)
    past = " ".join(f["sentence"] for f in run["findings"] if f["section"] == "past")
    assert (CRASH in past) == (name == "crash, restarted")
    assert (DEAD[1:] in past) == (name == "dead node, restarted")


@pytest.mark.parametrize("name", STORIES)
def test_the_verdict(why, name):
    check(why(name, "ml"), name)


@pytest.mark.parametrize("name", SKEWED)
def test_clocks_that_differ_change_no_verdict(why, name):
    check(why(name, "skewed", clocks=(-3600, 90, 3600)), name)


@pytest.mark.parametrize("name", UNMARKED)
def test_a_store_without_markers_of_staleness(why, name):
    check(why(name, "otlp", markers=False), name)


@pytest.mark.parametrize("name", ENDED)
def test_hours_later(old_prometheus, capsys, name):
    run = account(old_prometheus, capsys, "--run", name)
    check(run, name)
    assert run["findings"][0]["pod"] == f"pod-{run['ranks'][0] // 2}"
    assert "Only metrics are known of ranks 0-5" in run["findings"][-1]["sentence"]
    told = re.search(r"The latest are from (.*) UTC", run["findings"][-1]["sentence"])[1]
    assert time.time() - datetime.fromisoformat(f"{told}+00:00").timestamp() == pytest.approx(
        7 * 3600, abs=900
    )


def test_top(old_prometheus, capsys):
    assert main(["top", "--prometheus", old_prometheus.url, "--run", "dead node, deleted"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith(DEAD)
    assert [line.split()[1:5:3] for line in lines[-4:-2]] == [
        ["gpu-1", "stopped"],
        ["gpu-2", "unreached"],
    ]


def test_ids_and_namespaces_stay_text_and_an_id_in_two_namespaces_needs_one(prometheus, capsys):
    prometheus.write(Job().series(ODD_ID, "one", time.time()))
    prometheus.write(Job().hang().series(ODD_ID, ODD_ID, time.time()))
    assert main(["why", "--prometheus", prometheus.url, "--run", ODD_ID]) == 2
    assert "and 'one'. Choose one with --namespace." in capsys.readouterr().err
    for namespace, blamed in (("one", []), (ODD_ID, [3])):
        run = account(prometheus, capsys, "--run", ODD_ID, "--namespace", namespace)
        assert (run["run_id"], run["ranks"]) == (ODD_ID, blamed)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--run", "crsh"], "knows no run 'crsh'. It knows 'crash', "),
        (["--run", "cr.*"], "knows no run 'cr.*'"),
        (["--run", "crash", "--namespace", "x"], "There is a run 'crash' in the namespace 'ml'."),
        ([], "--prometheus needs --run ID. It knows '"),
    ],
)
def test_a_run_that_it_does_not_know(old_prometheus, capsys, arguments, words):
    assert main(["why", "--prometheus", old_prometheus.url, *arguments]) == 2
    assert words in capsys.readouterr().err
