"""torch's private names that capture calls, each looked up here and nowhere else.

Those that it wraps go through `Patches.wrap`. Where a name is missing, its one signal is lost.
tests/capture/test_private.py fails when one goes. docs/supported.md lists the versions tried.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

missing: list[str] = []


def _find(path: str, fallback: Any = None) -> Any:
    found: Any = torch
    for name in path.split("."):
        if (found := getattr(found, name, None)) is None:
            missing.append(f"torch.{path}")
            return fallback
    return found


_graph_task_id: Callable[[], int] = _find("_C._current_graph_task_id", lambda: -1)
_forward_ad_enabled: Callable[[], bool] = _find("_C._is_fwd_grad_enabled", lambda: True)
in_functorch: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: False)
jit_is_tracing: Callable[[], bool] = _find("_C._is_tracing", lambda: False)
_eval_frame = _find("_C._dynamo.eval_frame")
_mode_count: Callable[[], int] | None = _find("_C._len_torch_function_stack")
_pop_mode = _find("_C._pop_torch_function_stack")
_push_mode = _find("_C._push_on_torch_function_stack")
_mode_at = _find("_C._get_function_stack_at")
next_node_number: Callable[[], int] = _find("_C._autograd._get_sequence_nr", lambda: 0)
can_use_modes = None not in (_mode_count, _pop_mode, _push_mode, _mode_at)

HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
DYNAMO = "torch._dynamo.eval_frame"


def in_backward() -> bool:
    return _graph_task_id() != -1


def in_custom_function() -> bool:
    """Inside an autograd.Function's forward, which unlike no_grad turns forward AD off too."""
    return not _forward_ad_enabled() and not torch.is_inference_mode_enabled()


def skip_frames(function: Callable[..., Any], *, callees: bool) -> None:
    """Keep Dynamo from compiling `function` as a frame of its own, and perhaps what it calls."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(
            action.SKIP, action.SKIP if callees else action.DEFAULT
        )
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(function.__code__)


def without_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, safe to call from compiled code: nothing that it runs is compiled."""
    skip_frames(function, callees=True)
    if hasattr(_eval_frame, "set_code_exec_strategy") or _eval_frame is None:
        return function

    def older_torch(*args: Any) -> Any:
        callback = _eval_frame.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            _eval_frame.set_eval_frame(callback)

    skip_frames(older_torch, callees=True)
    return older_torch


def compile_entry(dynamo: Any) -> str | None:
    """The name of what every compiled function calls, with Dynamo's callback, before it runs."""
    return next(
        (n for n in ("_maybe_set_eval_frame", "set_eval_frame") if hasattr(dynamo, n)), None
    )


def _may_write() -> bool:
    """Dynamo runs this for real while it traces, and takes the answer as a constant."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return not tracer.export and (_can_escape() or tracer.output.current_tracer.parent is None)


vars(_may_write)["_dynamo_marked_constant"] = True
# Not is_exporting(), which some versions of Dynamo take to be true whenever they trace.
_has_export_flag = hasattr(torch.compiler, "_is_exporting_flag")


def _can_escape() -> bool:
    return hasattr(torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer")


def write_while_traced(write: Callable[..., None], *args: Any) -> None:
    """Make a side effect in traced code, unless it would end up in an export or break a graph."""
    if not _has_export_flag or not _can_escape():
        if not _may_write():
            return
    elif torch.compiler._is_exporting_flag:
        return
    if _can_escape():  # which a write inside a compiled checkpoint() needs
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(write, *args)
    else:
        write(*args)


def remove_mode(mode: object) -> None:
    """Take a function mode off this thread's stack, wherever in it the mode is."""
    if _mode_count is None or not any(_mode_at(i) is mode for i in range(_mode_count())):
        return
    above = []
    while (top := _pop_mode()) is not mode:
        above.append(top)
    for other in reversed(above):
        _push_mode(other)


def frames() -> Iterator[FrameType]:
    """The caller's stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def under_compile() -> bool:
    """Whether the caller runs, untraced, below a function from torch.compile."""
    return any(
        "callback" in frame.f_code.co_freevars and frame.f_globals.get("__name__") == DYNAMO
        for frame in frames()
    )


def module_of(frame: FrameType) -> torch.nn.Module | None:
    """The module that the frame is calling, if it is a frame of Module.__call__."""
    return frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None


def running_modules() -> list[torch.nn.Module]:
    """The modules whose calls are in progress on this thread, innermost first."""
    return [module for frame in frames() if (module := module_of(frame)) is not None]


def outermost_function_node() -> Any:
    """The autograd node of the outermost custom Function whose forward is running."""
    node = None
    for frame in frames():
        if _function_of(frame.f_code) and frame.f_code.co_varnames:
            node = frame.f_locals.get(frame.f_code.co_varnames[0])
    return node if isinstance(node, torch.autograd.function.BackwardCFunction) else None


def node_number(node: Any) -> int:
    return int(node._sequence_nr()) if hasattr(node, "_sequence_nr") else sys.maxsize


def scripted_code() -> str:
    """The graphs of every TorchScript function in the process."""
    unit: Any = torch.jit._state._python_cu
    return "".join(str(function.graph) for function in unit.get_functions())


def whereabouts() -> tuple[torch.nn.Module | None, list[str]]:
    """The innermost running module, and the names of the custom Functions running inside it."""
    functions: list[str] = []
    for frame in frames():
        if (module := module_of(frame)) is not None:
            return module, functions
        if (name := _function_of(frame.f_code)) is not None:
            functions.append(name)
    return None, functions


@functools.lru_cache(4096)
def _function_of(code: CodeType) -> str | None:
    """The custom Function whose forward this is. From torch 2.14, `apply` leaves no frame."""
    classes = torch.autograd.Function.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
        forward: Any = vars(cls).get("forward")
        if getattr(inspect.unwrap(forward), "__code__", None) == code:
            return cls.__name__
    return None


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own parameters, as the live dict that FSDP and others swap them in."""
    return module._parameters


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard, without the autograd node or the wait that `to_local` may add."""
    return getattr(tensor, "_local_tensor", tensor)


def unfinished_collective(tensor: torch.Tensor) -> bool:
    """Whether reading the tensor would wait for a functional collective."""
    return type(tensor).__name__ == "AsyncCollectiveTensor" and not vars(tensor).get("completed")


def root_mesh(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    registry = sys.modules["torch.distributed.device_mesh"]._mesh_resources
    if hasattr(registry, "get_root_mesh"):
        return registry.get_root_mesh(mesh)
    return registry.get_parent_mesh(mesh) or mesh


def process_groups() -> list[Any]:
    """The groups that this rank belongs to, oldest first."""
    if not torch.distributed.is_available():
        return []
    return list(getattr(torch.distributed.distributed_c10d._world, "pg_map", ()))


def fsdp2_groups(module: torch.nn.Module) -> list[Any]:
    """The parameter groups that `fully_shard` made for this very module."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def flattened(parameter: torch.Tensor) -> Iterator[tuple[torch.nn.Module, str, Any, int]]:
    """What an FSDP1 flat parameter holds: each owner, name and shape, and an index for ties."""
    flat: Any = parameter
    places = [(info.module, info.param_name) for info in flat._param_infos]
    for index, (place, shape) in enumerate(zip(places, flat._shapes, strict=True)):
        yield *place, shape, index
    for tie in flat._shared_param_infos:
        index = places.index((tie.prim_module, tie.prim_param_name))
        yield tie.module, tie.param_name, flat._shapes[index], index


def is_flat(parameter: object) -> bool:
    return hasattr(parameter, "_param_infos")


def flat_parameter(module: torch.nn.Module) -> torch.Tensor | None:
    """An FSDP1 wrapper's flat parameter."""
    return getattr(vars(module).get("_handle"), "flat_param", None)


def loss_scale_of(scaler: Any) -> torch.Tensor | None:
    """GradScaler's scale as a tensor: `get_scale` would wait for the device."""
    return getattr(scaler, "_scale", None)


def fake_tensor_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # The shape environment lets a forward assert things about values that it cannot read.
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    # Or data_ptr() would answer 0, and a Triton or C kernel would be launched on that address.
    mode._allow_unsafe_data_ptr_access = False
    return mode


def compiled_autograd_is_on() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(getattr(module, "compiled_autograd_enabled", False))


def after_last_gradient(callback: Callable[[], None]) -> None:
    """From inside a backward: run `callback` once the engine has computed every gradient."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def sequence_number(group: Any) -> int | None:
    """How many operations this rank has started in the group."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # a backend that keeps no count
        return None


def sequence_shards(model: torch.nn.Module) -> int:
    """Over how many ranks the SequenceParallel style spreads a sequence. Only its hooks tell."""
    for module in model.modules():
        cells = [
            c
            for h in module._forward_pre_hooks.values()
            for c in getattr(h, "__closure__", None) or ()
        ]
        held = [cell.cell_contents for cell in cells]
        names = (getattr(getattr(thing, "func", thing), "__qualname__", "") for thing in held)
        if any(str(name).startswith("SequenceParallel.") for name in names):
            return next((int(t.size()) for t in held if type(t).__name__ == "DeviceMesh"), 1)
    return 1
