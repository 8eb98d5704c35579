"""The detectors' rules, on made-up steps and a made-up clock."""

import math
import random

import pytest

from otel_train.core.evidence import Oom
from otel_train.core.incidents import Incident
from otel_train.core.memory import OomRecord
from otel_train.core.records import Facts, MemoryRecord, Placement, Progress, Snapshot, StepRecord
from otel_train.incidents.book import IncidentBook
from otel_train.incidents.detector import EvidenceSources, Moment
from otel_train.incidents.detectors.loss import Losses
from otel_train.incidents.detectors.oom import OutOfMemory
from otel_train.incidents.detectors.slow_step import SlowSteps
from otel_train.incidents.detectors.stall import Stalls

FACTS = Facts(Placement("h"), "Model", "2")
LABELS = {"run_id": "r", "rank": "0"}


class Bench:
    def __init__(self, detector, peers=()):
        self.book, self.now, self.step = IncidentBook(), 0.0, 0
        sources = EvidenceSources(int, lambda *_: [], list, lambda _: [], list, lambda: peers)
        self.detector = detector(self.book, sources)

    def check(self, steps=(), records=(), progress=None, **snapshot):
        snapshot = Snapshot(LABELS, global_step=self.step, **snapshot)
        progress = progress or Progress("other", {}, 0.0, 0.0)
        self.detector.check(
            Moment(self.now, 1e9 + self.now, snapshot, progress, FACTS, steps, records)
        )

    def train(self, seconds=1.0, phase="forward", waited=0.0, records=(), **figures):
        self.now, self.step = self.now + seconds, self.step + 1
        step = StepRecord(
            self.step, self.step, self.now, seconds, {phase: seconds}, seconds - waited
        )
        self.check([step._replace(**figures)], records)
        return self

    def hang(self, seconds, phase="other", advancing=False, is_waiting=False, **snapshot):
        began = self.now
        for idle in range(1, seconds + 1):
            self.now = began + idle
            last_event_at = self.now if advancing else began
            progress = Progress(
                phase, {}, idle, 0, last_event_at=last_event_at, is_waiting=is_waiting
            )
            self.check(progress=progress, phase=phase, **snapshot)
        return self

    @property
    def found(self):
        return list(self.book.incidents.values())


@pytest.mark.parametrize(
    ("limit", "options"),
    [
        (10, {"max_step_seconds": 1}),
        (24, {"max_step_seconds": 8}),
        (100, {"phase": "startup"}),
        (100, {"phase": "eval", "max_step_seconds": 1}),
        (240, {"phase": "checkpoint", "max_step_seconds": 8}),
    ],
)
def test_a_stall_begins_at_its_limit_and_ends_with_the_next_step(limit, options):
    assert Bench(Stalls).train().hang(limit - 1, **options).found == []
    assert len(Bench(Stalls).train().hang(limit, **options).found) == 1
    bench = Bench(Stalls).train().hang(3 * limit, **options)
    [stall] = bench.found
    assert (stall.global_step, stall.began_at, stall.ended_at) == (1, 1e9 + 1, None)
    assert bench.train().found[0].ended_at == 1e9 + 3 * limit + 2


@pytest.mark.parametrize(("ended_at", "is_open"), [(1.1, True), (20.5, False)])
def test_a_step_that_only_the_host_had_ended_does_not_end_a_failed_ranks_stall(ended_at, is_open):
    bench = Bench(Stalls).train().hang(20, max_step_seconds=1)
    bench.check([StepRecord(2, 2, ended_at)], state="failed")
    assert bench.found[0].is_open_stall == is_open


@pytest.mark.parametrize(("seconds", "is_renewed"), [(4, False), (6, True)])
@pytest.mark.parametrize(
    ("sign", "field", "value"),
    [
        ("device_is_silent", "device_is_silent", True),
        ("is_waiting", "waits_for_ranks", True),
        ("device_is_behind", "behind", "device"),
    ],
)
def test_a_stall_follows_a_change_on_the_device_that_lasts(sign, field, value, seconds, is_renewed):
    bench = Bench(Stalls).train().hang(20)
    for idle in range(21, 21 + seconds):
        bench.now += 1
        bench.check(progress=Progress("other", {}, idle, 0, **{sign: True}))
    [stall] = bench.found
    assert (getattr(stall.evidence, field) == value) == is_renewed


def test_a_rank_that_has_trained_on_beyond_its_target_can_stall():
    assert Bench(Stalls).train().train().hang(10, target_steps=1, max_step_seconds=1).found


@pytest.mark.parametrize(
    "options",
    [
        {"target_steps": 1},
        {"phase": "idle"},
        {"phase": "eval", "advancing": True},
        {"state": "finished"},
    ],
)
def test_no_stall_where_no_step_is_due(options):
    assert Bench(Stalls).train().hang(500, **options).found == []


def test_the_second_step_may_take_three_times_as_long_as_the_first():
    assert Bench(Stalls).train(30, "startup", step_seconds=None).hang(89).found == []
    assert Bench(Stalls).train(30, "startup", step_seconds=None).hang(90).found


@pytest.mark.parametrize(("phase", "stalls"), [("checkpoint", 0), ("other", 1)])
def test_waiting_for_a_neighbour_that_saves_is_no_stall(phase, stalls):
    peer = Snapshot({"run_id": "r", "rank": "1"}, phase=phase)
    assert len(Bench(Stalls, [peer]).train().hang(60, is_waiting=True).found) == stalls


def after(detector, steps, **figures):
    bench = Bench(detector)
    for _ in range(steps):
        bench.train(**figures)
    return bench


@pytest.mark.parametrize(
    ("usual", "slow", "is_slow"),
    [(0.01, 0.5, False), (0.01, 0.52, True), (1, 2.9, False), (1, 3.1, True)],
)
def test_a_slow_step_takes_three_times_the_median_and_half_a_second_more(usual, slow, is_slow):
    bench = after(SlowSteps, 30, seconds=usual).train(slow, "data")
    assert [(i.global_step, i.evidence.phase) for i in bench.found] == [(31, "data")] * is_slow


@pytest.mark.parametrize(
    ("factor", "steps", "found"), [(7, 200, 1), (1.6, 400, 1), (1.4, 400, 0), (2, 15, 0)]
)
def test_a_rise_by_half_that_stays_is_given_from_its_first_step(factor, steps, found):
    bench, noise = Bench(SlowSteps), random.Random(0)
    for seconds in [0.02] * 100 + [0.02 * factor] * steps + [0.02] * 100:
        bench.train(seconds * noise.uniform(0.98, 1.02))
    assert [(i.global_step, i.evidence.is_lasting) for i in bench.found] == [(101, True)] * found


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"waited": 4}, "the rank waited for other ranks."),
        ({"tokens": 500}, "it had 5.0 times the usual tokens."),
        ({"records": [MemoryRecord(34, alloc_retries=2)]}, "the allocator had to empty its cache"),
        ({}, "the time went to the forward pass."),
    ],
)
def test_a_slow_step_has_its_cause(figures, words):
    bench = after(SlowSteps, 29, tokens=100).train(records=[MemoryRecord(29.5, alloc_retries=0)])
    bench.train(5, **{"tokens": 100, **figures}).train(tokens=100).train(tokens=100)
    assert bench.found[0].summary.startswith(f"Step 31 took 5.0 s instead of 1.0 s: {words}")


@pytest.mark.parametrize("factor", [2, 5])
@pytest.mark.parametrize("change", [{"tokens": 500}, {"batch_shape": (1, 100)}])
def test_a_planned_change_of_batch_or_length_is_no_slow_step(change, factor):
    usual = {"tokens": 100, "batch_shape": (4, 25)}
    bench = after(SlowSteps, 30, **usual)
    for _ in range(60):
        bench.train(factor, **usual | change)
    assert bench.found == []
    assert [i.global_step for i in bench.train(20, **usual | change).found] == [91]


@pytest.mark.parametrize(
    ("phase", "outside", "cause", "waited"),
    [
        ("other", 0.1, "waiting", 4),
        ("other", 4.1, "code", 0),
        ("data", 4.1, "code", 0),
        ("backward", 0.1, "code", None),  # the replay, in which work and waiting look alike
    ],
)
def test_beside_a_cuda_graph_a_wait_is_told_from_work(phase, outside, cause, waited):
    def step(seconds, outside):
        phases = {"backward": 0.9, "other": 0.1, "data": 0.0}
        phases[phase] += seconds - 1
        busy = {"busy_seconds": None, "busy_outside_graphs_seconds": outside}
        return {"seconds": seconds, "phase_seconds": phases, **busy}

    [incident] = after(SlowSteps, 30, **step(1, 0.1)).train(**step(5, outside)).found
    assert (incident.evidence.cause, incident.evidence.wait_growth_seconds) == (cause, waited)


@pytest.mark.parametrize(
    ("usual", "slow", "words"),
    [
        ((0, 0.3, 0.6, 0.1), (0, 1.2, 2.4, 0.4), "is spread over several phases."),
        ((0, 0.3, 0.6, 0.1), (1.2, 1.3, 1.6, 1.1), "is spread over several phases."),
        ((0, 0.3, 0.6, 0.1), (0, 0.3, 3.6, 0.1), "went to the backward pass."),
        ((0, 0.3, 0.6, 0.1), (3, 0.6, 1.2, 0.2), "went to data loading."),
        ((0, 0.98, 0.01, 0.01), (0, 4, 0.05, 0.05), "went to the forward pass."),
    ],
)
def test_no_phase_is_blamed_when_the_others_slowed_down_too(usual, slow, words):
    def step(times):
        phases = dict(zip(("data", "forward", "backward", "optimizer"), times, strict=True))
        return {"seconds": sum(times), "phase_seconds": phases}

    [incident] = after(SlowSteps, 30, **step(usual)).train(**step(slow)).train().train().found
    assert incident.summary.endswith(words)


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_no_spike_and_a_leap_is(seed):
    bench, noise = Bench(Losses), random.Random(seed)
    for step in range(1, 3001):
        loss = 2 + 9 / step**0.3 + noise.gauss(0, 0.2) + 6 * (step in (700, 701))
        bench.train(loss=loss, grad_norm=noise.lognormvariate(0, 0.3) * (50 if step == 2000 else 1))
    assert [(i.global_step, i.evidence.figure, i.count) for i in bench.found] == [
        (700, "loss", 1),
        (2000, "grad_norm", 1),
    ]


def test_a_stretch_of_nans_is_one_incident_and_a_skipped_steps_norm_is_none():
    bench = after(Losses, 20, loss=2.0, grad_norm=1.0)
    bench.train(loss=2.0, grad_norm=math.inf, skipped=True)
    assert bench.found == []
    for _ in range(500):
        bench.train(loss=math.nan)
    [nan] = bench.found
    assert (nan.kind, nan.global_step, nan.count, nan.ended_at) == ("nonfinite", 22, 1, None)
    stored = nan.evidence.to_json()
    assert (stored["loss"], stored["grad_norms_before"][-1]) == ("NaN", "Infinity")
    assert bench.train(loss=2.0).found[0].ended_at == 1e9 + 522


def test_a_norm_that_is_not_finite_opens_an_incident_on_a_rank_that_has_no_loss():
    bench = after(Losses, 5, grad_norm=1.0).train(grad_norm=math.nan).train()
    [nan] = bench.found
    assert (nan.summary, nan.ended_at) == ("The gradient norm became NaN at step 6.", None)
    assert bench.train(grad_norm=1.0).found[0].ended_at == 1e9 + 8


@pytest.mark.parametrize(
    ("before", "figures", "suspect"),
    [
        ([2, 2, 2, 2], {}, None),
        ([2, 3, 5, 6], {}, "climbing"),
        ([2, *[1e-8] * 5, 1e-6, 1e-4, 1e-3], {}, None),
        ([2, 2], {"dtype": "float16"}, "float16_unscaled"),
        ([2, 2], {"dtype": "float16", "loss_scale": 1024.0}, "float16"),
        ([2, 2], {"dtype": "float16", "loss_scale": 0.25}, "loss_scale"),
        ([2, 2], {"dtype": "bfloat16"}, None),
    ],
)
def test_a_nan_has_a_suspect_only_where_the_figures_show_one(before, figures, suspect):
    bench = Bench(Losses)
    for loss in (*before, math.nan):
        bench.train(loss=float(loss), **figures)
    assert bench.found[0].evidence.suspect == suspect


def test_a_trainer_that_skips_every_step_with_no_known_scale_is_reported_until_it_updates():
    bench = after(Losses, 63, loss=2.0, skipped=True)
    assert bench.found == []
    [skips] = bench.train(loss=2.0, skipped=True).found
    assert (skips.global_step, skips.evidence.figure, skips.ended_at) == (1, "loss_scale", None)
    assert bench.train(loss=2.0).found[0].evidence.bad_steps == 64


def divergences(losses, bench=None, **figures):
    bench = bench or Bench(Losses)
    for loss in losses:
        bench.train(loss=float(loss), **figures)
    return [incident for incident in bench.found if incident.kind == "diverged"]


@pytest.mark.accuses("diverged")
def test_a_divergence_ends_with_a_recovery_and_is_counted_once():
    bench, rise = Bench(Losses), [8, 20] + [40] * 30
    [first] = divergences([2] * 30 + rise, bench)
    assert (first.global_step, first.evidence.level, first.ended_at) == (31, 40, None)
    assert divergences([1.5] * 20, bench)[0].ended_at is not None
    [second] = divergences(rise, bench)
    assert (second.global_step, second.ended_at, bench.book.counts["diverged"]) == (83, None, 1)


@pytest.mark.parametrize(
    "losses",
    [
        [3, 72, 33, 3, 138, 7, 113, 188, 3, 3, 115, 64, 33, 6, 11] + [10, 4, 12] * 35,
        [2, 7, 17, 39, 78, 82, 198, 120, 138, 87, 86, 115, 139, 64, 126] + [80, 100] * 20,
        [5, 48, 51, 48, 130, 45] + [50, 60, 55] * 20,
    ],
    ids=["outliers", "a target that grows", "one easy batch"],
)
def test_a_rise_in_the_first_steps_that_no_update_has_caused_is_no_divergence(losses):
    assert divergences(losses, samples=32) == []


def test_a_second_fit_is_measured_from_its_own_start():
    bench = after(Losses, 30, loss=2.0).train(phase="idle", loss=20.0)
    assert divergences([30] + [45] * 40, bench) == []


@pytest.mark.accuses("diverged")
def test_a_loss_that_has_been_negative_diverges_only_by_running_away():
    bench = after(Losses, 30, loss=-2.0)
    assert divergences([8, 20] + [40] * 30, bench) == []
    assert len(divergences([1e6] * 5, bench)) == 1


@pytest.mark.parametrize(("rows", "tokens"), [(1, None), (1, 200), (32, None)])
def test_a_first_loss_that_is_low_by_chance_is_no_divergence(rows, tokens):
    for seed in range(100):
        noise = random.Random(seed)
        if tokens:
            losses = [noise.lognormvariate(0.5, 0.6) for _ in range(40)]
        else:
            losses = [sum(noise.gauss(0, 9) ** 2 for _ in range(rows)) / rows for _ in range(40)]
        assert divergences(losses, samples=rows, tokens=tokens) == []


def test_an_oom_that_the_run_outlives_was_caught():
    bench = Bench(OutOfMemory).train()
    bench.check(records=[OomRecord(bench.now, 1, None, Oom(memory="host"))])
    assert bench.found == []
    [oom] = bench.hang(6).found
    assert (oom.kind, oom.global_step, oom.is_fatal) == ("oom", 1, False)


def test_repeats_are_merged_and_rewritten_seldom():
    book, written = IncidentBook(), []
    for step in range(100):
        book.add(Incident("slow_step", step, "slow", float(step), cause="gc"))
        written += book.take_unwritten(step, final=step == 99)
    [kept] = book.incidents.values()
    assert (kept.count, kept.global_step, kept.steps[-1], book.counts["slow_step"]) == (
        100,
        0,
        99,
        100,
    )
    assert [incident.count for incident in written] == [*range(1, 92, 10), 100]


def test_a_hundred_are_kept_with_the_first_and_the_rare():
    book = IncidentBook()
    book.add(Incident("nonfinite", 0, "nan", 0.0))
    for step in range(1, 500):
        book.add(Incident("slow_step", step, "slow", float(step), cause=str(step)))
    assert [i.global_step for i in book.incidents.values()] == [0, 1, *range(402, 500)]
