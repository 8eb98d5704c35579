"""How a file in integrations/ declares what we know of one outside library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from otel_train.core.patches import Patch
from otel_train.core.plugins import declared_in
from otel_train.core.versions import Versions
from otel_train.probe.analysis.layout.evidence import Evidence

UNKNOWN_DTYPE = "unknown"


class Trainer(NamedTuple):
    """Where a trainer keeps its progress. It is read in the first forward below `method`.

    The readers are given the method's `self` or, for a plain function, its local variables.
    """

    module: str
    method: str
    steps_done: Callable[[Any], Any]
    total_steps: Callable[[Any], Any]
    # Its own FLOPs for a token of the whole model, which stand in if ours cannot be counted.
    token_flops: Callable[[Any], Any] | None = None
    # A DeviceMesh with named axes that the model does not show, or None.
    mesh: Callable[[Any], Any] | None = None
    # How it was configured, by name. This must not wait for a device or for another rank.
    settings: Callable[[Any], Mapping[str, Any]] | None = None


class StageInput(NamedTuple):
    """What a later pipeline stage is given, where its arguments do not show that."""

    shape: tuple[int, int] | None  # rows and length
    # Into how many parts sequence parallelism has cut it.
    sequence_shards: int = 1


@dataclass(frozen=True)
class Library:
    """Every part is optional. None of them may import the library."""

    # Its hooks are given a Reporter.
    patch: Patch | None = None
    # The releases that it supports. A test holds every file to declaring them.
    versions: Versions | None = None
    trainers: tuple[Trainer, ...] = ()
    # The module and name of each function that makes an optimizer's state with a dummy step.
    primers: tuple[tuple[str, str], ...] = ()
    # Its classes that add nothing to a model's work, and the attribute that holds the model.
    wrappers: Mapping[str, str] = field(default_factory=dict)
    # The model inside one of its own that does add work, as adapters do.
    base_model: Callable[[Any], nn.Module | None] | None = None
    # Whether such a model runs more positions than it is given tokens, as in prompt tuning.
    adds_positions: Callable[[nn.Module], bool] | None = None
    # The names that it puts into a module's path, and that say nothing of the module.
    path_parts: tuple[str, ...] = ()
    # The packages of its models, which are stacks of the kind that the FLOPs formula knows.
    model_packages: tuple[str, ...] = ()
    # What it sets on a module that would lead a copy back to the live model or its trainer.
    live_attributes: tuple[str, ...] = ()
    # The packages whose forward hooks are a part of the model's own forward.
    hook_packages: tuple[str, ...] = ()
    # The true shape of a parameter that it has packed or emptied.
    weight_shape: Callable[[Any], Any] | None = None
    # For a module whose weights are spread over ranks in a way of its own, as experts are: how
    # many ranks hold different parts of each, by the parameter's id.
    weight_parts: Callable[[Any], Mapping[int, int]] | None = None
    # For a layer of its own that runs in FP8 or less: "float8", "float4" or UNKNOWN_DTYPE.
    narrow_dtype: Callable[[nn.Module], str | None] | None = None
    # Adds what it knows of the ranks' roles, given the model and whatever wraps it.
    layout: Callable[[Evidence, list[nn.Module]], None] | None = None
    stage_input: Callable[[Any], StageInput | None] | None = None


@functools.cache
def libraries() -> list[Library]:
    return declared_in("otel_train.probe.integrations", "LIBRARY")


def library_patches() -> list[Patch]:
    """Each with the releases that its library declares."""
    return [replace(each.patch, versions=each.versions) for each in libraries() if each.patch]


@functools.cache
def declared(part: str) -> list[Any]:
    """One of Library's fields, from each library that has it."""
    return [value for library in libraries() if (value := getattr(library, part))]


@functools.cache
def declared_names(part: str) -> frozenset[str]:
    return frozenset(name for names in declared(part) for name in names)
