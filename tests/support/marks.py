"""Marks for tests of what only some releases of torch have."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)
