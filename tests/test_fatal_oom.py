"""An OOM on the simulated device, under torchrun, as a real Prometheus sees it."""

import pytest

from tests.support.processes import eventually

JOB = """
    import pytest
    from tests.support.simulated import SimulatedDevice
    device = SimulatedDevice().install(pytest.MonkeyPatch())
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    otel_train.instrument(model)
    def run_out(*_):
        device.ooms += 1
        raise torch.OutOfMemoryError("CUDA out of memory")
    train(int(sys.argv[1]))
    torch.distributed.barrier()
    if os.environ["RANK"] == "1":
        for _ in range(int(sys.argv[2])):
            try:
                run_out()
            except torch.OutOfMemoryError:
                pass
        model.module[1].register_forward_hook(run_out)
    train(1)
"""


@pytest.mark.parametrize(
    ("steps", "caught"), [(3, 1), (0, 0)], ids=["after a caught one", "first forward"]
)
def test_each_oom_is_counted_once_and_the_rank_turns_failed(node, steps, caught):
    query = node.prometheus()
    node.torchrun(2, node.write(JOB), steps, caught).finish(1)
    eventually(lambda: query('train_run_state{state="failed",rank="1"}') == {"1": 1})
    eventually(lambda: query('train_device_ooms_total{rank="1"}') == {"1": caught + 1}, 10)
    assert query('max_over_time(train_device_ooms_total{rank="1"}[5m])') == {"1": caught + 1}
    assert query('sum(train_device_ooms_total{rank="0"}) or vector(0)') == {None: 0}


def test_a_failure_shows_while_another_thread_holds_up_the_exit(node):
    rank = node.script("""
        import threading
        otel_train.instrument(model)
        threading.Thread(target=time.sleep, args=(300,)).start()
        raise torch.OutOfMemoryError
    """)
    scrape = node.scrape_when(lambda scrape: scrape.states() == {0: "failed"})
    assert (scrape.value("train_device_ooms_total"), rank.poll()) == (1, None)
