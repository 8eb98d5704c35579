"""A function mode that adds up the products of one forward, and notices what it cannot see."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from otel_train.core import messages
from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.patches import Args, Kwargs, argument
from otel_train.core.work import Precision, Term, Uncountable, Work
from otel_train.probe.analysis.batches import tensors_in
from otel_train.probe.analysis.block_masks import window_of
from otel_train.probe.analysis.flops import audit, experts, fused, kernels
from otel_train.probe.analysis.flops.blind_spots import BlindSpots
from otel_train.probe.analysis.flops.lineage import Lineage, tensors_among
from otel_train.probe.analysis.flops.products import RULES, WITHOUT_RULE, Product
from otel_train.probe.analysis.flops.regions import Region
from otel_train.probe.analysis.flops.shards import WHOLE, Shards
from otel_train.probe.analysis.flops.tallies import Batch, Tally, add_up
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


class Counter(TorchFunctionMode):
    """Counts one call's products, on the thread that makes it. `live` is False on fakes."""

    def __init__(self, model: nn.Module, *, live: bool) -> None:
        super().__init__()
        self.failure: str | None = None
        self.is_off = self.is_in_call = False
        self.blind_spots = BlindSpots()
        # What tells each BlockMask among the call's arguments from the others.
        self.block_masks: Sequence[Any] = ()
        # One call of each compiled function that it ran, by the function's code.
        self.regions: dict[Any, Region] = {}
        self.tallies: list[Tally] = []
        # What was seen that decides how the call may be counted, even after a failure.
        self.reads_data = self.packs_sequences = self.has_own_mask = False
        # The last thing that it did was to ask a tensor for its truth, and get no answer.
        self.branches_on_data = False
        self.first_rows: int | None = None  # how many positions met the first weight
        self._rows: int | None = None  # and the last
        self._lineage = Lineage()
        self.unknown_kernels = fused.UnknownKernels(self._lineage)
        self._shards = Shards(model, live=live)
        self._experts = dict(experts.find_experts(model))
        self._live = live
        self._matrices: set[int] = set()
        # The class of each attention layer that ran, by its id. None once its attention was seen.
        self._attention_layers: dict[int, str | None] = {}
        # The running custom Function that was charged as one kernel, and its number of tallies.
        self._kernel: FrameType | None = None
        self._kernel_tallies = 0
        self._by_node: dict[Any, list[Tally]] = defaultdict(list)
        self._handles: list[Any] = []
        self._trains_without_grad = self._has_drawn = False
        self._communicates = self._exchanges_tokens = False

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
            name = getattr(func, "__name__", "an operator")
            self._try(name, self._see, func, args, kwargs or {}, result)
        return result

    def _try(self, name: str, see: Callable[..., None], *arguments: Any) -> None:
        try:
            see(*arguments)
        except Uncountable as reason:
            self.failure = self.failure or str(reason)
        except Exception as error:
            pass_on_interruption()
            cause = messages.describe(error)
            self.failure = self.failure or f"{name} was called in an unknown way ({cause})"

    def _see(self, func: Callable[..., Any], args: Args, kwargs: Kwargs, result: Any) -> None:
        name = getattr(func, "__name__", "").partition(".")[0]
        inputs = tensors_among((*args, *kwargs.values()))
        hidden = private.in_custom_function()
        if name == "__get__" and not isinstance(result, Tensor) and not hidden:
            return
        self._note_reads(name, args, inputs)
        # A collective that gives no tensor has written its result into its first argument.
        is_in_place = _COLLECTIVE.search(name) and not tensors_among([result])
        self._lineage.note(name, inputs, inputs[:1] if is_in_place else result, hidden)
        if name in RULES and any(t.layout not in _DENSE for t in inputs):
            raise Uncountable(f"a {name} is sparse")
        is_in_known_kernel = hidden and self._see_function()
        if not hidden:
            self._kernel = None  # or its frame would keep its tensors
        if (rule := RULES.get(name)) is not None and result is not NotImplemented:
            if is_in_known_kernel:  # its products can be seen, and count in its place
                del self.tallies[-self._kernel_tallies :]
                self._kernel_tallies = 0
            products = list(rule(args, kwargs, result))
            if name == "flex_attention":
                products = self._masked(products, args[1], args[4])
            self._tally(name, products, result)
        elif _COLLECTIVE.search(name):
            self._communicates = True
            if "all_to_all" in name:
                layers = {id(expert.layer) for expert in self._experts.values()}
                self._exchanges_tokens |= any(id(m) in layers for m in stack.running_modules())
        elif (is_torchs := WITHOUT_RULE.fullmatch(name)) or private.is_custom_operator(func):
            arguments = private.operator_arguments(func, args, kwargs)
            if is_in_known_kernel:
                return
            if (known := kernels.products_of(str(func), arguments)) is not None:
                self._tally(str(func), known, result)
            elif is_torchs:
                raise Uncountable(f"the operator {name} is not known")
            else:
                self.unknown_kernels.see_operator(str(func), arguments)
        elif name == "backward" and self._trains_without_grad:
            raise Uncountable("it runs its layers without gradients, to run them again later")

    def _see_function(self) -> bool:
        """Whether the custom Function that is running has been charged as one kernel."""
        if self._kernel is not None and self._kernel in stack.frames():
            return self._kernel_tallies > 0
        module, function = fused.whereabouts()
        self._kernel = None
        if function is None or module is None:
            return False
        # What it does with a weight is either charged, or found to be of unknown cost.
        self._lineage.use((arguments := function.arguments()).values())
        if (known := kernels.products_of(function.name, arguments)) is None:
            self.unknown_kernels.see_function(module, function)
            return False
        self._tally(function.name, known, None)
        self._kernel, self._kernel_tallies = function.frame, len(known)
        return True

    def see_region(self, region: Region) -> None:
        """A compiled function is about to run, out of this mode's sight."""
        self._try("a compiled function", self._see_region, region)

    def _see_region(self, region: Region) -> None:
        given = [*region.args, *region.kwargs.values()]
        if region.is_flex_attention:
            mask = argument(region.args, region.kwargs, 4, "block_mask")
            products = list(RULES["flex_attention"](region.args[:3], region.kwargs, None))
            parts = mask.as_tuple() if hasattr(mask, "as_tuple") else mask
            self._tally("flex_attention", self._masked(products, products[0].right[0], parts), None)
        elif region.code not in self.regions:
            self.regions[region.code] = region.without_data()
        # If it turns out to hold a product, the call is counted in another way.
        modules = [value for value in given if isinstance(value, nn.Module)]
        self._lineage.use([*given, *(p for module in modules for p in module.parameters())])

    def _note_reads(self, name: str, args: Args, inputs: list[Tensor]) -> None:
        self.packs_sequences |= name == private.PACK_OPERATOR
        self._has_drawn |= name.startswith(("rand", "bernoulli"))
        self.reads_data |= (
            bool(_READS_DATA.fullmatch(name))
            or (name == "__bool__" and self._has_drawn)
            or (name == "where" and len(args) == 1)
            or (name == "repeat_interleave" and len(inputs) > 1)
            or (name == "__getitem__" and any(t.dtype is torch.bool for t in inputs[1:]))
        )

    def _masked(self, products: list[Product], key: Tensor, parts: Any) -> list[Product]:
        """With the number of the call's BlockMask that has these parts, if any has."""
        for index, mask in enumerate(self.block_masks):
            if any(part is mask.kv_num_blocks for part in parts or ()):
                window = window_of(mask)
                return [product._replace(mask=index, window=window) for product in products]
        # With no mask, torch makes one of a single block that lets everything through.
        is_open = parts is None or (parts[-1].__name__ == "noop_mask" and parts[-2] >= key.size(-2))
        self.has_own_mask |= not is_open
        return products

    def _tally(self, name: str, products: list[Product], result: Any) -> None:
        module, function = fused.whereabouts()
        self.unknown_kernels.see_product(module, function)
        if function is not None and re.search("loss|entropy|jsd", function.name, re.I):
            raise Uncountable(f"{function.name} mixes forward and backward products")
        outputs = tensors_among([result])
        nodes = [node for t in outputs if (node := private.base_of(t).grad_fn) is not None]
        for product in products:
            if not isinstance(product.flops, int):
                raise Uncountable(f"the size of a {name} depends on the data")
            sides = self._sides_with_grad(product, function)
            if not private.in_custom_function() and not torch.is_grad_enabled():
                self._trains_without_grad, sides = self._trains_without_grad or sides > 0, 0
            operand = product.left[0]
            output = outputs[0] if outputs else operand
            # Under autocast the operands are cast inside the call, so only the result tells.
            narrow = operand.is_floating_point() and operand.element_size() == 1
            tally = Tally(product.flops, sides, Term(), (operand if narrow else output).dtype)
            tally.keys = product.keys
            self._classify(tally, name, product, module, output)
            self._lineage.use([*product.left, *product.right])
            self.tallies.append(tally)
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
            return max(sum(needs), found)  # inside a checkpoint, they may not say so
        if found < min(sum(needs), 2):
            raise Uncountable(f"it is not known what the backward of {function.name} computes")
        return found

    def _classify(
        self, tally: Tally, name: str, product: Product, module: nn.Module | None, output: Tensor
    ) -> None:
        """Fill in what kind of work it is, and whose."""
        left, right = product.left[0], product.right[0]
        weight = next((t for t in (right, left) if self._lineage.is_weight(t)), None)
        running, shards = stack.running_modules(), self._shards
        is_plain = not hasattr(output, "placements")
        for layer in filter(audit.is_attention, running):
            self._attention_layers.setdefault(id(layer), type(layer).__name__)
            if weight is None or product.surely_attention:
                self._attention_layers[id(layer)] = None
        if product.surely_attention or (len(product.keys) > 1 and weight is None):
            window = product.window or next(filter(None, map(sliding_window, running[:2])), None)
            tally.term = Term(
                attention=True,
                window=window or kernels.window_on_stack(),
                local=shards.heads_are_local and is_plain,
                mask=product.mask,
                unmasked=product.unmasked,
            )
            tally.rows = self._rows
            tally.is_per_key, tally.packed_queries = product.is_per_key, product.packed_queries
            return
        # A weight that has come through a custom Function, as in `to_local`, is not known for one.
        matrix = right if weight is None else weight
        cut = (
            WHOLE
            if weight is None
            else shards.cut_of(weight, self._lineage.sources(weight), module)
        )
        if (expert := self._experts.get(id(module))) is not None and matrix.dim() > 1:
            tally.is_expert, tally.routed = True, experts.routed_cost(expert, matrix, cut.parts)
        is_local = shards.heads_are_local if product.is_by_head else cut.parts != 1
        tally.term = Term(local=is_local and is_plain, convolution="conv" in name)
        if product.is_by_head:
            return
        shards.see_product(cut, output)
        # It may be a slice of a larger parameter.
        self._matrices |= {matrix.numel(), private.base_of(matrix).numel()}
        if weight is not left and left.dim() > 1:
            tally.rows = self._rows = left.numel() // max(left.size(-1), 1)
            if self.first_rows is None and name == "linear":
                self.first_rows = tally.rows

    def unhook(self) -> None:
        """Give up on seeing the backward, and take every product to be reached."""
        while self._handles:
            self._handles.pop().remove()
        for tally in self.tallies:
            tally.reached = None

    def reach_from(self, outputs: Iterable[Tensor]) -> None:
        """For a run on fake tensors, which has no backward: follow the graph as one would."""
        for node in self.blind_spots.nodes_behind(outputs):
            for tally in self._by_node.get(node, ()):
                tally.reach(None)

    def check_output(self, model: nn.Module, output: Any) -> None:
        """Hold what was seen against the autograd graph that the call has left."""
        self.blind_spots.end()
        self._kernel = None
        nodes = list(self.blind_spots.nodes_behind(tensor for _, tensor in tensors_in(output)))
        if self.failure is None and (name := self.blind_spots.product_among(nodes)):
            self.failure = f"it runs {name} in TorchScript or C++"
        self._lineage.use(tensor for _, tensor in tensors_in(output))
        self.failure = self.problem() or audit.uncharged_matrix(model, nodes, self._lineage.used)
        if self.failure is None and (
            layer := max(filter(None, self._attention_layers.values()), default=None)
        ):
            self.failure = f"{layer} attends with an operator that cannot be seen"

    def is_batch_first(self, sizes: tuple[int, ...]) -> bool | None:
        """Which of an input's first two sizes the sequence layers took for the length."""
        if len(sizes) < 2 or sizes[0] == sizes[1]:
            return None
        lengths = {tally.keys[0] for tally in self.tallies if len(tally.keys) == 1}
        return sizes[0] not in lengths or sizes[1] in lengths

    def windows(self) -> set[int | None]:
        return {tally.term.window for tally in self.tallies}

    def problem(self) -> str | None:
        return VARIES if self.packs_sequences else self.failure or self.unknown_kernels.problem()

    def work(self, batch: Batch, *, backward_seen: bool = False) -> Work:
        flops = add_up(
            self.tallies,
            batch,
            exchanges_tokens=self._exchanges_tokens,
            backward_seen=backward_seen,
        )
        ambiguous = self._communicates and not self._shards.are_declared
        source = "observed" if self._live else "twin"
        return Work(flops, source, ambiguous, frozenset(self._matrices))

    def precision(self) -> Precision | None:
        """That of most of the products that were seen."""
        flops: dict[Precision, float] = defaultdict(float)
        for tally in self.tallies:
            kind = Precision(name_of(tally.dtype), tally.term.convolution)
            flops[kind] += tally.flops * (1 + tally.sides)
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
