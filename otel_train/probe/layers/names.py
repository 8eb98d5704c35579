"""Cuts a model into layers: the blocks of its repeated stacks, and the modules beside them."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from otel_train.probe.analysis.structure import original_class, unwrap


class LayerNames:
    """Names each parameter's layer, on the training thread.

    Paths are those of `named_modules()`, without what wrappers such as FSDP's add to them.
    """

    def __init__(self, models: list[nn.Module], pp_rank: int) -> None:
        # For each module: its layer or, if it lies above the layers, the start of its own path.
        self._places: dict[nn.Module, tuple[str, bool]] = {}
        stages = [list(_cut(model, "")) for model in models]
        names = [path for stage in stages for _, path, is_layer in stage if is_layer]
        clash = len(set(names)) < len(names)
        for index, stage in enumerate(stages):
            prefix = f"pp{pp_rank}.{index}/" if clash else ""
            for module, path, is_layer in stage:
                for part in module.modules() if is_layer else (module,):
                    self._places.setdefault(part, (prefix + path, is_layer))

    def of(self, owner: nn.Module, parameter: str) -> str | None:
        """A parameter that is in no layer, such as a class token, stands for itself."""
        if (place := self._places.get(owner)) is None:
            return None
        return place[0] if place[1] else place[0] + parameter


def _cut(module: nn.Module, path: str) -> Iterator[tuple[nn.Module, str, bool]]:
    yield module, path, False
    is_stack = _is_stack(module)
    for name, child in module.named_children():
        inner = unwrap(child)
        if not _is_list(inner) and (is_stack or not any(map(_is_stack, inner.modules()))):
            yield child, path + name, True
        else:
            yield from _cut(inner, f"{path}{name}.")


def _is_list(module: nn.Module) -> bool:
    """A ModuleList, or what stands in for one in a pipeline's stage."""
    names = [name for name, _ in module.named_children()]
    return bool(names) and not isinstance(module, nn.Sequential) and all(map(str.isdigit, names))


def _is_stack(module: nn.Module) -> bool:
    if not isinstance(module, nn.Sequential):
        return _is_list(module)
    return len(module) > 1 and len({original_class(unwrap(child)) for child in module}) == 1
