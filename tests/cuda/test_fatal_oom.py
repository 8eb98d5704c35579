"""An OOM from the real allocator that ends a job under torchrun, as a real Prometheus sees it."""

import pytest

from tests.support import cuda
from tests.support.processes import eventually

JOB = """
    import contextlib
    own_device()
    torch.distributed.init_process_group("nccl")
    model = shard(Net().cuda())
    otel_train.instrument(model)
    def run_out(*_):
        torch.empty(2**40, device="cuda")
    train(model, int(sys.argv[1]))
    torch.distributed.barrier()
    if os.environ["RANK"] == "1":
        for _ in range(int(sys.argv[2])):
            with contextlib.suppress(torch.OutOfMemoryError):
                run_out()
        model.head.register_forward_hook(run_out)
    train(model)
    torch.cuda.synchronize()
"""


@pytest.mark.standin
@pytest.mark.parametrize(
    ("steps", "caught"), [(3, 1), (0, 0)], ids=["after a caught one", "first forward"]
)
def test_each_oom_is_counted_once_and_the_rank_turns_failed(node, steps, caught):
    query = node.prometheus()
    job = node.torchrun(2, node.write(JOB, prelude=cuda.PRELUDE), steps, caught).finish(1)
    assert "OutOfMemoryError" in job.err and "is in use" not in job.err, job.err
    eventually(lambda: query('train_run_state{state="failed",rank="1"}') == {"1": 1})
    eventually(lambda: query('train_device_ooms_total{rank="1"}') == {"1": caught + 1}, 10)
    assert query('max_over_time(train_device_ooms_total{rank="1"}[5m])') == {"1": caught + 1}
    assert query('sum(train_device_ooms_total{rank="0"}) or vector(0)') == {None: 0}
