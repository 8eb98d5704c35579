"""Keeps the garbage collectors of Python and Go from taking much of the tests' time."""

import contextlib
import gc

# Python's own 700 suits programs that allocate far less than a trace or an import of torch does.
_ALLOCATIONS_PER_COLLECTION = 20_000
# A first line for a script that imports torch afresh.
SCRIPT = f"import gc; gc.set_threshold({_ALLOCATIONS_PER_COLLECTION})"
# For promtool and Prometheus, whose heaps are small here.
GO = {"GOGC": "400"}


@contextlib.contextmanager
def lasting_imports():
    """What is imported stays to the end, so no collection need go through it.

    In a fork, the first that did would also copy every page.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        gc.enable()
