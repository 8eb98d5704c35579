"""What a forward's arguments say about its batch, whatever they are packed in."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import islice, repeat
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from otel_train.core.patches import Args, Kwargs

_MAX_DEPTH = 3
# A list, or a large mapping, is taken to hold no tensor if its first items hold none.
_ITEMS_TO_JUDGE = 16
_MAX_ITEMS = 256
# How many containers and other objects are looked into, however many a batch holds.
_MAX_OBJECTS = 64
_PLAIN = (bool, int, float, str, type(None))
_CODE = (type, nn.Module, FunctionType, MethodType, ModuleType)


class Blank:
    """A tensor's shape without the tensor, which would keep its autograd graph alive."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, requires_grad: bool
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.requires_grad = requires_grad


def blank_of(like: Tensor) -> Blank:
    """Dynamo keeps a constructor's arguments, so a tensor there would become a graph's output."""
    return Blank(tuple(like.shape), like.dtype, like.device, like.requires_grad)


class Opaque:
    """Stands for an argument that a traced hook left alone, so that Dynamo adds no guard."""


Shaped = Tensor | Blank


def is_integral(value: Shaped) -> bool:
    return not (value.dtype.is_floating_point or value.dtype.is_complex)


def without_floats(tensor: Shaped) -> Shaped:
    return blank_of(tensor) if isinstance(tensor, Tensor) and not is_integral(tensor) else tensor


def is_block_mask(value: object) -> bool:
    return type(value).__name__ == "BlockMask"


def traceable(value: Any, nested: bool = False) -> Any:
    """An argument as a traced hook may keep it."""
    if isinstance(value, Tensor):
        if value.dtype.is_floating_point or value.dtype.is_complex:
            return blank_of(value)
        return value
    if value is None or isinstance(value, bool) or is_block_mask(value):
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
        if value and isinstance(value[0], _PLAIN) and len(value) > _MAX_ITEMS:
            return value
        items = [map_tensors(item, convert, depth + 1) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict and len(value) <= _MAX_ITEMS:
        return {key: map_tensors(item, convert, depth + 1) for key, item in value.items()}
    if not 0 < len(fields := _fields(value)) <= _MAX_ITEMS:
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
    return {} if isinstance(value, _CODE) else getattr(value, "__dict__", {})


def tensors_in(value: Any, name: Any = None) -> list[tuple[Any, Any]]:
    """The tensors and Blanks in `value`, in their order, each with the name nearest to it."""
    found: list[tuple[Any, Any]] = []
    _find_tensors(value, name, 0, found, _MAX_OBJECTS)
    return found


def _find_tensors(value: Any, name: Any, depth: int, found: list[Any], allowance: int) -> int:
    """Gives what is left of the allowance. No one item may use more than half of it."""
    if isinstance(value, (Tensor, Blank)):
        found.append((name, value))
        return allowance
    if depth > _MAX_DEPTH or not allowance or len(found) > _MAX_ITEMS or isinstance(value, _PLAIN):
        return allowance
    items: Iterable[tuple[Any, Any]] = ()
    patience = _MAX_ITEMS
    if isinstance(value, (tuple, list)):
        names = getattr(value, "_fields", None)
        items = zip(names or repeat(None), value[:_MAX_ITEMS], strict=False)
        patience = _MAX_ITEMS if names else _ITEMS_TO_JUDGE
    elif len(fields := _fields(value)) <= _MAX_ITEMS:
        items = fields.items()
        patience = _ITEMS_TO_JUDGE if len(fields) > _MAX_OBJECTS else _MAX_ITEMS
    allowance, before = allowance - 1, len(found)
    for key, item in items:
        if not isinstance(item, _PLAIN):
            share = (allowance + 1) // 2
            allowance -= share - _find_tensors(item, key, depth + 1, found, share)
        patience -= 1
        if not patience and len(found) == before:
            break
    return allowance


def signature(args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    """Equal for calls whose `Inputs` have the same structure and sizes, on the same devices."""
    parts: list[Any] = [*kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is Tensor and not value.is_nested:
            parts += value.shape, value.dtype, value.requires_grad, value.device
        elif value is None or kind is bool or kind is int or (kind is str and len(value) < 32):
            parts += kind, value
        else:
            for name, tensor in tensors_in(value):
                parts += name, shape_of(tensor), tensor.dtype, tensor.requires_grad, tensor.device
            parts.append(None)
    return tuple(parts)


def positional_names(module: nn.Module) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


class Inputs:
    """One call's tensors by name, and its signature taken apart, for the thread that makes it."""

    __slots__ = ("block_masks", "found", "named", "numbers", "sizes", "structure", "tensors")

    def __init__(self, names: tuple[str, ...], args: Args, kwargs: Kwargs) -> None:
        found: list[tuple[Any, Any]] = []
        structure: list[Hashable] = []
        numbers: list[int] = []
        self.block_masks: list[Any] = []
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
                found += tensors_in(value, name)
                self.block_masks += _block_masks_in(value)
        sizes: list[int] = []
        for name, tensor in found:
            shape = shape_of(tensor)
            structure.append((name, len(shape), tensor.dtype, tensor.requires_grad))
            sizes += shape
        # Several may have one name, as when each text of a pair comes in a dict of its own.
        self.found = found
        self.numbers = tuple(numbers)
        self.tensors: list[Shaped] = [tensor for _, tensor in found]
        self.named: dict[Any, Any] = dict(reversed(found))
        self.structure = tuple(structure)
        self.sizes = (*sizes, *numbers)

    def leading_sizes(self) -> tuple[int, ...]:
        """Its rows and, in a sequence, its length. A vector may be one sample or many."""
        shape = next((shape for t in self.tensors if len(shape := shape_of(t)) > 1), ())
        return tuple(shape[: 2 if len(shape) == 3 else 1])


def _block_masks_in(value: Any) -> list[Any]:
    """A model with several kinds of layer may be given one for each, in a dict or a tuple."""
    if isinstance(value, dict | tuple | list):
        items = islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS)
        return list(filter(is_block_mask, items))
    return [value] if is_block_mask(value) else []


def shape_of(tensor: Shaped) -> tuple[int, ...]:
    if isinstance(tensor, Tensor) and tensor.is_nested:
        return tensor.size(0), tensor.numel()  # its shape is ragged
    return tensor.shape
