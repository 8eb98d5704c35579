"""The stand-in's device memory is host memory, so a CPU kernel can work on it in place."""

import ctypes

import torch

_runtime = ctypes.CDLL(None)


def wait_for_stream():
    _runtime.cudaStreamSynchronize(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))


def on_host(value):
    """Gives a CPU tensor that shares the memory of a CUDA tensor."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if value.numel() == 0:
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    span = 1 + sum((n - 1) * stride for n, stride in zip(value.shape, value.stride(), strict=True))
    memory = (ctypes.c_char * (span * value.element_size())).from_address(value.data_ptr())
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())


def on_device(value, device):
    if not isinstance(value, torch.Tensor):
        return value
    copy = torch.empty_like(value, device=device)
    on_host(copy).copy_(value)
    return copy
