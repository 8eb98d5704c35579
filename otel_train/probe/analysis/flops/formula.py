"""FLOPs of a transformer stack from its weights' shapes, for when no product can be seen.

It holds where every token meets every matrix once, or its top-k experts. A model that shows
any sign of another shape is refused.
"""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from otel_train.core.work import Term, Uncountable, Work
from otel_train.probe.analysis import structure
from otel_train.probe.analysis.batches import Inputs
from otel_train.probe.analysis.flops import experts
from otel_train.probe.analysis.structure import Weight, is_from_a_known_library, sliding_window
from otel_train.probe.compat import private
from otel_train.probe.library import declared

_ATTENTION = re.compile(r"Attention|Attn|MLA$")
_OUTPUT = re.compile(r"o_proj|out_proj|c_proj|linear_proj|proj|dense|wo|o|out|out_lin|to_out")
_INPUT = re.compile(
    r"(w_?|to_|linear_|c_)?(q|k|v|kv|qkv|attn|query|key|value|query_key_value|in|g|gate|pack)"
    r"(_[ab]|_up|_down|_gate)?(_proj|_lin|_linear|_attn)?(_with_mqa)?",
    re.I,
)
# Settings by which a model runs its layers more than once.
_LOOPS = re.compile(r"(^|_)(loops|cycles|passes|repeats|recursions|ut_steps)$")
_SKIPS = re.compile(r"layer_?drop$")
_SHORTENS = re.compile(r"window|flex|block_mask")
_HEAD = re.compile(r"lm_head|output|output_layer|embed_out|head|unembed\w*")
_SKIPPED = {*private.WRAPPERS.values(), "base_layer"} - {"module"}


class _Node(NamedTuple):
    """One module of the model, with its place in it and its weights."""

    path: tuple[str, ...]
    modules: tuple[nn.Module, ...]  # from the root down to this one
    weights: dict[str, Weight]


def _walk(
    module: nn.Module, weights: structure.Weights, path: tuple[str, ...], above: tuple[Any, ...]
) -> Iterator[_Node]:
    yield _Node(path, (*above, module), weights.get(id(module), {}))
    for name, child in module.named_children():
        below = path if name in _SKIPPED else (*path, name)
        yield from _walk(child, weights, below, (*above, module))


class Formula:
    """A token's FLOPs in the matrices and in attention, worked out on the training thread."""

    def __init__(
        self,
        model: nn.Module,
        *,
        is_stage: bool,
        output_width: int | None,
        input_needs_grad: bool,
        windows: list[int | None],
        inputs: Inputs,
    ) -> None:
        """`windows` are those that its fused attention kernels were seen to be given."""
        self._terms: dict[Term, float] = defaultdict(float)
        self._flowing = input_needs_grad
        self._config = getattr(model, "config", None)
        self._attention: list[tuple[nn.Module, bool, float]] = []
        self._has_head = False
        self._matrices: set[int] = set()
        self._tied = [
            weight
            for embedding in structure.token_embeddings(model)
            for weight in structure.weights([embedding]).get(id(embedding), {}).values()
        ]
        self._ambiguous = not structure.declares_sharding(model)
        self._output_width = output_width
        if getattr(self._config, "is_encoder_decoder", False):
            raise Uncountable("it is an encoder-decoder")
        for name, value in getattr(self._config, "__dict__", {}).items():
            if _LOOPS.search(name) and type(value) is int and value > 1:
                raise Uncountable(f"it has {name}={value}")
            if _SKIPS.search(name) and type(value) is float and value > 0 and model.training:
                raise Uncountable(f"it skips layers at random, with {name}={value}")
        if any(adds(model) for adds in declared("adds_positions")):
            raise Uncountable("its layers also run virtual tokens")
        blocks: dict[tuple[str, ...], list[_Node]] = defaultdict(list)
        for node in _walk(model, structure.weights([model]), (), ()):
            index = next((i for i, part in enumerate(node.path) if part.isdigit()), None)
            blocks[node.path if index is None else node.path[: index + 1]].append(node)
        # Embeddings run first and the head last, in whatever order they were declared.
        self._flowing |= any(
            weight.trainable
            for nodes in blocks.values()
            for node in nodes
            for name, weight in node.weights.items()
            if structure.is_embedding(node.modules[-1])
            or "lora_embedding" in str((*node.path, name))
        )
        loose = []
        for path, nodes in blocks.items():
            if path and path[-1].isdigit():
                self._add_block(nodes)
            else:
                loose += nodes
        self._add_loose(loose)
        layers = getattr(self._config, "num_hidden_layers", len(self._attention))
        if not self._attention or not (is_stage or layers == len(self._attention)):
            raise Uncountable("it is not a plain stack of attention layers")
        if not (self._has_head or is_stage or is_from_a_known_library(model)):
            raise Uncountable("its output head was not found")
        is_known = is_from_a_known_library(model)
        self._add_attention_terms(windows, len(inputs.block_masks), is_known)
        # The whole numbers among the call's arguments, if its windows may have come from them.
        self.numbers = inputs.numbers if any(windows) and not is_known else None

    def _add_attention_terms(self, windows: list[int | None], masks: int, is_known: bool) -> None:
        if masks > 1:
            raise Uncountable("it is not known which layer is given which BlockMask")
        saw_all = len(windows) == len(self._attention)
        for index, (attention, local, flops) in enumerate(self._attention):
            window = (windows[index] if saw_all else None) or sliding_window(attention)
            is_settled = is_known or saw_all or masks or window
            if not is_settled and (any(windows) or _may_be_shortened(attention)):
                raise Uncountable(f"it is not known how far {type(attention).__name__} attends")
            self._terms[Term(True, True, window, local, mask=0 if masks else None)] += flops

    def work(self, tokens: int, length: int) -> Work:
        flops = {t: n * tokens * (length if t.attention else 1) for t, n in self._terms.items()}
        return Work(flops, "formula", self._ambiguous, frozenset(self._matrices))

    def _add_block(self, nodes: list[_Node]) -> None:
        own = [weight for node in nodes for weight in node.weights.values()]
        # A trainable norm is at the block's entrance, though it is often declared last.
        entering = self._flowing or any(w.trainable and len(w.shape) == 1 for w in own)
        self._flowing = entering or any(w.trainable for w in own)
        candidates = [n for n in nodes if _ATTENTION.search(type(n.modules[-1]).__name__)]
        inside = {n.path: [m for m in nodes if n.modules[-1] in m.modules] for n in candidates}
        holders = [n for n in candidates if any(map(_matrices, inside[n.path]))]
        innermost = [
            n for n in holders if not any(n.modules[-1] in o.modules[:-1] for o in holders)
        ]
        first_layer: set[tuple[str, ...]] = set()
        for attention in innermost:
            first_layer |= self._add_attention(attention, inside[attention.path], entering)
        for node in nodes:
            is_first = node.path in first_layer and "lora_B" not in node.path
            for weight in _matrices(node):
                self._add_matrix(node, weight, entering if is_first else self._flowing)

    def _add_attention(self, node: _Node, parts: list[_Node], entering: bool) -> set[Any]:
        """Gives the paths of the projections that read the block's input."""
        attention, depth = node.modules[-1], len(node.path)
        if "cross" in ".".join(node.path).lower():
            raise Uncountable("it has cross-attention")
        named = [(p.path[depth], p) for p in parts if len(p.path) > depth and _matrices(p)]
        inputs = [(name, part) for name, part in named if not _OUTPUT.fullmatch(name)]
        strange = [name for name, _ in inputs if not _INPUT.fullmatch(name)]
        strange += [name for name in node.weights if not re.search("sink|bias|scale", name)]
        if strange:
            raise Uncountable(f"it is not known what {type(attention).__name__}.{strange[0]} does")
        plain = [(name, part) for name, part in named if len(part.path) == depth + 1]
        if outputs := [part for name, part in plain if _OUTPUT.fullmatch(name)]:
            weight = _matrices(outputs[0])[0]
            width = weight.shape[0 if structure.is_a(outputs[0].modules[-1], "Conv1D") else 1]
        elif values := [part for name, part in plain if name == "value"]:
            weight = _matrices(values[0])[0]
            width = weight.shape[0]
        else:
            raise Uncountable(f"the width of {type(attention).__name__} was not found")
        # Latent attention has wider queries and keys than values.
        query_size = getattr(attention, "qk_head_dim", getattr(attention, "q_head_dim", None))
        value_size = getattr(attention, "v_head_dim", None)
        ratio = query_size / value_size if query_size and value_size else 1

        def needs_grad(letter: str) -> bool:
            return entering or any(
                w.trainable
                and (
                    letter in name.removeprefix("w")[:2]
                    or not re.match("w?[qkv]", name)
                    or "qkv" in name
                )
                for name, part in inputs
                for w in part.weights.values()
            )

        query, key, value = map(needs_grad, "qkv")
        flops = 2 * width * (ratio * (1 + query + key) + 1 + (query or key) + value)
        self._attention.append((attention, weight.local, flops))
        return {part.path for _, part in inputs}

    def _add_matrix(self, node: _Node, weight: Weight, input_needs_grad: bool) -> None:
        size: float = weight.size
        routed = next((i for i, part in enumerate(node.path) if experts.is_routed(part)), None)
        if routed is not None:
            if (top_k := experts.top_k(node.modules[::-1])) is None:
                raise Uncountable("the number of experts for each token was not found")
            size *= top_k / _expert_count(node, weight, routed)
        elif len(weight.shape) > 2 and weight.shape[-2:] != _features(node.modules[-1]):
            raise Uncountable(f"{'.'.join(node.path)} is no plain matrix")
        self._matrices.add(weight.size)
        self._terms[Term(local=weight.local)] += (
            2 * size * (1 + weight.trainable + input_needs_grad)
        )

    def _add_loose(self, nodes: list[_Node]) -> None:
        """What lies outside the layers: the head, and perhaps a pooler that sees few tokens."""
        self._flowing |= any(
            w.trainable and len(w.shape) == 1 and "norm" in type(n.modules[-1]).__name__.lower()
            for n in nodes
            for w in n.weights.values()
        )
        stack = sum(self._terms.values())
        for node in nodes:
            # Megatron's tied head has no weight of its own, and is called with the embedding's.
            is_tied = getattr(node.modules[-1], "weight", False) is None
            for weight in self._tied if is_tied else _matrices(node):
                if any(map(_HEAD.fullmatch, node.path)) and "original_module" not in node.path:
                    self._has_head = True
                    # For a chunked loss the model returns hidden states, and the head runs apart.
                    if not weight.shape[0] != weight.shape[-1] == self._output_width:
                        self._add_matrix(node, weight, self._flowing)
                elif 6 * weight.size > 0.002 * stack and "original_module" not in node.path:
                    raise Uncountable(f"it is not known how often {'.'.join(node.path)} runs")


def _may_be_shortened(attention: nn.Module) -> bool:
    """Whether its code, or that of its parts, speaks of something that limits its reach."""
    codes = (inspect.unwrap(type(part).forward).__code__ for part in attention.modules())
    names = (name for code in codes for name in (*code.co_names, *code.co_varnames))
    return any(map(_SHORTENS.search, names))


def _expert_count(node: _Node, weight: Weight, routed: int) -> int:
    if len(weight.shape) > 2:
        return weight.shape[0]
    for module in reversed(node.modules):
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
        if is_list and len(node.path) > routed + 1 and not hasattr(module, "default"):
            return len(list(module.children()))
        if isinstance(count := vars(module).get("num_local_experts"), int):
            return count
    raise Uncountable("the number of experts was not found")


def _matrices(node: _Node) -> list[Weight]:
    module = node.modules[-1]
    if structure.is_embedding(module) or any("lora_embedding" in part for part in node.path):
        return []
    found = [w for name, w in node.weights.items() if len(w.shape) > 1 and "bias" not in name]
    features = _features(module)
    # A quantised layer keeps its matrix packed, or in buffers beside its scales.
    is_plain = any(w.local or (w.dtype.is_floating_point and w.trainable) for w in found)
    is_plain |= any(w.shape[-2:] == features for w in found)
    if features is not None and not is_plain and not list(module.children()):
        return [Weight(features, False, id(module))]
    return found


def _features(module: nn.Module) -> tuple[int, int] | None:
    outputs, inputs = getattr(module, "out_features", None), getattr(module, "in_features", None)
    return (outputs, inputs) if type(outputs) is int and type(inputs) is int else None
