"""What a forward's arguments say about its batch, whatever they are packed in."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from otel_train.capture.patches import Args, Kwargs

_MAX_DEPTH = 3
_MAX_ITEMS = 256
_PLAIN = (bool, int, float, str, type(None))


class Blank:
    """A tensor's shape without the tensor, which would keep its autograd graph alive."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> None:
        self.shape = shape
        self.dtype = dtype
        self.requires_grad = requires_grad


class Opaque:
    """Stands for an argument that a traced hook left alone, so that Dynamo adds no guard."""


Shaped = Tensor | Blank


def is_integral(value: Shaped) -> bool:
    return not (value.dtype.is_floating_point or value.dtype.is_complex)


def traceable(value: Any, nested: bool = False) -> Any:
    """An argument as a traced hook may keep it."""
    if isinstance(value, Tensor):
        if value.dtype.is_floating_point or value.dtype.is_complex:
            return Blank(tuple(value.shape), value.dtype, value.requires_grad)
        return value
    if value is None or isinstance(value, bool):
        return value
    if not nested and type(value) is dict:
        return {key: traceable(item, True) for key, item in value.items()}
    if not nested and type(value) is tuple:
        return tuple([traceable(item, True) for item in value])
    return value if not nested and isinstance(value, (int, float, str)) else Opaque


def map_tensors(value: Any, convert: Callable[[Any], Any], depth: int = 0) -> Any:
    """A copy of an argument with its tensors and Blanks converted."""
    if isinstance(value, Tensor | Blank):
        return convert(value)
    if depth > _MAX_DEPTH or isinstance(value, (*_PLAIN, type, nn.Module)):
        return value
    if isinstance(value, tuple | list):
        items = [map_tensors(item, convert, depth + 1) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:
        return {key: map_tensors(item, convert, depth + 1) for key, item in value.items()}
    if not (fields := _fields(value)):
        return value
    twin = copy.copy(value)
    for name, item in fields.items():
        if isinstance(value, Mapping):
            twin[name] = map_tensors(item, convert, depth + 1)
        else:
            object.__setattr__(twin, name, map_tensors(item, convert, depth + 1))
    return twin


def _fields(value: Any) -> Mapping[Any, Any]:
    # Only a mapping that holds its items: another kind may run the user's code to make them.
    if isinstance(value, dict) or isinstance(getattr(value, "__dict__", {}).get("data"), dict):
        return value if isinstance(value, Mapping) else vars(value)
    if (names := getattr(type(value), "__dataclass_fields__", None)) is not None:
        return {name: getattr(value, name, None) for name in names}
    return {} if callable(value) else getattr(value, "__dict__", {})


def tensors_in(value: Any, found: list[tuple[Any, Any]], name: Any = None, depth: int = 0) -> None:
    """Append each tensor or Blank in `value` to `found`, with the name nearest to it."""
    if isinstance(value, (Tensor, Blank)):
        found.append((name, value))
    elif depth > _MAX_DEPTH or len(found) > _MAX_ITEMS or isinstance(value, _PLAIN):
        return
    elif isinstance(value, (tuple, list)):
        names = getattr(value, "_fields", None)
        for index, item in enumerate(value[:_MAX_ITEMS]):
            tensors_in(item, found, names[index] if names else None, depth + 1)
    elif len(fields := _fields(value)) <= _MAX_ITEMS:
        for key, item in fields.items():
            tensors_in(item, found, key, depth + 1)


def positional_names(module: nn.Module) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


class Inputs:
    """One call's tensors by name, and the key under which its FLOPs are kept."""

    __slots__ = ("named", "sizes", "structure", "tensors")

    def __init__(self, names: tuple[str, ...], args: Args, kwargs: Kwargs) -> None:
        found: list[tuple[Any, Any]] = []
        structure: list[Hashable] = []
        numbers: list[int] = []
        arguments = [(names[i] if i < len(names) else None, a) for i, a in enumerate(args)]
        for name, value in (*arguments, *kwargs.items()):
            if isinstance(value, Tensor):
                found.append((name, value))
            elif type(value) is int:
                structure.append(name)
                numbers.append(value)
            elif value is None or type(value) is bool or (type(value) is str and len(value) < 32):
                structure.append((name, value))
            else:
                tensors_in(value, found, name)
        sizes: list[int] = []
        for name, tensor in found:
            shape = shape_of(tensor)
            structure.append((name, len(shape), tensor.dtype, tensor.requires_grad))
            sizes += shape
        self.tensors: list[Shaped] = [tensor for _, tensor in found]
        self.named: dict[Any, Any] = dict(reversed(found))
        self.structure = tuple(structure)
        self.sizes = (*sizes, *numbers)

    def leading_sizes(self) -> tuple[int, ...]:
        """Its rows and, in a sequence, its length. A vector may be one sample or many."""
        shape = next((shape for t in self.tensors if len(shape := shape_of(t)) > 1), ())
        return tuple(shape[: 2 if len(shape) == 3 else 1])


def shape_of(tensor: Shaped) -> tuple[int, ...]:
    if isinstance(tensor, Tensor) and tensor.is_nested:
        return tensor.size(0), tensor.numel()  # its shape is ragged
    return tensor.shape
