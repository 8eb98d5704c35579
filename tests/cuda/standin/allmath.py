"""Importing this makes every operator on the stand-in compute its true result, on the CPU.

Device memory is host memory there, so the CPU's kernel can work on it in place. Each operator
first waits for its stream: the host never runs ahead, so leave this out of tests of syncs.
"""

import warnings

import torch

from tests.cuda.standin.host_memory import on_device, on_host, wait_for_stream

# They move no values, or the stand-in already does what they do.
_LEFT_ALONE = ("empty", "resize", "set_", "is_set_to", "record_stream", "_local_scalar", "_pin")
_library = torch.library.Library("aten", "IMPL")


def _for_cpu(value):
    if isinstance(value, list | tuple):
        return [_for_cpu(item) for item in value]
    return None if isinstance(value, torch.Generator) else on_host(value)


def _for_card(value):
    if isinstance(value, list | tuple):
        return [_for_card(item) for item in value]
    return on_device(value, "cuda")


def _replace_kernel(operator):
    schema = operator._schema
    names = [argument.name for argument in schema.arguments]
    tensors = [argument.name for argument in schema.arguments if str(argument.type) == "Tensor"]
    # For each result, the argument that it is, if the operator works in place.
    written = {
        frozenset(argument.alias_info.before_set): argument.name
        for argument in schema.arguments
        if argument.alias_info
    }
    returned = [
        r.alias_info and written[frozenset(r.alias_info.before_set)] for r in schema.returns
    ]

    def kernel(*args, **kwargs):
        wait_for_stream()
        given = dict(zip(names, args, strict=False)) | kwargs
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            host = {name: _for_cpu(value) for name, value in given.items()}
            for name in tensors:
                if not isinstance(host[name], torch.Tensor | None):  # torch has unwrapped it
                    kind = torch.float64 if isinstance(host[name], float) else None
                    host[name] = torch.tensor(host[name], dtype=kind, device="cpu")
            result = operator(
                *(host[n] for n in names[: len(args)]), **{n: host[n] for n in kwargs}
            )
            if not returned:
                return None
            results = []
            for name, value in zip(returned, result if returned[1:] else [result], strict=True):
                if name and given[name].shape != value.shape:  # an `out` that had to grow
                    on_host(given[name].resize_(value.shape)).copy_(value)
                results.append(given[name] if name else _for_card(value))
        return tuple(results) if returned[1:] else results[0]

    _library.impl(operator, kernel, "CUDA")


def _has_kernel(name, *keys):
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


def _operators():
    for name in torch._C._dispatch_get_all_op_names():
        space, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if space != "aten" or packet.startswith(_LEFT_ALONE):
            continue
        runs_on_both = _has_kernel(name, "CUDA") and _has_kernel(
            name, "CPU", "CompositeExplicitAutograd"
        )
        if runs_on_both or name == "aten::copy_":
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not operator.is_view:
                yield operator


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that a kernel is overridden
    for _operator in _operators():
        _replace_kernel(_operator)
