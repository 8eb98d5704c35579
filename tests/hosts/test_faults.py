"""Each fault is staged in a real job. The page, the boards and `why` must then agree with it."""

import pytest

from tests.hosts.staging import Site
from tests.support.hosts import Cluster
from tests.support.processes import eventually

STATUS = "max(run:train_status:code)"
STEPPING, PAUSED = 3, 4
SUSPECT = "run:train_host_network_errors:suspect"
IDLE = "max(run:train_idle_seconds:current)"


@pytest.fixture
def site(tmp_path):
    with Cluster() as cluster:
        yield Site(cluster, tmp_path)


def failed_first(site):
    """By the run's own table, and by the fleet's."""
    table = site.monitoring.table
    nodes = [node for (node,) in table("runs", "Nodes that failed first", "machine")]
    return table("ranks", "Who failed first", "state", "node"), nodes


def assert_rank_1_is_stuck(site):
    page = site.alert("TrainStalled")
    assert (page["labels"]["rank"], page["labels"]["place"]) == ("1", "train.py:wait_out")
    assert "rank 1 on gpu-1 (pod job-1) is stuck" in page["annotations"]["summary"]
    answer = site.why(page)
    assert answer["ranks"] == [1] and "wait_out" in answer["verdict"]
    scores = site.monitoring("max by (rank) (rank:train_stall:suspicion)")
    assert max(scores, key=scores.get) == "1"
    assert ("1",) in site.monitoring.table("ranks", "In a hang: who is behind, and where", "rank")
    return page


@pytest.mark.parametrize("clocks", [(0, 0, 0), (0, -3600, 90)], ids=["in step", "skewed"])
def test_a_hang(site, clocks):
    site.start(clocks=clocks).wait_for_steps()
    offsets = site.monitoring("max by (rank) (rank:train_clock_offset_seconds:current)")
    assert [offsets[rank] for rank in "012"] == pytest.approx(clocks, abs=4)
    site.order("hang", 1)
    page = assert_rank_1_is_stuck(site)
    assert site.figure(IDLE) < 600
    assert site.pages() == [("TrainStalled", "gpu-1")]
    site.delete_pods()
    answer = site.why(page)
    assert answer["ranks"] == [1] and "wait_out" in answer["verdict"]


def test_a_crash_with_an_elastic_restart(site):
    site.start(restarts=1, restartSeconds=300).wait_for_steps()
    started = site.figure("max(train_run_start_time_seconds)")
    # As in a real job, the new processes take longer than a scrape to load their model.
    loads = [site.order("load", rank) for rank in range(3)]
    site.order("crash", 2)
    eventually(lambda: failed_first(site)[0])
    for load in loads:
        load.unlink()
    eventually(lambda: site.figure("min(train_run_start_time_seconds)") > started, 180)
    site.wait_for_steps()
    eventually(lambda: site.figure(STATUS) == STEPPING)
    answer = site.why()
    [past] = [finding for finding in answer["findings"] if finding["kind"] == "crash"]
    assert past["ranks"] == [2] and past["sentence"].startswith("Before a restart")
    assert failed_first(site) == ([("failed", "gpu-2")], ["gpu-2"])
    assert len(set(site.monitoring("train_run_restarts").values())) <= 1
    assert site.pages() == []


def test_a_dead_node(site):
    site.start(timeout=45).wait_for_steps()
    site.hosts[2].kill()
    page = site.alert("TrainRanksMissing")
    assert "The first to go was gpu-2 (pod job-2)." in page["annotations"]["summary"]
    assert site.why(page)["ranks"] == [2]
    # The others time out, and that changes nothing.
    eventually(lambda: site.figure('sum(run:train_ranks:count{state!="running"})') == 2, 120)
    eventually(lambda: site.figure("time() - max(run:train_end_timestamp_seconds:failed)") > 20)
    assert failed_first(site) == ([("silent", "gpu-2")], ["gpu-2"])
    site.delete_pods()
    answer = site.why(page)
    assert answer["ranks"] == [2] and "gpu-2" in answer["verdict"]
    assert site.pages() == [("TrainRanksMissing", "gpu-2")]


def test_an_evicted_pod(site):
    site.start().wait_for_steps().evict(1)
    page = site.alert("TrainRankFailed")
    assert "rank 1 on gpu-1 (pod job-1) was stopped" in page["annotations"]["summary"]
    assert failed_first(site)[0] == [("stopped", "gpu-1")]
    answers = [site.why(page)]
    site.delete_pods()
    for answer in (*answers, site.why(page)):
        assert answer["ranks"] == [1] and "was stopped after step" in answer["verdict"]
    assert site.pages() == [("TrainRankFailed", "gpu-1")]


def test_a_partition(site):
    site.start().wait_for_steps()
    site.cluster.drop(site.hosts[1], site.hosts[0], site.hosts[2])
    page = site.alert("TrainStalled")
    answer = site.why(page)
    assert "rank" not in page["labels"] and answer["ranks"] in ([], [1])
    assert not answer["healthy"] and "network" in str(answer["findings"][0])
    assert set(site.pages()) <= {("TrainStalled", None), ("TrainStalled", "gpu-1")}
    assert failed_first(site) == ([], [])


def test_packet_loss(site):
    site.start(windowSeconds=60).wait_for_steps()
    site.cluster.drop(site.hosts[1], site.hosts[0], site.hosts[2], percent=5)
    suspects = eventually(lambda: site.monitoring.query(SUSPECT), 120)
    assert [labels["node"] for labels, _ in suspects] == ["gpu-1"]

    def naming():
        return [f for f in site.why()["findings"] if "loses packets" in f["sentence"]]

    for finding in eventually(naming, 120):
        assert finding["ranks"] == [1] and "to and from gpu-1." in finding["sentence"]
    assert site.pages() == [] and failed_first(site) == ([], [])


def test_a_blocked_scrape_warns_and_hides_no_hang(site):
    site.start().wait_for_steps()
    site.cluster.drop(site.hosts[2], site.cluster.monitor)
    warning = site.alert("TrainScrapeGap", "/chat")
    assert warning["labels"]["node"] == "gpu-2"
    assert site.figure(STATUS) == STEPPING and site.pages() == []
    answer = site.why(warning)
    assert answer["verdict"].startswith("The run is stepping.") and answer["ranks"] == []
    site.order("hang", 1)
    assert_rank_1_is_stuck(site)
    assert site.pages() == [("TrainStalled", "gpu-1")] and failed_first(site) == ([], [])


def test_a_hang_before_instrument(site):
    site.order("load", 2)
    site.start(pausedStallSeconds=30, noRankSeconds=30)
    page = site.alert("TrainRanksMissing")
    assert "only 2 of 3 ranks report" in page["annotations"]["summary"]
    empty = "instance:train_ranks:none"
    assert [labels["pod"] for labels, _ in site.monitoring.query(empty)] == ["job-2"]
    answer = site.why(page)
    assert (answer["ranks"], answer["missing_ranks"]) == ([], [2])
    assert "pod job-2 on gpu-2" in answer["verdict"] and "network" not in answer["verdict"]
    assert site.pages() == [("TrainRanksMissing", None)] and failed_first(site) == ([], [])


def test_rank_0_saves_while_the_others_wait(site):
    site.start().wait_for_steps()
    order = site.order("save", 0)
    eventually(lambda: site.figure(IDLE) > 40, 120)
    answer = site.why()
    assert answer["healthy"] and "checkpoint" in answer["verdict"]
    assert site.figure(STATUS) == PAUSED
    order.unlink()
    site.wait_for_steps()
    assert site.pages() == [] and failed_first(site) == ([], [])
