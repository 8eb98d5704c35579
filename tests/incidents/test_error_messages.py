"""What is made of errors' texts, which are worded as in torch's, NCCL's and Triton's sources."""

import pytest

from otel_train.core.failures import failure_of
from otel_train.core.memory import sizes_in
from otel_train.core.outcomes import has_broken_device

NCCL = "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nLast error:\n"
TEXTS = {
    "device": [
        NCCL + "Failed to CUDA calloc 6291456 bytes",
        NCCL + "Failed to CUDA calloc async 608 bytes",
        NCCL + "Failed to CUDA malloc 1024 bytes",
        NCCL + "Cuda failure 2 'out of memory'",
        "Triton Error [CUDA]: out of memory",
        "Triton Error [HIP]:  Code: 2, Messsage: out of memory",
        "CUDA driver error: out of memory",
        "CUDA out of memory. Tried to allocate 2.00 GiB.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
    "host": [
        NCCL + "Failed to CUDA host alloc 4096 bytes",
        NCCL + "Failed to malloc 4096 bytes",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
    ],
    "peer": [
        "[3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d "
        "key-value store by key '0', but store->get('0') got error: Connection reset by peer",
        "[3] is setting up NCCL communicators and retrieving ncclUniqueIds from roots via TCPStore",
        NCCL + "socketProgress: Connection closed by remote peer gpu-2<40112>",
        NCCL + "socketStartConnect: Connect to gpu-2<40112> failed : Connection refused",
        "Failed to recv, got 0 bytes. Connection was likely closed.",
        "wait timeout after 600000ms, keys: /default_pg/0",
        "[Rank 0]: Ranks 1 failed to pass monitoredBarrier in 2000 ms",
        "NCCL operation timed out",
    ],
    "broken": [
        "CUDA error: an illegal memory access was encountered",
        "HIP error: an illegal memory access was encountered",
        "Triton Error [CUDA]: device-side assert triggered",
        NCCL + "Cuda failure 214 'uncorrectable ECC error encountered'",
    ],
    None: [
        "CUDA error: invalid configuration argument",
        "out of resource: shared memory, Required: 262144, Hardware limit: 232448",
        "Use CUDA graphs only if you do not run out of memory",
        "the bucket's download failed: Connection reset by peer",
        NCCL + "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
    ],
}


@pytest.mark.parametrize(("kind", "text"), [(k, t) for k, texts in TEXTS.items() for t in texts])
def test_each_text_is_of_its_own_kind_alone(kind, text):
    failure = failure_of(error := RuntimeError(text))
    kinds = {
        "device": failure.is_oom and not failure.on_host,
        "host": failure.on_host,
        "peer": failure.from_peer,
        "broken": has_broken_device(error),
    }
    assert [name for name, is_so in kinds.items() if is_so] == ([kind] if kind else [])


def test_nccls_request_has_its_size():
    assert sizes_in(NCCL + "Failed to CUDA calloc async 608 bytes") == {"requested_bytes": 608}
