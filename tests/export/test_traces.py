import json
import math
import time
from collections import defaultdict
from fractions import Fraction
from itertools import pairwise

import pytest
import torch

import otel_train
from otel_train.core.faults import Faults
from otel_train.core.records import Snapshot, StepRecord
from otel_train.core.settings import Signals, read_settings
from otel_train.export import outbox
from otel_train.export.traces import Attempt, StepSampler, is_sampled, trace_id
from tests.support.collectors import COLLECTORS, Reply, attributes, http_collector, spans_in
from tests.support.models import Gpt, train
from tests.support.processes import eventually

RANK = Snapshot({"run_id": "toy", "rank": "0"})


@pytest.fixture
def trace_to(node, monkeypatch):
    def trace_to(url, share=1):
        monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
        monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", str(share))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return trace_to


def steps_in(received, count):
    """Each `step` span with its children, once there are that many."""
    eventually(lambda: sum(span.name == "step" for span in spans_in(received)) >= count, 60)
    spans = sorted(spans_in(received), key=lambda span: span.start_time_unix_nano)
    return [
        (root, [s for s in spans if s.parent_span_id == root.span_id])
        for root in spans
        if not root.parent_span_id
    ]


def test_ranks_share_a_steps_trace_whose_children_lie_where_the_script_saw_them(node, trace_to):
    source = """
        import json
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        seen = {}
        with otel_train.instrument(model, run_id="job", labels={"team": "speech"}) as run:
            for step in range(1, 21):
                for _ in range(2):
                    with run.phase("data"):
                        time.sleep(0.02)
                        at = time.time()
                        time.sleep(0.02)
                    (loss := model(torch.zeros(2, 4, dtype=torch.long)).mean()).backward()
                    seen.setdefault(step, []).append((at, loss.item()))
                optimizer.step()
                optimizer.zero_grad()
        assert not {"opentelemetry.sdk", "opentelemetry.trace"} & set(sys.modules)
        open(f"{os.environ['RANK']}.json", "w").write(json.dumps(seen))
    """
    with http_collector() as (url, received):
        trace_to(url, share=0.25)
        job = node.torchrun(2, node.write(source), cwd=node.directory).finish()
        steps = steps_in(received, 10)
    assert "/metrics and OTLP (traces)" in job.err
    traces = defaultdict(list)
    for root, children in steps:
        own = attributes(root)
        rank, step = own["rank"], own["train.global_step"]
        traces[root.trace_id].append((step, rank))
        seen = json.loads((node.directory / f"{rank}.json").read_text())[str(step)]
        assert (own["run_id"], own["team"], own["train.tokens"]) == ("job", "speech", 16)
        assert own["train.loss"] == pytest.approx(2 * seen[0][1])
        assert {child.trace_id for child in children} == {root.trace_id}
        edges = [(c.start_time_unix_nano, c.end_time_unix_nano) for c in children]
        assert (edges[0][0], edges[-1][1]) == (root.start_time_unix_nano, root.end_time_unix_nano)
        assert all(earlier[1] == later[0] for earlier, later in pairwise(edges))
        names = [child.name for child in children if child.name != "other"]
        if step > 1:
            assert names == ["data", "forward", "backward"] * 2 + ["optimizer"]
            waits = [edge for edge, c in zip(edges, children, strict=True) if c.name == "data"]
            assert all(a < at * 1e9 < b for (a, b), (at, _) in zip(waits, seen, strict=True))
    chosen = sorted(sorted(ranks) for ranks in traces.values())
    assert [[((s - 1) // 4, rank) for s, rank in ranks] for ranks in chosen] == [
        [(block, "0"), (block, "1")] for block in range(5)
    ]
    assert len({span.span_id for span in spans_in(received)}) == len(spans_in(received))


def test_traces_need_no_metrics_and_take_their_own_protocol(node, trace_to, monkeypatch):
    with COLLECTORS["grpc"]() as (url, received):
        trace_to(url)
        monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
        model = torch.nn.Linear(1, 1)
        with otel_train.instrument(model) as run:
            for passes in (1, 100, 400):
                for _ in range(passes):
                    model(torch.ones(1)).sum().backward()
                run.record(loss=math.nan)
                run.step()
        first, *long = steps_in(received, 3)
    assert [child.name for child in first[1]] == ["startup"]
    for root, children in long:
        assert [child.name for child in children] == ["forward", "backward", "other"]
        assert all(attributes(child)["train.phase.summed"] for child in children)
        assert math.isnan(attributes(root)["train.loss"])
    with pytest.raises(OSError, match="refused"):
        node.scrape()


def test_a_collector_that_refuses_costs_a_warning_and_no_scrape(node, trace_to, caplog):
    with http_collector(answer=lambda _: Reply(400)) as (url, _):
        trace_to(url)
        run = otel_train.instrument(model := Gpt())
        train(model, 2)
        eventually(lambda: run.snapshot().errors["export"])
    assert "an OTLP push failed" in caplog.text and node.scrape().states() == {0: "running"}


@pytest.mark.parametrize(("share", "count"), [("0", 0), ("0.001", 20), ("0.3", 6000), ("1", 20000)])
def test_the_share_of_steps_is_exact_and_keeps_no_period(share, count):
    chosen = [step for step in range(1, 20_001) if is_sampled("toy", step, Fraction(share))]
    assert len(chosen) == count
    assert not count or len({step % 1000 for step in chosen}) > 15


def test_a_trace_id_follows_from_the_run_the_try_and_the_step():
    first = Attempt("launch", 1, "rank 0's")
    keys = [("a", 0, first, 11), ("b", 0, first, 11), ("a", 1, first, 11), ("a", 0, first, 12)]
    keys += [("a", 11, first, 1), ("a", 0, Attempt("later", 1), 11)]
    keys += [("a", 0, Attempt("launch", 6), 11)]
    assert len({trace_id(*key) for key in keys}) == 7
    assert trace_id("a", None, Attempt("launch", 1, "rank 1's"), 11) == trace_id(*keys[0])
    # A rank that dies in its first step never learns that it was the first.
    assert trace_id("a", 0, Attempt("launch"), 1) == trace_id("a", 0, first, 1)


def test_a_step_with_an_incident_is_sent_once_whether_that_is_found_before_or_after_its_end():
    sampler = StepSampler(0)
    for step in range(1, 10):
        sampler.add(StepRecord(step, step, time.perf_counter()))
    taken = [sampler.take(RANK, steps) for steps in ({7}, {3, 7}, {3, 10})]
    sampler.add(StepRecord(10, 10, time.perf_counter()))
    taken.append(sampler.take(RANK, ()))
    assert [[step["global_step"] for step in steps] for steps in taken] == [[7], [3], [], [10]]


def test_the_oldest_batches_go_when_nothing_takes_them(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(outbox, "MAX_FILES", 3)
    box = outbox.Outbox(tmp_path, "rank-1", Signals(trace_share=1), Faults())
    box.open()
    for step in range(1, 6):
        box.add(StepRecord(step, step, 0))
        box.publish(RANK, ())
    batches = [json.loads(path.read_text()) for path in sorted(tmp_path.rglob("*.steps"))]
    assert [batch["steps"][0]["global_step"] for batch in batches] == [3, 4, 5]
    assert "the oldest are dropped" in caplog.text


@pytest.mark.parametrize(
    ("exporter", "share", "expected", "is_warned_of"),
    [
        ("OTLP", "", 0.001, False),
        ("console, otlp", "0", 0, False),
        ("otlp", "2", 0.001, True),
        ("otlp", "nan", 0.001, True),
        ("zipkin", "endpoint=elsewhere", None, False),
    ],
)
def test_the_variables(monkeypatch, caplog, exporter, share, expected, is_warned_of):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", exporter)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", share)
    assert read_settings().signals.trace_share == expected
    assert ("must be a number from 0 to 1" in caplog.text) == is_warned_of
