"""What torchtitan needs in order to run with no GPU and no network. Import it before torchtitan.

With CUDA_VISIBLE_DEVICES empty the ranks are CPU ranks, whose values are real. Otherwise they run
on the stand-in.
"""

import functools
import os
import types

os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled", TOKENIZERS_PARALLELISM="false")

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.distributed import fsdp
from torch.nn import attention
from torch.nn.attention import flex_attention, varlen
from torch.utils._pytree import tree_map_only

ON_CPU = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
_kernels = torch.library.Library("aten", "IMPL")
_gyms_kernels = torch.library.Library("attn_gym", "IMPL")


def _attend(q, k, v, *_, **__):
    """It attends to nothing. Attention stays the one fused operator that it is on a GPU."""
    output, log_sums = q.new_zeros(*q.shape[:-1], v.size(-1)), torch.zeros(q.size(1), q.size(0))
    return output, log_sums, torch.zeros(2, dtype=torch.uint64), torch.zeros(0), torch.zeros(0)


def _attend_backward(_, q, k, v, *__, **___):
    return tuple(map(torch.zeros_like, (q, k, v)))


@functools.wraps(fsdp.fully_shard)
def _shard_with_sums(modules, shard=fsdp.fully_shard, **options):
    """gloo has no scaled sum."""
    result = shard(modules, **options)
    for module in modules if isinstance(modules, list) else [modules]:
        module.set_force_sum_reduction_for_comms(True)
    return result


def _all_to_all(outputs, inputs, group=None, async_op=False):
    """gloo takes lists only if all their tensors have one size."""
    sizes = [[len(tensor) for tensor in tensors] for tensors in (outputs, inputs)]
    received = torch.cat(outputs)
    torch.distributed.all_to_all_single(received, torch.cat(inputs), *sizes, group=group)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


def _varlen_attn(*args, attend=varlen.varlen_attn, **kwargs):
    """Only FlashAttention 4 has a gradient for the log-sums, which GPT-OSS's sinks use."""
    result = attend(*args, **kwargs)
    return (result[0], result[1].detach()) if isinstance(result, tuple) else result


def _make_the_cpu_a_device():
    torch._utils._get_available_device_type = lambda: "cpu"
    vars(torch.cpu).update(
        get_device_name=lambda *_: "cpu",
        get_device_properties=lambda *_: types.SimpleNamespace(total_memory=1 << 34),
        memory_stats=lambda *_: {},
        reset_peak_memory_stats=lambda *_: None,
        empty_cache=lambda: None,
    )
    _kernels.impl("_flash_attention_forward", _attend, "CPU")
    _kernels.impl("_flash_attention_backward", _attend_backward, "CPU")
    fsdp.fully_shard, torch.distributed.all_to_all = _shard_with_sums, _all_to_all
    flex_attention._validate_device = lambda *_: None


def _leave_out_gyms_kernels():
    """attn-gym's operators give only their shapes. Compiling their kernels would take minutes."""

    def shapes_of(operator, *args, **kwargs):
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = operator(*args, **kwargs)
        return tree_map_only(Tensor, lambda t: torch.zeros(t.shape, dtype=t.dtype).cuda(), fakes)

    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("attn_gym::"):
            operator = torch._library.utils.lookup_op(name)
            _gyms_kernels.impl(
                operator, functools.partial(shapes_of, operator), "CUDA", allow_override=True
            )


def prepare_rank():
    from torchtitan.distributed import utils

    torch.set_num_threads(1)
    if ON_CPU:
        os.environ["LOCAL_RANK"] = "0"
        utils.set_pg_timeouts = lambda *_, **__: None
    else:
        torch.nn.init._no_grad_trunc_normal_ = lambda tensor, *_, **__: (
            tensor
        )  # it draws until they fit
        _leave_out_gyms_kernels()


attention.activate_flash_attention_impl = lambda *_, **__: None
varlen.varlen_attn = _varlen_attn
if ON_CPU:
    _make_the_cpu_a_device()
else:
    os.environ["HOSTMATH_SMALL"] = "2048"  # which covers a value for each token
    import tests.cuda.standin.hostmath  # noqa: F401
