import sys
from collections import defaultdict

import pytest

from tests.support.collectors import attributes, http_collector, spans_in
from tests.support.ports import free_port
from tests.support.processes import eventually


def test_a_torchrun_restart_keeps_the_run_id_and_leaves_no_duplicate_series(node):
    source = """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        rank = int(os.environ["RANK"])
        store = f"file://{sys.argv[1]}/store-{attempt}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
        run = otel_train.instrument(model)
        train(3 if attempt else 5)
        print(run.snapshot().labels["run_id"] + "\\n", end="", flush=True)
        torch.distributed.barrier()
        if not attempt:
            1 / 0 if rank else time.sleep(60)
        del model
        torch.distributed.destroy_process_group()
    """
    job = node.torchrun(2, "--max-restarts=1", node.write(source), node.directory).finish()
    assert (len(job.out.split()), len(set(job.out.split()))) == (4, 1)
    scrape = node.scrape()
    assert scrape.by_rank("train_run_restarts") == {0: 1, 1: 1}
    assert scrape.by_rank("train_steps_total") == {0: 3, 1: 3}
    assert scrape.states() == {0: "finished", 1: "finished"}


def test_when_one_agent_alone_counts_a_restart_each_try_of_a_step_is_still_one_trace(node):
    source = """
        from pathlib import Path
        rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
        is_again = (folder / "failed").exists()
        with otel_train.instrument(model, run_id="job", start_step=2 * is_again) as run:
            train(1 if is_again else 3)
            counts = os.environ["TORCHELASTIC_RESTART_COUNT"], run.snapshot().restarts
        if is_again:
            print(*counts)
        elif rank == 0:
            (folder / "stepped").touch()
            time.sleep(100)
        else:
            for _ in range(1000):
                time.sleep(0 if (folder / "stepped").exists() else 0.1)
            (folder / "failed").touch()
            sys.exit(1)
    """
    options = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    options += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", node.write(source), node.directory]

    def step_3():
        steps = [span for span in spans_in(received) if span.name == "step"]
        return [span for span in steps if attributes(span)["train.global_step"] == 3]

    with http_collector() as (url, received):
        variables = {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_TRACES_SAMPLER_ARG": 1}
        variables |= {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "no_proxy": "127.0.0.1"}
        agents = [
            node.launcher("-m", "torch.distributed.run", *options, **variables) for _ in range(2)
        ]
        assert sorted(agent.finish().out for agent in agents) == ["0 None\n", "1 None\n"]
        eventually(lambda: len(step_3()) == 4)
    traces = defaultdict(set)
    for span in step_3():
        traces[span.trace_id].add(attributes(span)["rank"])
    assert list(traces.values()) == [{"0", "1"}] * 2
    assert "each node keeps one of its own" in agents[0].err


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_worker_behind_a_shell_finds_the_rendezvous_on_its_agents_command_line(node):
    script = node.write(
        "from otel_train.core import torchrun; print(torchrun.rendezvous())", prelude=""
    )
    port = free_port()
    options = [
        "--rdzv-backend=c10d",
        "--local-addr=127.0.0.1",
        "--rdzv_endpoint",
        f"127.0.0.1:{port}",
    ]
    options += ["--no-python", "sh", "-c", f"{sys.executable} {script}; true"]
    agent = node.python("-m", "torch.distributed.run", *options, PET_RDZV_ENDPOINT="127.0.0.1:1")
    assert agent.finish().out == f"('127.0.0.1', {port})\n"
