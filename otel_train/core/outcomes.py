"""What an exception says of how a run ended."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator

_STOP_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM)
# Outside torch's allocator, as for a context, a library's handle or a kernel that is being loaded.
_OOM_MESSAGE = re.compile(
    # The runtime's and the driver's own words, behind the prefix of whoever passes them on.
    r"(?i:\b(CUDA|HIP)\b([^\n]{0,160}?[:'\"])? ?out of memory)"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory"
    r"|miopenStatusAllocFailed|_ERROR_OUT_OF_DEVICE_MEMORY"
    r"|(CU|HIP)[A-Z]+_STATUS_(?!\w*HOST)\w*ALLOC\w*_FAILED|(CU|HIP)FFT_ALLOC_FAILED"
    # NCCL keeps only its last warning, which follows the one that names CUDA's error.
    r"|Failed to CUDA [cm]alloc"
)
_HOST_OOM_MESSAGE = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|Failed to (CUDA host alloc|malloc) \d+ bytes|CUDNN_STATUS_\w*HOST_ALLOCATION_FAILED"
)
# The errors after which, as CUDA's driver_types.h says, the process must be started again.
_BROKEN_DEVICE_MESSAGE = re.compile(
    r"(?i:\b(CUDA|HIP)\b)[^\n]{0,160}?("
    r"an illegal (memory access|instruction) was encountered|device-side assert triggered"
    r"|misaligned address|unspecified launch failure|the launch timed out|invalid program counter"
    r"|hardware stack error|operation not supported on global/shared address space"
    r"|uncorrectable (ECC|NVLink) error|Invalid access of peer GPU memory"
    r"|tensor memory not completely freed)"
)


def state_after(error: BaseException | None) -> str:
    if isinstance(error, SystemExit):
        code = error.code
        return "finished" if code in (None, 0) else "stopped" if code in _STOP_CODES else "failed"
    if isinstance(error, KeyboardInterrupt):
        return "stopped"
    # A generator is closed when its consumer has had enough.
    return "finished" if error is None or isinstance(error, GeneratorExit) else "failed"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, the one that it was raised from, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__


def is_host_oom(error: BaseException | None) -> bool:
    return any(
        isinstance(cause, MemoryError) or _says(cause, _HOST_OOM_MESSAGE) for cause in causes(error)
    )


def _says(error: BaseException, pattern: re.Pattern[str]) -> bool:
    texts = (text for text in error.args[:1] if isinstance(text, str))
    return isinstance(error, RuntimeError) and any(map(pattern.search, texts))


def has_broken_device(error: BaseException | None) -> bool:
    """Whether every later call to the device will fail too."""
    return any(_says(cause, _BROKEN_DEVICE_MESSAGE) for cause in causes(error))


def is_oom(error: BaseException | None) -> bool:
    """Also where a framework has raised an error of its own from it."""
    for cause in causes(error):
        if any(cls.__name__ == "OutOfMemoryError" for cls in type(cause).__mro__):
            return True
        if _says(cause, _OOM_MESSAGE):
            return True
    return False
