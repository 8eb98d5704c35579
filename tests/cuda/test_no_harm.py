"""Errors, forks, other threads and the end of the process go as they would without us."""

import contextlib
import json
import re

import pytest
import torch
import torch.distributed as dist

import otel_train
from tests.support.cuda import Net, calls, settled, shard, train
from tests.support.models import pretended_ddp
from tests.support.run_logs import strict_rows
from tests.support.trial import break_each_hook_in_turn


def test_collectives_work_after_close(group):
    model = torch.nn.parallel.DistributedDataParallel(Net().cuda())
    with otel_train.instrument(model) as run:
        train(model, 3)
    dist.all_reduce(torch.zeros(1, device="cuda"))
    dist.barrier(device_ids=[0])
    train(model)
    assert settled(run).steps == 3


def test_we_start_no_collective(group):
    def count(instrumented):
        model, before = shard(Net().cuda()), dist.group.WORLD._get_sequence_number_for_group()
        run = instrumented and otel_train.instrument(model)
        train(model, 3)
        dist.all_reduce(torch.zeros(1, device="cuda"))
        assert not run or settled(run).steps == 3
        return dist.group.WORLD._get_sequence_number_for_group() - before

    assert count(True) == count(False) > 0


def test_other_threads_go_on_while_empty_cache_waits_for_the_device(script):
    source = """
        model, ticks = Net().cuda(), []
        def tick():
            while True:
                ticks.append(time.monotonic())
                time.sleep(0.05)
        otel_train.instrument(model)
        train(model, 4)
        torch.empty(2**26, device="cuda")
        threading.Thread(target=tick, daemon=True).start()
        gpu_work(8)
        torch.cuda.empty_cache()
        time.sleep(0.2)
        print(max(later - earlier for earlier, later in zip(ticks, ticks[1:])))
    """
    assert float(script(source).finish().out) < 4


ERROR = """
    model = Net().cuda()
    if sys.argv[1]:
        run = otel_train.instrument(model, log_dir=sys.argv[1], run_id="r")
    train(model, 4, loss=2.5)
    torch.cuda.synchronize()
    batch = ids()
    if ON_STANDIN:
        standin().standin_fail(700)
    else:
        model(batch + 1000)  # an index out of range, which is a device-side assert
        time.sleep(1)
    train(model, 1, batch)
"""


def test_a_cuda_error_goes_as_without_us_and_the_steps_before_it_are_published(script, node):
    plain, ours = script(ERROR, ""), script(ERROR, node.directory)

    def said(job):
        lines = job.finish(1).err.splitlines()
        # A kernel's threads print in any order, and the two scripts have their own paths.
        noise = re.compile(r"otel-train: run r of \w+ reports|.*Assertion|\s")
        return [re.sub(r"^\[W.*?\]", "", line) for line in lines if not noise.match(line)]

    assert said(ours) == said(plain)
    scrape = node.scrape()
    assert (scrape.states(), scrape.value("train_steps_total")) == ({0: "failed"}, 4)
    rows = strict_rows(node.directory / "r" / "rank-0.jsonl")
    assert [row["loss"] for row in rows if row["type"] == "step"] == [2.5] * 4


@pytest.mark.parametrize("when", ["open", "closed"])
def test_a_forked_child_may_collect_the_run_and_exit(script, when):
    source = """
        gc.disable()
        model = Net().cuda()
        run = otel_train.instrument(model)
        train(model, 4, loss=None)
        torch.cuda.synchronize()
        if sys.argv[1] == "closed":
            run.close()
        if (pid := os.fork()) == 0:
            del run
            gc.collect()
            os._exit(0)
        print(os.waitpid(pid, 0)[1])
    """
    # Python 3.12 warns of a fork in any process that has threads, as all that use CUDA do.
    job = script(source, when, PYTHONWARNINGS="ignore:This process").finish()
    assert (job.out, "Warning" in job.err) == ("0\n", False)


def test_no_context_is_made_before_the_script_makes_one(script):
    source = """
        otel_train.instrument(Net())
        time.sleep(2)
        assert not torch.cuda.is_initialized()
        assert not ON_STANDIN or not standin().standin_has_context(0)
    """
    script(source).finish()


@pytest.mark.standin
def test_a_rank_on_the_second_device_leaves_the_first_alone(script):
    source = """
        import json
        model = Net()
        with otel_train.instrument(model) as run:
            torch.cuda.set_device(1)
            train(model.cuda(), 3, loss=2)
            gpu_work(2)
            train(model, 1, loss=2)
            time.sleep(2.5)
        now = run.snapshot()
        contexts = [standin().standin_has_context(device) for device in (0, 1)]
        print(json.dumps([contexts, now.steps, now.loss, now.info["gpu_uuid"][-1], now.errors]))
        assert now.peak_allocated_bytes == torch.cuda.max_memory_allocated(1) > 0
    """
    *found, errors = json.loads(script(source, CUDA_VISIBLE_DEVICES="3,1").finish().out)
    assert (found, any(errors.values())) == ([[0, 1], 4, 2, "1"], False)


@pytest.mark.standin
@pytest.mark.parametrize("has_forward", [True, False], ids=["in a step", "before any forward"])
def test_reading_a_stalled_ranks_collectives_leaves_the_first_device_alone(script, has_forward):
    source = """
        from otel_train.core import criteria
        from tests.support.processes import eventually
        torch.cuda.set_device(1)
        model = Net()
        with one_rank_group():
            dist.all_reduce(tensor := torch.zeros(1, device="cuda"))
            run = otel_train.instrument(model)
            if sys.argv[1] == "True":
                train(model.cuda(), 3)
            with device_held():
                dist.all_reduce(tensor)
                # Only now, or a slow start on a busy machine would be the stall.
                criteria.STALL_SECONDS, criteria.PATIENCE = 3.0, 1
                eventually(lambda: run.snapshot().incidents["stall"])
        [stall] = run._monitor._incidents.watch.book.incidents.values()
        print(stall.evidence.collectives[0].operation, standin().standin_has_context(0))
    """
    job = script(source, has_forward, CUDA_VISIBLE_DEVICES="0,1").finish()
    assert job.out.split() == ["all_reduce", "0"]


def test_os_exit_loses_no_step_that_the_device_was_still_running(script, tmp_path):
    source = """
        otel_train.instrument(model := Net().cuda(), run_id="r", log_dir=sys.argv[1])
        train(model, 3, loss=2)
        gpu_work(0.3)
        train(model, 2, loss=3)
        os._exit(0)
    """
    script(source, tmp_path).finish()
    rows = strict_rows(tmp_path / "r" / "rank-0.jsonl")
    assert [row["loss"] for row in rows if row["type"] == "step"] == [2, 2, 2, 3, 3]
    assert rows[-1]["state"] == "finished"


def coalesced(tensor, **options):
    with dist._coalescing_manager(device=tensor.device, async_ops=options["async_op"]) as works:
        dist.all_reduce(tensor)
    return works


@pytest.mark.standin
@pytest.mark.parametrize(
    "launch",
    [
        dist.all_reduce,
        lambda tensor, **options: dist.all_gather_into_tensor(tensor.repeat(2), tensor, **options),
        lambda tensor, **options: dist.reduce_scatter_tensor(tensor, tensor.repeat(2), **options),
        coalesced,
    ],
)
@pytest.mark.parametrize("async_op", [True, False])
def test_only_a_launch_that_holds_the_stream_up_gets_timing_events(peers, launch, async_op):
    model, tensor = Net().cuda(), torch.zeros(4, device="cuda")

    def events_recorded():
        train(model, 2)
        before = calls("event_record")
        work = launch(tensor, async_op=async_op)
        count = calls("event_record") - before
        if work is not None:
            work.wait()
        return count

    plain = [events_recorded() for _ in range(2)][-1]
    with otel_train.instrument(model):
        assert (events_recorded() == plain) == async_op


def test_the_pinned_memory_is_taken_before_the_first_step(script):
    source = """
        model = Net().cuda()
        otel_train.instrument(model)
        pinned = torch.cuda.host_memory_stats()["num_host_alloc"]
        train(model, 3)
        assert torch.cuda.host_memory_stats()["num_host_alloc"] == pinned > 0
    """
    script(source).finish()


def test_an_exception_in_each_hook_in_turn(peers, caplog, monkeypatch):
    @contextlib.contextmanager
    def training():
        model = pretended_ddp(Net().cuda())
        with otel_train.instrument(model) as run:
            for _ in range(3):
                train(model)
                torch.cuda.current_stream().wait_stream(torch.cuda.Stream())
                torch.cuda.reset_peak_memory_stats()
            yield run
        assert not torch.overrides._get_current_function_mode_stack()

    break_each_hook_in_turn(caplog, monkeypatch, training)
