"""A function mode that adds up the products of one forward, and notices what it cannot see."""

from __future__ import annotations

import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from otel_train import messages
from otel_train.capture import model as structure
from otel_train.capture import private
from otel_train.capture.flops.blind_spots import BlindSpots
from otel_train.capture.flops.products import RULES, WITHOUT_RULE, Product
from otel_train.capture.flops.work import Term, Uncountable, Work, sliding_window
from otel_train.capture.patches import Args, Kwargs

_HEAVY = re.compile(r"attn|attention|flash|gemm|matmul|mm\b|linear|conv|moe|scan|ssd|delta", re.I)
_COLLECTIVE = re.compile(r"all_reduce|allreduce|all_gather|reduce_scatter|all_to_all")
_DENSE = (torch.strided, torch.jagged)
_LOOKUPS = ("embedding", "embedding_bag", "detach")


class _Mark(NamedTuple):
    """What autograd does not say of a tensor."""

    tensor: weakref.ref[Tensor]
    weight: bool  # made from parameters alone
    # Inside a custom Function, such as a reentrant checkpoint, requires_grad does not spread.
    needs_grad: bool


class _Tally:
    __slots__ = ("backward", "dtype", "forward", "keys", "name", "reached", "term")

    def __init__(self, name: str, product: Product, sides: int, term: Term, dtype: Any) -> None:
        self.name, self.term, self.dtype, self.keys = name, term, dtype, product.keys
        self.forward, self.backward = product.flops, product.flops * sides
        # False while its autograd node has yet to run; None where there is no node to ask.
        self.reached: bool | None = None

    def reach(self, _: Any) -> None:
        self.reached = True


class Counter(TorchFunctionMode):
    def __init__(self, *, live: bool) -> None:
        super().__init__()
        self.failure: str | None = None
        self.blind_spots = BlindSpots()
        self._live = live
        self._tallies: list[_Tally] = []
        self._by_node: dict[Any, list[_Tally]] = defaultdict(list)
        self._handles: list[Any] = []
        self._marks: dict[int, _Mark] = {}
        # Modules that seem to have done heavy work out of our sight, and those seen doing it.
        self._suspects: dict[int, str] = {}
        self._cleared: set[int] = set()
        self._heads_are_local = False
        self._sharding_is_declared = self._communicates = self._exchanges_tokens = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        self.blind_spots.end()
        try:
            result = func(*args, **(kwargs or {}))
        finally:
            self.blind_spots.begin()
        if self.failure is None:
            try:
                self._see(func, args, kwargs or {}, result)
            except Uncountable as reason:
                self.failure = str(reason)
            except Exception as error:
                name = getattr(func, "__name__", "an operator")
                self.failure = f"{name} was called in an unknown way ({messages.describe(error)})"
        return result

    def _see(self, func: Callable[..., Any], args: Args, kwargs: Kwargs, result: Any) -> None:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "__get__" and not isinstance(result, Tensor):
            return
        inputs = _tensors((*args, *kwargs.values()))
        hidden = private.in_custom_function()
        if name in RULES and any(t.layout not in _DENSE for t in inputs):
            raise Uncountable(f"a {name} is sparse")
        if (rule := RULES.get(name)) is not None and result is not NotImplemented:
            self._tally(name, list(rule(args, kwargs, result)), result, hidden)
        elif _COLLECTIVE.search(name):
            self._communicates = True
            self._exchanges_tokens |= "all_to_all" in name
        elif WITHOUT_RULE.fullmatch(name):
            raise Uncountable(f"the operator {name} is not known")
        elif "._ops" in (getattr(func, "__module__", "") or "") and _HEAVY.search(str(func)):
            raise Uncountable(f"the operator {func} is not known")
        elif hidden:
            self._suspect(inputs)
        floats = [t for t in inputs if t.is_floating_point() or isinstance(t, nn.Parameter)]
        if not floats or name in _LOOKUPS[:2]:
            weight = False
        else:
            is_lookup = len(floats) < len(inputs) and floats[0].dim() < 3 and name == "__getitem__"
            weight = not is_lookup and all(map(self._is_weight, floats))
        needs_grad = hidden and name != "detach" and any(map(self._needs_grad, floats))
        if weight or needs_grad:
            # Not a parameter itself: one that is weakly referred to cannot be swapped.
            for output in (t for t in _tensors([result]) if not isinstance(t, nn.Parameter)):
                mark = _Mark(weakref.ref(output), weight, needs_grad and output.is_floating_point())
                self._marks[id(output)] = mark

    def _mark(self, tensor: Tensor) -> _Mark | None:
        mark = self._marks.get(id(tensor))
        return mark if mark is not None and mark.tensor() is tensor else None

    def _is_weight(self, tensor: Tensor) -> bool:
        mark = self._mark(tensor)
        return isinstance(private.base_of(tensor), nn.Parameter) or bool(mark and mark.weight)

    def _needs_grad(self, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor):
            return False
        if tensor.requires_grad:
            return True
        mark = self._mark(tensor)
        return mark is not None and mark.needs_grad and not torch.is_grad_enabled()

    def _suspect(self, inputs: list[Tensor]) -> None:
        """Look out for a fused kernel: a custom Function that runs no product that we can see."""
        module, function = _whereabouts()
        if function is None or module is None:
            return
        takes_matrix = any(isinstance(t, nn.Parameter) and t.dim() > 1 for t in inputs)
        named_heavy = _HEAVY.search(function) and not re.search("norm|rot|rope|pad", function, re.I)
        if named_heavy or (takes_matrix and not structure.is_embedding(module)):
            where = f"{function} in {type(module).__name__} runs a fused kernel"
            self._suspects.setdefault(id(module), where)

    def _tally(self, name: str, products: list[Product], result: Any, hidden: bool) -> None:
        module, function = _whereabouts()
        self._cleared.add(id(module))
        if self._exchanges_tokens and any(map(_holds_experts, private.running_modules())):
            raise Uncountable("its experts work on other ranks' tokens")
        if function is not None and re.search("loss|entropy|jsd", function, re.I):
            raise Uncountable(f"{function} mixes forward and backward products")
        outputs = _tensors([result])
        output = outputs[0]
        nodes = [node for t in outputs if (node := private.base_of(t).grad_fn) is not None]
        for product in products:
            sides = [product.left, product.right]
            if not isinstance(product.flops, int):
                raise Uncountable(f"the size of a {name} depends on the data")
            with_grad = sum(any(map(self._needs_grad, side)) for side in sides)
            differentiable = hidden or torch.is_grad_enabled()
            term = self._term(product, module, output)
            operand = product.left[0]
            # Under autocast the operands are cast inside the call, so only the result tells.
            narrow = operand.is_floating_point() and operand.element_size() == 1
            tally = _Tally(
                name,
                product,
                with_grad * differentiable,
                term,
                (operand if narrow else output).dtype,
            )
            self._tallies.append(tally)
            for node in nodes:
                tally.reached = False
                if self._live:  # no reference to the node, which would keep the graph alive
                    self._handles.append(node.register_prehook(tally.reach))
                else:
                    self._by_node[node].append(tally)

    def _term(self, product: Product, module: nn.Module | None, output: Tensor) -> Term:
        weights = [t for t in (product.right[0], product.left[0]) if self._is_weight(t)]
        is_distributed = hasattr(output, "placements")
        if product.surely_attention or (len(product.keys) > 1 and not weights):
            window = None if module is None else sliding_window(module)
            if module is not None and window is None:
                window = next(
                    filter(None, map(sliding_window, private.running_modules()[:2])), None
                )
            return Term(True, False, window, self._heads_are_local and not is_distributed)
        weight = next(iter(weights), None)
        # Megatron hands its linear Function the parameter, and multiplies by a view of it.
        local = weight is not None and structure.is_local_shard(private.base_of(weight), module)
        if is_distributed:
            last = (-1, output.dim() - 1)
            if any(getattr(p, "dim", None) in last for p in output.placements):  # type: ignore[attr-defined]
                self._heads_are_local = True
            elif any(p.is_partial() for p in output.placements):  # type: ignore[attr-defined]
                self._heads_are_local = False
        elif local:
            self._heads_are_local = "Row" not in type(module).__name__
        self._sharding_is_declared |= local or is_distributed
        return Term(local=local and not is_distributed)

    def unhook(self) -> None:
        """Give up on seeing the backward, and take every product to be reached."""
        while self._handles:
            self._handles.pop().remove()
        for tally in self._tallies:
            tally.reached = None

    def reach_from(self, outputs: Iterable[Tensor]) -> None:
        """For a twin, which runs no backward: follow the graph as one would."""
        for node in self.blind_spots.nodes_behind(outputs):
            for tally in self._by_node.get(node, ()):
                tally.reach(None)

    def check_output(self, output: Any) -> None:
        if self.failure is None and (name := self.blind_spots.product_behind(output)):
            self.failure = f"it runs {name} in TorchScript or C++"

    def is_batch_first(self, sizes: tuple[int, ...]) -> bool | None:
        """Which of an input's first two sizes the sequence layers took for the length."""
        if len(sizes) < 2 or sizes[0] == sizes[1]:
            return None
        lengths = {tally.keys[0] for tally in self._tallies if len(tally.keys) == 1}
        return sizes[0] not in lengths or sizes[1] in lengths

    def problem(self) -> str | None:
        unseen = (why for module, why in self._suspects.items() if module not in self._cleared)
        return self.failure or next(unseen, None)

    def work(self, length: int | None, *, backward_seen: bool = False) -> Work:
        """With `backward_seen`, a product that no gradient reached costs its forward alone."""
        flops: dict[Term, float] = defaultdict(float)
        by_kind: dict[tuple[Any, bool], float] = defaultdict(float)
        for tally in self._tallies:
            unreached = backward_seen and tally.reached is False
            amount = tally.forward + (0 if unreached else tally.backward)
            term = tally.term
            if term.attention:
                term = term._replace(over_row=True) if length in tally.keys else term
                term = term if term.over_row else term._replace(window=None)
            term = term._replace(convolution="conv" in tally.name)
            flops[term] += amount
            by_kind[tally.dtype, term.convolution] += amount
        dtype, convolutional = max(by_kind, key=by_kind.__getitem__, default=(None, False))
        ambiguous = self._communicates and not self._sharding_is_declared
        source = "observed" if self._live else "twin"
        return Work(dict(flops), source, dtype, convolutional, ambiguous)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _whereabouts() -> tuple[nn.Module | None, str | None]:
    """The innermost running module, and the custom Function that it has called, if any."""
    module, functions = private.whereabouts()
    return module, next((name for name in functions if "checkpoint" not in name.lower()), None)


def _holds_experts(module: nn.Module) -> bool:
    return bool(re.search("expert|moe", type(module).__name__, re.I)) or hasattr(module, "experts")
