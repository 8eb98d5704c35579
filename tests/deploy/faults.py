"""Things that happen to a made-up run, each with every alert that it is to raise."""

from tests.support.promtool import Story

NAN = float("nan")
RANK_3 = {"rank": "3", "host": "node-1"}
POD_1 = {"node": "gpu-1", "pod": "llama-1"}


def healthy(**fields):
    return Story(**fields).wait(7)


def hang(story, phase="forward"):
    story.set(held_in="backward", busy_share=0)
    return story.set(3, held_in=phase, busy_share=1, collectives_behind=1)


def stall(place, role="cause"):
    return {"kind": "stall", "place": place, "role": role}


def wait_for_peer(story, *ranks):
    waits = stall("c10d.py:all_reduce", "effect")
    return story.set(*ranks, held_in="backward", busy_share=0, incident=waits)


def lose_peer(story, *ranks, state="failed"):
    crash = {"kind": "crash", "place": "train.py:step", "role": "effect"}
    return story.set(*ranks, state=state, incident=crash)


def unscraped(story, *hosts):
    story.unreachable = set(hosts)
    return story


def with_counters(**fields):
    return Story(**fields).set(0, 2, network_errors={"infiniband_error": 0})


def bad_link(story, minutes, ranks=(2,)):
    for minute in range(minutes):
        story.set(*ranks, network_errors={"infiniband_error": 500 * (minute + 1)}).wait(1)
    return story


def skewed(host, ahead, **fields):
    return Story(**fields).with_clock(host, ahead).wait(3)


def restarts(story, minutes, times, progress=0):
    """Each attempt resumes `progress` steps later than the last, and crashes after `minutes`."""
    for attempt in range(times):
        crash(story).wait(1).remove()
        restart(story, first_step=5000 + attempt * progress).wait(minutes - 3)
    return story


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


def missing(count):
    summary = f"no step ends, and only {count} ranks report as running. The first to go was node-1."
    return critical("TrainRanksMissing", summary, world_size="4", host="node-1")


OOM = warning("TrainOutOfMemory", "rank 3 on node-1 ran out of memory.", **RANK_3)
GAP = warning(
    "TrainScrapeGap",
    "only 2 of 4 ranks report as running. This is a gap in the monitoring, and no fault of the run."
    " node-0 cannot be scraped.",
    world_size="4",
    host="node-0",
)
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
        lambda: wander(hang(healthy()).set(incident=stall("c10d.py:all_reduce", "effect"))),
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
            "no step for 8m 0s, and no rank that reports is seen to hold the others up. "
            "Most are in train.py:step.",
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
        critical(
            "TrainStalled",
            "no step for 8m 0s, and no rank that reports is seen to hold the others up.",
        ),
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
        failed("lost", "was killed or crashed"),
    ),
    "a crash after a restart": (
        lambda: crash(restart(crash(healthy()).wait(1).remove()).wait(3)).wait(7),
        failed("failed", "failed"),
    ),
    "a lost node": (
        lambda: healthy().remove(2, 3).set(held_in="backward").wait(12),
        missing("2 of 4"),
    ),
    "a lost node whose peers fail, and then go": (
        lambda: lose_peer(healthy().remove(2, 3)).wait(2).remove().wait(10),
        missing("0 of 4"),
    ),
    "a lost node whose peers are aborted at once, as by NCCL": (
        lambda: healthy().remove(2, 3).set(state="lost").wait(2).remove().wait(10),
        missing("0 of 4"),
    ),
    "a lost node whose peers wait, and time out after the page": (
        lambda: lose_peer(wait_for_peer(healthy().remove(2, 3)).wait(10)).wait(2).remove().wait(9),
        missing("0 of 4"),
    ),
    "a lost node, on whose peers' host the launcher stops a rank": (
        lambda: lose_peer(healthy().remove(2, 3), 0).set(1, state="stopped").wait(8),
        missing("0 of 4"),
    ),
    "a lost node whose peers' clock is an hour ahead": (
        lambda: lose_peer(skewed("node-0", 3600).remove(2, 3)).wait(2).remove().wait(7),
        missing("0 of 4"),
    ),
    "a node whose ranks never start": (
        lambda: wait_for_peer(Story(has_layout=False).remove(2, 3)).set(held_in="startup").wait(33),
        critical(
            "TrainRanksMissing",
            "no step ends, and only 2 of 4 ranks report as running.",
            world_size="4",
        ),
    ),
    "an eviction that the others fail of": (
        lambda: (
            lose_peer(healthy().set(2, state="stopped").wait(1 / 6), 0, 1)
            .set(3, state="stopped")
            .wait(2)
            .remove()
            .wait(7)
        ),
        critical(
            "TrainRankFailed",
            "rank 2 on node-1 was stopped, the others then failed, and the run has not restarted.",
            state="stopped",
            rank="2",
            host="node-1",
        ),
    ),
    "an eviction that the others wait through": (
        lambda: wait_for_peer(healthy().set(2, 3, state="stopped"), 0, 1).wait(8),
        missing("2 of 4"),
    ),
    "a crash that is published after its peers have failed of it": (
        lambda: lose_peer(healthy(), 0, 1, 2).wait(1 / 6).set(3, state="failed").wait(8),
        failed("failed", "failed"),
    ),
    "a partition, in which every rank loses a peer": (
        lambda: lose_peer(healthy(), 0, 2).set(1, 3, state="stopped").wait(2).remove().wait(9),
        critical(
            "TrainRankFailed",
            "ranks failed on losing touch with a peer, and the run has not restarted.",
            state="unknown",
        ),
    ),
    "a partition, in which a rank that waits is behind": (
        lambda: wait_for_peer(healthy()).set(3, collectives_behind=1).wait(8),
        critical("TrainStalled", None, place="c10d.py:all_reduce"),
    ),
    "a bad link, for which all ranks wait": (
        lambda: bad_link(wait_for_peer(with_counters().wait(7)), 1).wait(12),
        critical(
            "TrainStalled",
            "no step for 13m 0s, and no rank that reports is seen to hold the others up. Most are "
            "in c10d.py:all_reduce. The network errors point to node-1.",
            place="c10d.py:all_reduce",
            host="node-1",
        ),
    ),
    "a bad switch, whose hosts are scraped one after the other": (
        lambda: bad_link(wait_for_peer(with_counters().wait(7)), 1, (0, 2)).wait(7),
        critical("TrainStalled", None, place="c10d.py:all_reduce"),
    ),
    "a bad link, of which all ranks fail": (
        lambda: lose_peer(bad_link(with_counters().wait(7), 1)).wait(2).remove().wait(9),
        critical("TrainRankFailed", None, state="unknown", host="node-1"),
    ),
    "a bad link that slows the run": (
        lambda: bad_link(with_counters().wait(20).set(step_seconds=4), 13),
        warning(
            "TrainThroughputDrop",
            "throughput is 50% below its usual value. The network errors point to node-1.",
            host="node-1",
        ),
    ),
    "a hang whose waiting ranks time out after the page": (
        lambda: (
            lose_peer(wait_for_peer(hang(healthy()), 0, 1, 2).wait(10), 0, 1, 2)
            .set(3, state="stopped")
            .wait(2)
            .remove()
            .wait(7)
        ),
        STUCK,
        critical("TrainRankFailed", None, state="stuck", **RANK_3),
    ),
    "a hang that is ended before it has paged": (
        lambda: (
            lose_peer(hang(healthy()).set(3, incident=stall("data.py:read")).wait(1.5), 0, 1, 2)
            .set(3, state="stopped", incident=None)
            .wait(2)
            .remove()
            .wait(7)
        ),
        critical(
            "TrainRankFailed",
            "rank 3 on node-1 was stuck in data.py:read, the others then failed, and the run has "
            "not restarted.",
            state="stuck",
            place="data.py:read",
            **RANK_3,
        ),
    ),
    "a hang whose culprit then cannot be scraped": (
        lambda: unscraped(hang(healthy()).wait(7), "node-1").wait(4),
        STUCK,
    ),
    "a node that cannot be scraped": (
        lambda: unscraped(healthy(), "node-0").wait(20),
        GAP,
    ),
    "a hang beside a node that cannot be scraped": (
        lambda: hang(unscraped(healthy(), "node-0").wait(7)).wait(8),
        GAP,
        STUCK,
    ),
    "a hang that only the rank's own stall shows, beside a node that cannot be scraped": (
        lambda: (
            wait_for_peer(unscraped(healthy(in_graphs=True), "node-0").wait(7))
            .set(3, incident=stall("data.py:read"))
            .wait(8)
        ),
        GAP,
        critical("TrainStalled", None, place="data.py:read", **RANK_3),
    ),
    "a lost node, and a rank that cannot tell that it waits for it": (
        lambda: wait_for_peer(healthy().remove(2, 3)).set(0, incident=stall("a.py:b")).wait(8),
        missing("2 of 4"),
    ),
    "a hang on a node that cannot be scraped": (
        lambda: (
            wait_for_peer(unscraped(healthy(), "node-0").wait(7))
            .set(3, collectives_behind=1, incident=None)
            .wait(8)
        ),
        GAP,
        critical("TrainStalled", None, place="c10d.py:all_reduce"),
    ),
    "a crash beside a node that cannot be scraped": (
        lambda: crash(unscraped(healthy(), "node-0").wait(7), "lost").wait(2).remove().wait(6),
        GAP,
        failed("lost", "was killed or crashed"),
    ),
    "a hang beside a clock that is an hour ahead": (
        lambda: hang(skewed("node-0", 3600)).wait(8),
        critical("TrainStalled", "no step for 8m 0s, and rank 3 on node-1 is stuck.", **RANK_3),
    ),
    "a crash beside a clock that is an hour ahead": (
        lambda: crash(skewed("node-0", 3600)).wait(2).remove().wait(6),
        failed("failed", "failed"),
    ),
    "restarts that never pass one step": (
        lambda: restarts(Story().wait(1), 16, 6),
        critical("TrainNoProgress", "it keeps restarting, and has not got past step 5395."),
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
    "a host's memory that runs out, and then another's sooner": (
        lambda: (
            healthy()
            .set(2, resource_seconds_left={"memory": 3600, "open_files": 9000})
            .wait(3)
            .set(0, resource_seconds_left={"shared_memory": 3000})
            .wait(3)
        ),
        warning(
            "TrainHostRunningOut",
            "memory will run out in 1h 0m 0s on node-1.",
            resource="memory",
            host="node-1",
        ),
    ),
    "a rank that runs out of open files": (
        lambda: healthy().set(3, resource_seconds_left={"open_files": 600}).wait(4),
        warning(
            "TrainHostRunningOut",
            "open_files will run out in 10m 0s on node-1, in rank 3.",
            resource="open_files",
            **RANK_3,
        ),
    ),
    "a disk with no room for the next checkpoint": (
        lambda: healthy().set(0, checkpoint_room=0).wait(4),
        warning(
            "TrainHostRunningOut",
            "checkpoint_disk has no room left on node-0.",
            resource="checkpoint_disk",
            host="node-0",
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
    "clocks that are an hour behind": lambda: (
        Story(saved_at=1.0).with_clock("node-0", -3600).with_clock("node-1", -3600).wait(20)
    ),
    "a restart onto a host whose clock is behind": lambda: restart(
        crash(skewed("spare-0", -600).with_clock("spare-1", -600)).wait(1).remove(), hosts="spare"
    ).wait(15),
    "restarts that each get further": lambda: restarts(Story().wait(1), 16, 6, progress=100),
    "one restart, at the second try, that repeats over an hour of steps": lambda: restarts(
        Story(first_step=9000).wait(3), 4, 2
    ).wait(75),
    "a node that cannot be scraped during a long checkpoint": lambda: unscraped(
        healthy().set(held_in="checkpoint").wait(1), "node-1"
    ).wait(20),
    "a few failed scrapes": lambda: unreachable(healthy(), 3).wait(12),
    "a replica that is a measurement ahead, and memory that grows slowly": lambda: (
        healthy(layers_step=10, memory_seconds_left=22_000).set(3, layers_step=20, checksum=1)
    ).wait(4),
    "memory that will last until the target step": lambda: healthy(
        first_step=99_000, memory_seconds_left=3600, resource_seconds_left={"memory": 3600}
    ),
    "a disk that fills slowly, a bug in the loop and a divergence": lambda: (
        healthy(checkpoint_room=1, resource_seconds_left={"checkpoint_disk": 22_000})
        .set(incidents={"bug": 1, "diverged": 1})
        .wait(4)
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
