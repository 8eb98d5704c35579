"""The script's command line, and the versions of what the process has loaded."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from otel_train.core.config import read_config

# Their arguments are those of a notebook's kernel or of a worker of Ray's, and not the script's.
_HOSTS = ("ipykernel_launcher.py", "colab_kernel_launcher.py", "default_worker.py")
# By the name under which each is imported.
_PACKAGES = (
    *("accelerate", "bitsandbytes", "datasets", "deepspeed", "diffusers", "flash_attn"),
    *("lightning", "megatron.core", "nanotron", "numpy", "peft", "pytorch_lightning", "timm"),
    *("tokenizers", "torchao", "torchdata", "torchtitan", "torchvision", "transformer_engine"),
    *("transformers", "triton", "trl", "xformers"),
)
_VERSION = r"\d+\.\d+(?:\.\d+)*"
# A sandbox may hide the kernel's module. The driver's library has the version in its name.
_DRIVER_PLACES = (
    ("/sys/module/nvidia/version", rf"({_VERSION})"),
    ("/proc/driver/nvidia/version", rf"NVRM version:.*? ({_VERSION})\s"),
    ("/proc/self/maps", rf"/libcuda\.so\.({_VERSION})"),
)
_AMD_DRIVER_PLACES = (("/sys/module/amdgpu/version", rf"({_VERSION})"),)


def command() -> dict[str, Any]:
    """The script's name and its arguments, with their secrets masked."""
    script, *arguments = map(str, sys.argv or [""])
    path = Path(script)
    if path.name in _HOSTS:
        return {}
    name = path.parent.name if path.name == "__main__.py" else path.name
    return read_config("the command", {"script": name, "arguments": arguments})


def versions(*, on_accelerator: bool) -> dict[str, str]:
    """This imports and loads nothing, and makes no call to the device."""
    found = {name: _package_version(name) for name in _PACKAGES if name in sys.modules}
    if on_accelerator:
        build = sys.modules.get("torch.version")
        cuda, hip = getattr(build, "cuda", None), getattr(build, "hip", None)
        found |= {"cuda": cuda, "hip": hip}
        if cuda or hip:
            found["driver"] = _driver_version(_AMD_DRIVER_PLACES if hip else _DRIVER_PLACES)
            found["nccl"] = _nccl_version("librccl.so.1" if hip else "libnccl.so.2")
    return {name: str(version) for name, version in found.items() if version}


def _package_version(name: str) -> str | None:
    # Not getattr, at which a lazy module may import more of itself.
    version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
    if isinstance(version, str):
        return version
    with contextlib.suppress(metadata.PackageNotFoundError, OSError):
        return metadata.version(name)
    return None


def _driver_version(places: tuple[tuple[str, str], ...]) -> str | None:
    for path, pattern in places:
        with contextlib.suppress(OSError):
            if match := re.search(pattern, Path(path).read_text(errors="replace")):
                return match[1]
    return None


def _nccl_version(library: str) -> str | None:
    """That of the library in use, which need not be the one that torch was built with."""
    code = ctypes.c_int()
    try:
        failed = ctypes.CDLL(library, os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code))
    except (AttributeError, OSError):
        return None
    major, rest = divmod(code.value, 10000)
    return None if failed or not major else f"{major}.{rest // 100}.{rest % 100}"
