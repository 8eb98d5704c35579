"""A model's structure, seen through wrappers and sharding."""

from __future__ import annotations

import functools
import math
import re
from collections import ChainMap
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from otel_train.probe.compat import private, sharding, stack
from otel_train.probe.library import declared, declared_names

_NOT_TOKENS = re.compile(
    r"pos|wpe|pe$|type|segment|relative|rel_|bias|class|label|time|patch", re.I
)
_TOKENS = re.compile(r"tok|wte|word|vocab|src|tgt|source|target|shared", re.I)
_SIDES = re.compile(r"\b(src|source|enc)", re.I), re.compile(r"\b(tgt|trg|target|dec)", re.I)
_PATCHES = re.compile(r"patch_size|(to_)?patch_embed\w*")
_TEXT = re.compile(r"vocab|wte|tok\w*_emb|embed_tok|lm_head|text|language")
_MAX_UNNAMED = 8


class Weight(NamedTuple):
    """A parameter as it is before sharding and packing."""

    shape: tuple[int, ...]
    trainable: bool
    key: Hashable  # the same for tied weights
    # Cut across the tensor-parallel ranks by a library that keeps plain tensors.
    local: bool = False
    dtype: torch.dtype = torch.float32

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Weights = dict[int, dict[str, Weight]]  # by the id of the owning module, then by name


def is_a(value: object, *class_names: str) -> bool:
    """isinstance, for classes of packages that we must not import."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


@functools.cache
def _wrappers() -> dict[str, str]:
    return dict(ChainMap(private.WRAPPERS, *declared("wrappers")))


def inside(module: nn.Module) -> nn.Module | None:
    for cls in type(module).__mro__:
        if cls.__name__ in _wrappers():
            inner = getattr(module, _wrappers()[cls.__name__], None)
            return inner if isinstance(inner, nn.Module) else None
    return None


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := inside(module)) is not None:
        module = inner
    return module


def original_class(module: nn.Module) -> type[nn.Module]:
    """The class that the script wrote, which `fully_shard` replaces with a subclass."""
    return next(
        cls
        for cls in type(module).__mro__
        if issubclass(cls, nn.Module) and not private.is_fsdp2_class(cls)
    )


def adapted(module: nn.Module) -> nn.Module | None:
    """The model inside one that adds adapters to it."""
    found = (base_model(module) for base_model in declared("base_model"))
    return next((inner for inner in found if isinstance(inner, nn.Module)), None)


def is_from_a_known_library(module: nn.Module) -> bool:
    return original_class(module).__module__.partition(".")[0] in declared_names("model_packages")


def name_of(module: nn.Module) -> str:
    return original_class(adapted(module) or module).__name__


def is_embedding(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return True
    return type(module).__name__.endswith("Embedding") and hasattr(module, "num_embeddings")


def _possible_token_embeddings(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [
        (_own_name(name), module)
        for name, module in model.named_modules()
        if is_embedding(module)
        and not isinstance(module, nn.EmbeddingBag)
        and not _NOT_TOKENS.search(_own_name(name))
    ]


def token_embeddings(model: nn.Module) -> list[nn.Module]:
    """The embeddings that the model's tokens may go through: two in an encoder-decoder."""
    candidates = _possible_token_embeddings(model)
    named = [module for name, module in candidates if _TOKENS.search(name)]
    return named or [module for _, module in candidates[:_MAX_UNNAMED]]


def names_its_tokens(model: nn.Module) -> bool:
    return any(_TOKENS.search(name) for name, _ in _possible_token_embeddings(model))


def is_for_patches(model: nn.Module) -> bool:
    """Whether it, or its config, names patches and no vocabulary.

    A pipeline's later stage mostly keeps those names, though it has lost the layers.
    """
    config = getattr(vars(model).get("config"), "__dict__", {})
    # Unlike `named_children`, `dir` lists a layer that has been set to None.
    names = [*nn.Module.__dir__(model), *config]
    has_text = bool(token_embeddings(model)) or any(map(_TEXT.search, names))
    return any(map(_PATCHES.fullmatch, names)) and not has_text


def is_two_sided(model: nn.Module) -> bool:
    names = " ".join(name for name, _ in model.named_modules())
    return all(side.search(names) for side in _SIDES)


def has_length_first_layers(model: nn.Module) -> bool:
    layers = (m for m in model.modules() if isinstance(m, nn.MultiheadAttention | nn.RNNBase))
    return not all(layer.batch_first for layer in layers)


def _own_name(path: str) -> str:
    wrappers = (*declared_names("path_parts"), *_wrappers().values())
    return next((part for part in reversed(path.split(".")) if part not in wrappers), "")


def is_local_shard(weight: Any, owner: nn.Module | None) -> bool:
    if hasattr(weight, "placements"):
        return False
    if hasattr(weight, "tensor_model_parallel"):
        return bool(weight.tensor_model_parallel)
    return len(weight.shape) > 1 and bool(
        re.search(r"Parallel\w*(Linear|Embedding)", type(owner).__name__)
    )


def declares_sharding(model: nn.Module) -> bool:
    """Whether any weight says how it is split. If none does, a split by hand cannot be seen."""
    return any(
        hasattr(parameter, "placements") or is_local_shard(parameter, module)
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
        if not nn.parameter.is_lazy(parameter)
    )


def weights(modules: Iterable[nn.Module]) -> Weights:
    found: Weights = {}
    flats: dict[int, torch.Tensor] = {}
    modules = list(modules)
    # The flat parameter of an FSDP1 wrapper around the model holds some of the model's own.
    wrappers = [
        m for m in stack.running_modules() if inside(m) is not None and unwrap(m) in modules
    ]
    for model in (*wrappers, *modules):
        stored = sharding.stored_matrices(model)
        for module in model.modules():
            if (flat := private.flat_parameter(module)) is not None:
                flats[id(flat)] = flat
            for name, parameter in private.parameter_table(module).items():
                if private.is_flat(parameter):
                    flats[id(parameter)] = parameter
                elif parameter is not None and not nn.parameter.is_lazy(parameter):
                    # While it computes, FSDP2 may have put a plain local part in a DTensor's place.
                    parameter = stored.get((id(module), name), parameter)
                    local = is_local_shard(parameter, module)
                    trainable, dtype = parameter.requires_grad, parameter.dtype
                    weight = Weight(_shape(parameter), trainable, id(parameter), local, dtype)
                    found.setdefault(id(module), {})[name] = weight
    for flat in flats.values():
        for owner, name, shape, index in private.flattened(flat):
            own = found.setdefault(id(owner), {})
            trainable = own[name].trainable if name in own else flat.requires_grad
            own[name] = Weight(tuple(shape), trainable, (id(flat), index), dtype=flat.dtype)
    return found


def _shape(parameter: torch.Tensor) -> tuple[int, ...]:
    shapes = (true_shape(parameter) for true_shape in declared("weight_shape"))
    return tuple(next(filter(None, shapes), parameter.shape))


def count_parameters(modules: list[nn.Module], tp_size: int) -> tuple[int | None, int | None]:
    """All parameters and the trainable ones; unknown while a lazy module has yet to run."""
    if any(nn.parameter.is_lazy(p) for module in modules for p in module.parameters()):
        return None, None
    distinct = {w.key: w for own in weights(modules).values() for w in own.values()}.values()
    parts: dict[Hashable, int] = {}
    for module in (part for model in modules for part in model.modules()):
        for parts_of in declared("weight_parts"):
            parts.update(parts_of(module).items())
    sizes = [(w.size * parts.get(w.key, tp_size if w.local else 1), w.trainable) for w in distinct]
    return sum(size for size, _ in sizes), sum(size for size, trainable in sizes if trainable)


def holds_experts(module: nn.Module) -> bool:
    return bool(re.search("expert|moe", type(module).__name__, re.I)) or hasattr(module, "experts")


def sliding_window(attention: nn.Module) -> int | None:
    """How many positions an attention module lets a token see, if it sets a limit."""
    own = vars(attention)
    config = own.get("config")
    window = own.get("sliding_window", getattr(config, "sliding_window", None))
    kinds, layer = getattr(config, "layer_types", None), own.get("layer_idx")
    if "sliding_window" not in own and kinds and isinstance(layer, int) and layer < len(kinds):
        window = window if "sliding" in kinds[layer] else None
    if window is None and "sliding_window" not in own:
        window = own.get("sliding_window_size")
    return window if type(window) is int and window > 0 else None
