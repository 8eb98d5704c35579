"""A function mode that adds up the products of one forward, and notices what it cannot see."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from otel_train.core import messages
from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.patches import Args, Kwargs
from otel_train.core.work import Precision, Term, Uncountable, Work
from otel_train.probe.analysis import structure
from otel_train.probe.analysis.flops import fused
from otel_train.probe.analysis.flops.blind_spots import BlindSpots
from otel_train.probe.analysis.flops.lineage import Lineage, tensors_among
from otel_train.probe.analysis.flops.products import RULES, WITHOUT_RULE, Product
from otel_train.probe.analysis.precision import name_of
from otel_train.probe.analysis.structure import sliding_window
from otel_train.probe.compat import private, stack

_COLLECTIVE = re.compile(r"all_reduce|allreduce|all_gather|reduce_scatter|all_to_all")
# They let a tensor's values decide a size.
_READS_DATA = re.compile(
    r"nonzero|argwhere|masked_select|_?unique\w*|item|tolist|numpy|__int__|__index__"
)
_DENSE = (torch.strided, torch.jagged)
VARIES = "its work changes from call to call at one input shape"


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
        self.is_off = self.is_in_call = False
        self.blind_spots = BlindSpots()
        # What tells each BlockMask among the call's arguments from the others.
        self.block_masks: Sequence[Tensor] = ()
        # What was seen that decides how the call may be counted, even after a failure.
        self.reads_data = self.packs_sequences = self.has_own_mask = False
        # The last thing that it did was to ask a tensor for its truth, and get no answer.
        self.branches_on_data = False
        self.first_rows: int | None = None  # how many positions met the first weight
        self._lineage = Lineage()
        self.kernels = fused.FusedKernels(self._lineage)
        self._live = live
        self._tallies: list[_Tally] = []
        self._by_node: dict[Any, list[_Tally]] = defaultdict(list)
        self._handles: list[Any] = []
        self._heads_are_local = self._trains_without_grad = self._has_drawn = False
        self._sharding_is_declared = self._communicates = self._exchanges_tokens = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        self.blind_spots.end()
        if type(func) is FunctionType and not private.mode_count() and set(types) <= {Tensor}:
            kwargs = _with_dropped_arguments(func, args, kwargs or {})
        try:
            self.is_in_call = True
            self.branches_on_data = getattr(func, "__name__", None) == "__bool__"
            result = func(*args, **(kwargs or {}))
            self.branches_on_data = False
        finally:
            self.is_in_call = False
            self.blind_spots.begin()
        if not self.is_off:
            try:
                self._see(func, args, kwargs or {}, result)
            except Uncountable as reason:
                self.failure = self.failure or str(reason)
            except Exception as error:
                pass_on_interruption()
                name, cause = getattr(func, "__name__", "an operator"), messages.describe(error)
                self.failure = self.failure or f"{name} was called in an unknown way ({cause})"
        return result

    def _see(self, func: Callable[..., Any], args: Args, kwargs: Kwargs, result: Any) -> None:
        name = getattr(func, "__name__", "").partition(".")[0]
        inputs = tensors_among((*args, *kwargs.values()))
        hidden = private.in_custom_function()
        if name == "__get__" and not isinstance(result, Tensor) and not hidden:
            return
        self._note_reads(name, args, inputs)
        self._lineage.note(name, inputs, result, hidden)
        if name in RULES and any(t.layout not in _DENSE for t in inputs):
            raise Uncountable(f"a {name} is sparse")
        if (rule := RULES.get(name)) is not None and result is not NotImplemented:
            mask = self._block_mask(args) if name == "flex_attention" else None
            self._tally(name, list(rule(args, kwargs, result)), result, hidden, mask)
        elif _COLLECTIVE.search(name):
            self._communicates = True
            self._exchanges_tokens |= "all_to_all" in name
        elif WITHOUT_RULE.fullmatch(name):
            self.kernels.see_operator(func, args, kwargs)
            raise Uncountable(f"the operator {name} is not known")
        elif private.is_custom_operator(func):
            self.kernels.see_operator(func, args, kwargs)
        elif name == "backward" and self._trains_without_grad:
            raise Uncountable("it runs its layers without gradients, to run them again later")
        elif hidden:
            self.kernels.see_function()

    def _note_reads(self, name: str, args: Args, inputs: list[Tensor]) -> None:
        self.packs_sequences |= name == "_pack_padded_sequence"
        self._has_drawn |= name.startswith(("rand", "bernoulli"))
        self.reads_data |= (
            bool(_READS_DATA.fullmatch(name))
            or (name == "__bool__" and self._has_drawn)
            or (name == "where" and len(args) == 1)
            or (name == "repeat_interleave" and len(inputs) > 1)
            or (name == "__getitem__" and any(t.dtype is torch.bool for t in inputs[1:]))
        )

    def _block_mask(self, args: Args) -> int | None:
        """Which of the call's BlockMasks this flex_attention was given."""
        parts = args[4]
        for index, mask in enumerate(self.block_masks):
            if any(part is mask for part in parts):
                return index
        # With no mask, torch makes one of a single block that lets everything through.
        is_open = parts[-1].__name__ == "noop_mask" and parts[-2] >= args[1].size(-2)
        self.has_own_mask |= not is_open
        return None

    def _tally(
        self, name: str, products: list[Product], result: Any, hidden: bool, mask: int | None
    ) -> None:
        module, function = fused.whereabouts()
        self.kernels.see_product(module, function)
        if self._exchanges_tokens and any(map(structure.holds_experts, stack.running_modules())):
            raise Uncountable("its experts work on other ranks' tokens")
        if function is not None and re.search("loss|entropy|jsd", function.name, re.I):
            raise Uncountable(f"{function.name} mixes forward and backward products")
        outputs = tensors_among([result])
        output = outputs[0]
        nodes = [node for t in outputs if (node := private.base_of(t).grad_fn) is not None]
        for product in products:
            if not isinstance(product.flops, int):
                raise Uncountable(f"the size of a {name} depends on the data")
            sides = self._sides_with_grad(product, function)
            if not hidden and not torch.is_grad_enabled():
                self._trains_without_grad, sides = self._trains_without_grad or sides > 0, 0
            term = self._term(product, module, output)._replace(mask=mask)
            operand = product.left[0]
            if self.first_rows is None and name == "linear":
                self.first_rows = operand.numel() // max(operand.size(-1), 1)
            # Under autocast the operands are cast inside the call, so only the result tells.
            narrow = operand.is_floating_point() and operand.element_size() == 1
            tally = _Tally(name, product, sides, term, (operand if narrow else output).dtype)
            self._tallies.append(tally)
            for node in nodes:
                tally.reached = False
                if self._live:  # no reference to the node, which would keep the graph alive
                    self._handles.append(node.register_prehook(tally.reach))
                else:
                    self._by_node[node].append(tally)

    def _sides_with_grad(self, product: Product, function: fused.Function | None) -> int:
        lineage, sides = self._lineage, (product.left, product.right)
        found = sum(any(map(lineage.needs_grad, side)) for side in sides)
        if function is None or not any(lineage.is_from_kernel(side[0]) for side in sides):
            return found
        # A kernel has quantised a side, so only the Function's own inputs tell what it needs.
        if len(needs := function.matrices_needing_grad()) == 2:
            return sum(needs)
        if found < min(sum(needs), 2):
            raise Uncountable(f"it is not known what the backward of {function.name} computes")
        return found

    def _term(self, product: Product, module: nn.Module | None, output: Tensor) -> Term:
        weights = [t for t in (product.right[0], product.left[0]) if self._lineage.is_weight(t)]
        is_distributed = hasattr(output, "placements")
        if product.surely_attention or (len(product.keys) > 1 and not weights):
            windows = map(sliding_window, stack.running_modules()[:2])
            return Term(
                attention=True,
                window=next(filter(None, windows), None) or fused.window_on_stack(),
                local=self._heads_are_local and not is_distributed,
                unmasked=product.unmasked,
            )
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
        """For a run on fake tensors, which has no backward: follow the graph as one would."""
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

    def windows(self) -> set[int | None]:
        return {tally.term.window for tally in self._tallies}

    def problem(self) -> str | None:
        return VARIES if self.packs_sequences else self.failure or self.kernels.problem()

    def work(self, length: int | None, *, backward_seen: bool = False) -> Work:
        """With `backward_seen`, a product that no gradient reached costs its forward alone."""
        flops: dict[Term, float] = defaultdict(float)
        for tally in self._tallies:
            unreached = backward_seen and tally.reached is False
            amount = tally.forward + (0 if unreached else tally.backward)
            term = tally.term
            if term.attention:
                term = term._replace(over_row=True) if length in tally.keys else term
                term = term if term.over_row else term._replace(window=None)
            term = term._replace(convolution="conv" in tally.name)
            flops[term] += amount
        ambiguous = self._communicates and not self._sharding_is_declared
        source = "observed" if self._live else "twin"
        return Work(dict(flops), source, ambiguous)

    def precision(self) -> Precision | None:
        """That of most of the products that were seen."""
        flops: dict[Precision, float] = defaultdict(float)
        for tally in self._tallies:
            flops[Precision(name_of(tally.dtype), "conv" in tally.name)] += (
                tally.forward + tally.backward
            )
        return max(flops, key=flops.__getitem__, default=None)


def _with_dropped_arguments(function: FunctionType, args: Args, kwargs: Kwargs) -> Kwargs:
    """Some of torch's functions hand a mode only some of their arguments, as F.l1_loss does.

    The function's own frame is still on the stack, below `handle_torch_function`, and has them.
    """
    code, frame = function.__code__, sys._getframe(2).f_back
    names = code.co_varnames[len(args) : code.co_argcount]
    names += code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    dropped = [name for name in names if name not in kwargs]
    if not dropped or frame is None or frame.f_code is not code:
        return kwargs
    return {**kwargs, **{name: frame.f_locals[name] for name in dropped}}
