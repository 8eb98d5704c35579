"""The matrix products inside each torch function, and their forward FLOPs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from otel_train.core.patches import Args, Kwargs, argument


class Product(NamedTuple):
    """Backward costs as much again for each side that depends on a tensor needing a gradient."""

    flops: float
    left: Sequence[Any]
    right: Sequence[Any]
    # For a batched product, which is attention unless a side is a weight: the sizes that may be
    # the number of keys. For a recurrent layer, its length.
    keys: Sequence[int] = ()
    surely_attention: bool = False
    # It is attention that is known to have no mask, causal or other.
    unmasked: bool = False
    # It works on each head or channel by itself, so it is split as the last product's output is.
    is_by_head: bool = False
    # The rest is for a fused attention kernel, as in a Tally and its Term.
    mask: int | None = None
    is_per_key: bool = False
    window: int | None = None
    packed_queries: int | None = None


Rule = Callable[[Args, Kwargs, Any], Iterator[Product]]


def _pair(first: int, names: tuple[str, str], *, batched: bool = False) -> Rule:
    """A product whose left side's last dimension is summed over."""

    def rule(args: Args, kwargs: Kwargs, result: Tensor) -> Iterator[Product]:
        left = argument(args, kwargs, first, names[0])
        right = argument(args, kwargs, first + 1, names[1])
        # An outer product, such as that of rotary frequencies and positions, sums nothing.
        if (depth := left.size(-1)) > 1 or not batched or left.requires_grad or right.requires_grad:
            is_batched = batched and left.dim() > 2 and right.dim() > 2
            keys = (depth, right.size(-1)) if is_batched else ()
            yield Product(2 * result.numel() * depth, [left], [right], keys)

    return rule


_matmul = _pair(0, ("input", "other"), batched=True)


def _reflected(args: Args, kwargs: Kwargs, result: Tensor) -> Iterator[Product]:
    return _matmul(args[::-1], kwargs, result)


def _grouped(args: Args, kwargs: Kwargs, result: Tensor) -> Iterator[Product]:
    """If both sides are matrices, the groups share the dimension that is summed over."""
    left, right = argument(args, kwargs, 0, "input"), argument(args, kwargs, 1, "mat2")
    groups = len(result) if left.dim() == right.dim() == 2 else 1
    yield Product(2 * result.numel() // groups * left.size(-1), [left], [right])


def _summed_batches(args: Args, kwargs: Kwargs, result: Tensor) -> Iterator[Product]:
    left, right = argument(args, kwargs, 1, "batch1"), argument(args, kwargs, 2, "batch2")
    yield Product(2 * left.numel() * right.size(-1), [left], [right])


def _linear_with_loss(args: Args, kwargs: Kwargs, result: Tensor) -> Iterator[Product]:
    data, weight = argument(args, kwargs, 0, "input"), argument(args, kwargs, 1, "linear_weight")
    yield Product(2 * data.numel() // data.size(-1) * weight.numel(), [data], [weight])


def _bilinear(args: Args, kwargs: Kwargs, result: Tensor) -> Iterator[Product]:
    first, second, weight = args[:3]
    yield Product(2 * result.numel() * weight[0].numel(), [first], [weight])
    yield Product(2 * result.numel() * second.size(-1), [first, weight], [second])


def _tensordot(args: Args, kwargs: Kwargs, result: Tensor) -> Iterator[Product]:
    left, right = args[:2]
    depth = math.isqrt(left.numel() * right.numel() // max(result.numel(), 1))
    yield Product(2 * result.numel() * depth, [left], [right])


def _convolution(transposed: bool | None) -> Rule:
    def rule(args: Args, kwargs: Kwargs, result: Tensor) -> Iterator[Product]:
        data, weight = argument(args, kwargs, 0, "input"), argument(args, kwargs, 1, "weight")
        flipped = argument(args, kwargs, 6, "transposed") if transposed is None else transposed
        positions = (data if flipped else result).numel()
        yield Product(2 * positions * math.prod(weight.shape[1:]), [data], [weight])

    return rule


def _attention(args: Args, kwargs: Kwargs, result: Any) -> Iterator[Product]:
    query, key, value = (argument(args, kwargs, *at) for at in enumerate(("query", "key", "value")))
    bias = argument(args, kwargs, 3, "attn_mask")
    # In a jagged batch the rows lie end to end, as in one packed row.
    keys = key.numel() // key.size(1) // key.size(-1) if key.is_nested else key.size(-2)
    pairs = query.numel() // query.size(-1) * keys
    yield Product(2 * pairs * query.size(-1), [query], [key], [keys], True)
    yield Product(2 * pairs * value.size(-1), [query, key, bias], [value], [keys], True)


def _public_attention(args: Args, kwargs: Kwargs, result: Any) -> Iterator[Product]:
    mask, is_causal = argument(args, kwargs, 3, "attn_mask"), argument(args, kwargs, 5, "is_causal")
    for product in _attention(args, kwargs, result):
        yield product._replace(unmasked=mask is None and not is_causal)


def _multi_head(args: Args, kwargs: Kwargs, result: Any) -> Iterator[Product]:
    """F.multi_head_attention_forward, whose inner calls a function mode does not see."""
    sources, width, packed, output = args[:3], args[3], args[5], args[11]
    biases = args[6]
    own = [packed if packed is not None else kwargs.get(f"{n}_proj_weight") for n in "qkv"]
    for source, weight in zip(sources, own, strict=True):
        yield Product(2 * source.numel() * width, [source], [weight])
    query, key, value = ([s, w, biases] for s, w in zip(sources, own, strict=True))
    keys, rows = sources[1].size(0), sources[0].numel() // sources[0].size(-1)
    yield Product(2 * rows * keys * width, query, key, [keys], True)
    yield Product(2 * rows * keys * width, query + key, value, [keys], True)
    yield Product(2 * rows * output.numel(), query + key + value, [output])


def _recurrent(args: Args, kwargs: Kwargs, result: Any) -> Iterator[Product]:
    data = args[0]
    is_packed = isinstance(args[1], Tensor) and not args[1].dtype.is_floating_point
    parameters, bidirectional = (args[3], args[8]) if is_packed else (args[2], args[7])
    matrices = [weight for weight in parameters if weight.dim() == 2]
    per_direction = len(matrices) // (args[5 if is_packed else 4] * (1 + bidirectional))
    lengths = [] if is_packed else [data.size(1 if args[8] else 0)]
    reads_input = {0, per_direction} if bidirectional else {0}
    for index, weight in enumerate(matrices):
        left = [data] if index in reads_input else [data, *parameters]
        yield Product(2 * (data.numel() // data.size(-1)) * weight.numel(), left, [weight], lengths)


def _cell(args: Args, kwargs: Kwargs, result: Any) -> Iterator[Product]:
    data, state = args[:2]
    rows = data.numel() // data.size(-1)
    yield Product(2 * rows * args[2].numel(), [data], [args[2]])
    yield Product(
        2 * rows * args[3].numel(), [state] if isinstance(state, Tensor) else state, [args[3]]
    )


def _einsum(args: Args, kwargs: Kwargs, result: Tensor) -> Iterator[Product]:
    """Contracts from left to right, as torch does unless opt_einsum finds a better order."""
    equation, *operands = args
    operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
    terms, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        output = "." + "".join(letter for letter in terms if terms.count(letter) == 1)
    sized = [_named_sizes(t, o.shape) for t, o in zip(terms.split(","), operands, strict=True)]
    left = sized[0]
    for index, right in enumerate(sized[1:], 1):
        kept = set(output).union(*sized[index + 1 :])
        joint = {name: max(left.get(name, 1), right.get(name, 1)) for name in {*left, *right}}
        shared = {name for name in left if name in right}
        needed = {name: size for name, size in joint.items() if name[0] in kept}
        if summed := [joint[name] for name in shared - needed.keys() if joint[name] > 1]:
            keys = list(joint.values()) if shared & needed.keys() else []
            flops = 2 * math.prod(needed.values()) * math.prod(summed)
            yield Product(flops, operands[:index], [operands[index]], keys)
        left = needed


def _named_sizes(term: str, shape: Sequence[int]) -> dict[str, int]:
    head, dots, tail = term.partition(".")
    hidden = len(shape) - len(head) - len(tail) if dots else 0
    names = [*head, *(f".{hidden - i}" for i in range(hidden)), *tail]
    return dict(zip(names, shape, strict=True))


_BY_NAMES: dict[str, Rule] = {
    "linear": _pair(0, ("input", "weight")),
    "matmul __matmul__ linalg_matmul": _matmul,
    "__rmatmul__": _reflected,
    "mm bmm": _pair(0, ("input", "mat2"), batched=True),
    "mv inner": _pair(0, ("input", "vec")),
    "addmm addmm_ addmv addmv_ _addmm_activation": _pair(1, ("mat1", "mat2")),
    "baddbmm baddbmm_": _pair(1, ("batch1", "batch2"), batched=True),
    "addbmm addbmm_": _summed_batches,
    "_int_mm _scaled_mm _scaled_mm_v2 _weight_int8pack_mm _weight_int4pack_mm "
    "_weight_int4pack_mm_for_cpu grouped_mm_fallback": _pair(0, ("input", "mat2")),
    "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 grouped_mm": _grouped,
    "linear_cross_entropy": _linear_with_loss,
    "bilinear": _bilinear,
    "tensordot": _tensordot,
    "einsum": _einsum,
    "conv1d conv2d conv3d": _convolution(False),
    "conv_transpose1d conv_transpose2d conv_transpose3d": _convolution(True),
    "convolution _convolution": _convolution(None),
    "scaled_dot_product_attention": _public_attention,
    "flex_attention _scaled_dot_product_attention_math _scaled_dot_product_flash_attention "
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable": (
        _attention
    ),
    "multi_head_attention_forward": _multi_head,
    "lstm gru rnn_tanh rnn_relu": _recurrent,
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell": _cell,
}
RULES = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
# Any other operator of torch's that is named like a product, such as a newer version of one above.
WITHOUT_RULE = re.compile(
    r"linalg_multi_dot|_trilinear|\w*(matmul|attention|convolution|conv(\d|_t|_d)|_linear)\w*"
    r"|(\w*_)?(add|h?sp|s|sspadd)?mm(_v\d+)?"
)
