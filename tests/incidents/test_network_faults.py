"""Which node `why` and the rules name, from the hosts' network counters.

The measured counts are of a gloo DDP job with one rank on each host, in network namespaces, with
gradients of 4 kB (small) or 4 MB (large). The faults were at the third host, node-2.
"""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from deploy.generator.network import SUSPECT
from otel_train.core.evidence import Collective, Crash, SlowStep, Stall
from otel_train.core.incidents import Incident
from otel_train.core.profile import Profile
from otel_train.core.rank_state import RankState
from otel_train.incidents.account import account_of
from otel_train.incidents.profiling.profiler import RecentErrors
from otel_train.incidents.run_state import RunState
from tests.support import fleet
from tests.support.promtool import STATUS_FIELDS, Story


def tcp(retransmitted, out_of_order):
    return {"tcp_retransmission": retransmitted, "tcp_out_of_order": out_of_order}


def among_healthy(kinds, hosts=28):
    """With further hosts that count what a healthy one with large gradients did."""
    usual = tcp([215, 366, 184, 160], [13, 7, 7, 9])
    return {kind: counts + usual[kind] * (hosts // 4) for kind, counts in kinds.items()}


LOSS = tcp([60, 43, 10051, 9434], [7, 686, 628, 29])
LOSS_INBOUND = tcp([33, 149, 42, 8443], [3, 11, 576, 2])
QUIET = tcp([0] * 4, [0] * 4)
DROP = {**QUIET, "infiniband_link_drop": [0, 0, 1, 0]}
MEASURED = {
    "healthy, small": (tcp([14, 20, 13, 20], [0, 0, 0, 0]), None),
    "healthy, large": (tcp([215, 366, 184, 160], [13, 7, 7, 9]), None),
    "5% lost, small": (tcp([7, 67, 174, 108], [0, 121, 177, 43]), "node-2"),
    "5% lost, large": (LOSS, "node-2"),
    "1% lost, small": (tcp([13, 41, 120, 82], [0, 79, 120, 33]), None),
    "5% lost inbound, small": (tcp([11, 97, 17, 161], [0, 0, 255, 0]), None),
    "5% lost outbound, small": (tcp([2, 3, 213, 10], [0, 168, 0, 41]), None),
    "5% lost inbound, large": (LOSS_INBOUND, None),
    "5% lost outbound, large": (tcp([30, 169, 13609, 132], [9, 847, 8, 26]), None),
    "healthy, three hosts": (tcp([294, 391, 283], [29, 12, 19]), None),
    "1% lost, large, three hosts": (tcp([7720, 66, 6887], [36, 485, 589]), "node-2"),
    "5% lost, small, three hosts": (tcp([76, 38, 110], [23, 86, 111]), None),
    "cut off, small": (tcp([0, 0, 0, 5], [0, 0, 0, 0]), None),
    "cut off, large": (tcp([0, 5, 10, 5], [0, 0, 0, 0]), None),
}
MADE_UP = {
    "loss in a larger job": (among_healthy(LOSS), "node-2"),
    "inbound loss in a larger job": (among_healthy(LOSS_INBOUND), None),
    "loss everywhere": (tcp([9000, 7000, 16000, 8000], [500, 600, 1100, 400]), None),
    "loss between two hosts": (tcp([5, 900, 1100, 5], [0, 110, 90, 0]), None),
    "loss on the way to storage": (tcp([9000, 10, 10, 10], [700, 1, 1, 1]), None),
    "the faulty host is not counted": (tcp([7, 67, None, 108], [0, 60, None, 60]), None),
    "a link drops": (DROP, "node-2"),
    "a link drops, and a peer retransmits": ({**DROP, **LOSS_INBOUND}, "node-2"),
    "a switch drops two links": ({**LOSS, "infiniband_link_drop": [1, 1, 0, 0]}, None),
    "a bad cable": ({**QUIET, "infiniband_error": [2, 0, 4000, 1]}, "node-2"),
    "a few symbol errors": ({**QUIET, "infiniband_error": [0, 0, 9, 0]}, None),
    "two bad cables": ({**QUIET, "infiniband_error": [0, 900, 4000, 0]}, None),
}
CASES = MEASURED | MADE_UP


def by_host(kinds):
    rows = zip(*kinds.values(), strict=True)
    return [{k: n for k, n in zip(kinds, row, strict=True) if n is not None} for row in rows]


WAITS = Stall(
    waits_for_ranks=True, collectives=[Collective(operation="all_reduce", group="0", sequence=9)]
)
SLOW = SlowStep(step_seconds=9, usual_seconds=2, cause="waiting")
HANG = Incident("stall", 300, "", 600, WAITS)
LOST_PEER = Incident("crash", 300, "", 600, Crash(from_peer=True))


def found(recent, incident=HANG, totals=None, busy=500):
    """The first finding on hosts with two ranks each, 10 minutes into their run."""
    recent, totals, ranks = by_host(recent), by_host(totals or recent), []
    for rank in fleet.job(2 * len(recent), 0.0, pp=1):
        rank.advance(600)
        rank.state = "failed" if incident is LOST_PEER else "running"
        is_first, host = rank.rank % 2 == 0, rank.rank // 2
        rank.network_errors = totals[host] if is_first else {}
        errors = recent[host] if is_first else {}
        profile = Profile(
            steps=300, phase_seconds={"backward": 600}, busy_seconds=busy, network_errors=errors
        )
        profile = Profile.from_json(json.loads(json.dumps(profile.to_json())))
        ranks.append(RankState(rank.snapshot(600), [incident] * bool(incident), profile, 630))
    return account_of(RunState("llama", ranks)).findings[0]


@pytest.mark.parametrize("case", CASES)
def test_why_names_the_faulty_node_or_says_that_it_cannot_tell(case):
    counts, node = CASES[case]
    finding = found(counts)
    assert finding.ranks == ((4, 5) if node else ())
    assert finding.to_json()["host"] == node
    assert ("cannot tell" in finding.details[-1]) == (node is None)
    assert {word.strip(".") for word in finding.sentence.split() if "node-" in word} <= {node}


def test_the_rules_name_the_same_nodes(tmp_path):
    stories, named = [], []
    for case, (kinds, node) in CASES.items():
        hosts = by_host(kinds)
        story = Story((*STATUS_FIELDS, "network_errors")).remove()
        story.start(len(hosts), per_host=1, pp=1, run_id=case)
        for share in (0, 1):
            for rank, counts in zip(story.ranks, hosts, strict=True):
                rank.network_errors = {kind: share * count for kind, count in counts.items()}
            story.wait(2)
        stories.append(story)
        named += [({"run_id": case, "host": node}, 1)] * bool(node)
    Story.together(stories).check(tmp_path, [(f"count by (run_id, host) ({SUSPECT})", named)])


def test_the_rules_keep_the_name_through_a_hang_and_until_the_next_step(tmp_path):
    story = Story((*STATUS_FIELDS, "network_errors"))
    story.set(0, 2, network_errors={"infiniband_link_drop": 0}).wait(3).set(held_in="backward")
    hung = story.set(2, network_errors={"infiniband_link_drop": 1}).wait(12).now
    later = story.set(0, network_errors={"infiniband_link_drop": 1}).wait(7).now
    story.set(held_in=None).wait(2)
    query, named = f"count by (host) ({SUSPECT})", [({"host": "node-1"}, 1)]
    story.check(tmp_path, [(query, named, hung), (query, named, later), (query, [])])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("stall", {}),
        ("crash", {"incident": LOST_PEER}),
        ("slow_step", {"incident": Incident("slow_step", 299, "", 590, SLOW, steps=(299,))}),
        ("waiting", {"incident": None, "busy": 100}),
    ],
)
def test_each_finding_that_blames_no_rank_gets_the_node_or_the_doubt(kind, options):
    named, quiet = found(DROP, **options), found(QUIET, **options)
    assert named.kind == quiet.kind == kind
    assert named.sentence == f"{quiet.sentence} An InfiniBand link of node-2 went down."
    assert named.ranks == (4, 5) and not {4, 5} & set(named.affected)
    assert "node-2 had 1 InfiniBand link drop." in named.details[-1]
    assert "show nothing unusual" in quiet.details[-1] and "cannot tell" in quiet.details[-1]


def test_both_ends_of_a_bad_path_are_given_and_neither_is_blamed():
    assert found(LOSS_INBOUND).details[-1] == (
        "Since a minute before the last step, the counters show TCP retransmissions on node-3 "
        "(8,443); out-of-order TCP packets on node-2 (576). A healthy host counts these too if "
        "its peer's link is bad, so we cannot tell which node is at fault."
    )


def test_errors_of_another_time_blame_no_node():
    long_ago = Incident("slow_step", 50, "", 100, SLOW, steps=(50,))
    hang, past = found(QUIET, totals=DROP), found(DROP, long_ago)
    assert not hang.ranks and "show nothing unusual" in hang.details[-1]
    assert not past.ranks
    assert "Since the run began, the counters show InfiniBand link drops" in past.details[-1]


def test_a_hang_in_a_ranks_own_code_is_not_put_down_to_the_network():
    finding = found(DROP, replace(HANG, evidence=Stall()))
    assert finding.ranks == tuple(range(8))
    assert "InfiniBand" not in json.dumps(finding.to_json())


def test_a_profile_has_the_errors_from_a_minute_before_the_last_step():
    recent, counts = RecentErrors(), {}
    for second in range(1, 1001):  # one error each second, and no step after the 400th
        snapshot = SimpleNamespace(network_errors={"tcp_retransmission": second})
        recent.add(SimpleNamespace(now=second, snapshot=snapshot, steps=[1] * (second <= 400)))
        counts[second] = recent.counts()["tcp_retransmission"]
    assert [counts[second] for second in (30, 400, 1000)] == [30, 60, 660]
