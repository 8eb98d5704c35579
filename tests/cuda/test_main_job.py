"""What the product is for, from torchrun to PromQL."""

import json

import pytest

from tests.jobs import cuda_llama as job
from tests.support.processes import eventually

pytestmark = pytest.mark.standin


def test_a_llama_under_fsdp2_in_a_real_prometheus(node, contexts):
    prometheus = node.prometheus()
    node.torchrun(2, job.__file__, node.directory, fresh=True).finish()
    eventually(lambda: len(prometheus('train_run_state{state="finished"} == 1')) == 2)
    own = [json.loads((node.directory / f"{rank}.json").read_text()) for rank in range(2)]

    def by_rank(name):
        rows = prometheus.query(f'{name}{{run_id="llama", pp_rank="0", tp_rank="0", host!=""}}')
        assert [(labels["rank"], labels["dp_rank"]) for labels, _ in rows] == [
            ("0",) * 2,
            ("1",) * 2,
        ]
        return [value for _, value in rows]

    ranks = [labels for labels, _ in prometheus.query("train_run_info")]
    ranks.sort(key=lambda labels: labels["rank"])
    assert [contexts()[int(labels["pid"])] for labels in ranks] == [{0}, {1}]
    assert [labels["gpu_uuid"][-1] for labels in ranks] == ["0", "1"]
    assert by_rank("train_tokens_total") == [job.STEPS * job.ROWS * job.LENGTH] * 2
    assert by_rank("train_loss") == [job.LOSS, job.LOSS + 1]
    # The stand-in spends time on the weights' products, and next to none on attention's.
    weights = job.LAYERS * (4 * job.WIDTH**2 + 3 * job.WIDTH * job.MLP) + job.WIDTH * job.VOCABULARY
    attention = 12 * job.LAYERS * job.WIDTH * job.LENGTH
    implied = job.MATMUL_FLOPS * (6 * weights + attention) / (6 * weights) / 989e12
    assert all(0.8 * implied < mfu <= 1.001 * implied for mfu in by_rank("train_mfu_ratio"))
    peaks = [statistics["allocated_bytes.all.peak"] for statistics in own]
    assert by_rank("train_device_memory_peak_allocated_bytes") == peaks
    assert by_rank("train_device_ooms_total") == [s["num_ooms"] for s in own] == [0, 1]
    retries = [statistics["num_alloc_retries"] for statistics in own]
    assert by_rank("train_device_alloc_retries_total") == retries == [0, 1]
