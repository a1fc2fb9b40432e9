"""torch's operators as nodes, with the arguments that its dispatcher passes.

A tensor arrives as a node. An operator that has no rule here uses torch's own decomposition, so a
rule is needed only where there is none, where it has a rounded constant, or for a composite.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from approx.graph import reductions
from approx.graph.composites import COMPOSITES, clip, nan_to_num, trunc
from approx.graph.indexing import make_coordinates, stack, take_along_axis
from approx.graph.linear_algebra import matmul
from approx.graph.nodes import Node, Operand, Shape, apply, as_node
from approx.graph.primitives import (
    Axes,
    broadcast,
    cast,
    concatenate,
    cumsum,
    equal,
    flatten,
    floor,
    isnan,
    make_full,
    maximum,
    minimum,
    multiply_no_nan,
    reduce_max,
    reduce_min,
    reduce_sum,
    reshape,
    select,
    slice_axis,
    sqrt,
    swap_axes,
    transpose,
)
from approx.tracing.elementwise_rules import ELEMENTWISE_RULES, OperatorRule
from approx.tracing.numpy_rules import round_to_decimals
from approx.tracing.torch_calls import get_dtype_name
from approx.tracing.torch_indexing_rules import INDEXING_RULES
from approx.tracing.torch_linalg_rules import LINALG_RULES
from approx.tracing.torch_nn_rules import NN_RULES
from approx.tracing.torch_special_rules import SPECIAL_RULES

REARRANGEMENTS = {
    *("flip", "roll", "repeat", "tril", "triu", "diag_embed", "masked_select", "masked_scatter"),
    *("select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *("select_backward", "slice_backward", "diagonal_backward"),
}
"""They only rearrange their `DATA_ARGUMENTS`. See `number_operands`."""
DATA_ARGUMENTS = frozenset({"self", "src", "source", "grad_output"})


def _translate_slice(
    x: Node,
    _shape: Shape,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Node:
    end = None if end is not None and end >= 1 << 62 else end
    return slice_axis(x, dim, slice(start or None, end, None if step == 1 else step))


VIEW_RULES: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(
        ("view", "_unsafe_view", "squeeze", "unsqueeze"), lambda x, shape, *_: reshape(x, shape)
    ),
    "expand": lambda x, shape, *_, implicit=False: broadcast(x, shape),
    "t": lambda x, _: transpose(x, range(x.ndim)[::-1]),
    "transpose": lambda x, _, first, second: swap_axes(x, first, second),
    "permute": lambda x, _, dims: transpose(x, dims),
    "select": lambda x, _, dim, index: slice_axis(x, dim, index),
    "slice": _translate_slice,
}
"""They get the shape of the view too. Any other view is a gather by its strides."""


def _cast_to_dtype(x: Node, dtype: torch.dtype | None) -> Node:
    return x if dtype is None else cast(x, get_dtype_name(dtype))


def _apply_factor(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else as_node(factor) * x


def _translate_divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    quotient = as_node(a) / b
    return {None: quotient, "floor": floor(quotient), "trunc": trunc(quotient)}[rounding_mode]


def _define_reduction(reduce: Callable[..., Node]) -> Callable[..., Node]:
    return lambda x, dim=None, keepdim=False, *, dtype=None: reduce(
        _cast_to_dtype(x, dtype), axes=None if dim == [] else dim, keepdims=keepdim
    )


def _define_extremum(is_maximum: bool) -> OperatorRule:
    def rule(
        x: Node, dim: Node | int | None = None, keepdim: bool = False
    ) -> Node | tuple[Node, Node]:
        if isinstance(dim, Node):
            return (maximum if is_maximum else minimum)(x, dim)
        values = (reduce_max if is_maximum else reduce_min)(x, dim, keepdim)
        if dim is None:
            return values
        return values, reductions.argmax(x if is_maximum else -x, axes=dim, keepdims=keepdim)

    return rule


def _define_running_extremum(scan: Callable[..., Node]) -> OperatorRule:
    def rule(x: Node, dim: int) -> tuple[Node, Node]:
        values = scan(x, axis=dim)
        coordinates = make_coordinates(x.shape, dim) if x.ndim else 0
        return values, reductions.cummax(
            select(equal(x, values) | isnan(x), coordinates, 0), axis=dim
        )

    return rule


def _translate_variance(
    x: Node, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> Node:
    correction = 1 if correction is None else correction
    return reductions.variance(x, axes=dim or None, keepdims=keepdim, correction=correction)


def _translate_vector_norm(
    x: Node,
    order: float | None = 2,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Node | None:
    if not x.size:
        return None
    order = 2 if order is None else order
    return reductions.vector_norm(x, axes=dim or None, keepdims=keepdim, order=order)


def _translate_sort(
    x: Node, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Node, Node]:
    order = reductions.compute_sort_order(x, dim, descending)
    return take_along_axis(x, order, axis=dim), order


def _translate_topk(
    x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Node, ...]:
    return tuple(
        slice_axis(part, dim, slice(k)) if x.ndim else part
        for part in _translate_sort(x, dim, largest)
    )


def _select_rank(x: Node, rank: Operand, dim: int | None, keepdim: bool) -> tuple[Node, ...]:
    """The value and the index of the element that has `rank` in ascending order."""
    if not x.ndim:
        return x, as_node(0)
    if dim is None:
        return _select_rank(flatten(x), reshape(as_node(rank), ()), 0, False)[:1]
    ranks = broadcast(as_node(rank), slice_axis(x, dim, slice(1)).shape)
    parts = (take_along_axis(part, ranks, axis=dim) for part in _translate_sort(x, dim))
    return tuple(part if keepdim else slice_axis(part, dim, 0) for part in parts)


def _define_median(ignores_nan: bool) -> OperatorRule:
    def rule(x: Node, dim: int | None = None, keepdim: bool = False) -> tuple[Node, ...]:
        count = reduce_sum(~isnan(x), dim, True)
        rank = maximum(floor((count - 1) / 2), 0)
        has_nan = reductions.reduce_any(isnan(x), axes=dim, keepdims=True)
        return _select_rank(x, rank if ignores_nan else select(has_nan, count, rank), dim, keepdim)

    return rule


def _search_sorted(
    boundaries: Node,
    x: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Node | None = None,
) -> Node:
    x = as_node(x)[..., None]
    boundaries = boundaries[..., None, :] if boundaries.ndim > 1 else boundaries
    return reduce_sum(~(boundaries > x) if right or side == "right" else ~(boundaries >= x), -1)


def _translate_nan_to_num(
    x: Node, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Node:
    largest = torch.finfo(getattr(torch, x.dtype)).max if "float" in x.dtype else math.inf
    limits = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return nan_to_num(x, nan or 0.0, *limits)


def _translate_concatenate(parts: Sequence[Node], dim: int = 0) -> Node:
    return concatenate([part for part in parts if part.shape != (0,)] or parts[:1], dim)


def _select_mode(x: Node, dim: int = -1, keepdim: bool = False) -> tuple[Node, ...]:
    """The smallest of the most frequent values, at its last index."""
    if not x.ndim:
        return x, as_node(0)
    ordered, axis = reductions.sort(x, axis=dim), dim % x.ndim
    counts = reduce_sum(
        equal(slice_axis(ordered, axis, None), slice_axis(ordered, axis + 1, None)), axis
    )
    rank = reductions.argmax(counts, axes=dim, keepdims=True) + reduce_max(counts, dim, True) - 1
    return _select_rank(x, rank, dim, keepdim)


def _count_in_equal_bins(x: Node, bins: int = 100, min: float = 0, max: float = 0) -> Node:
    low, high = (
        (reduce_min(x), reduce_max(x)) if min == max and x.size else map(as_node, (min, max))
    )
    margin = equal(low, high)
    low, high, x = low - margin, high + margin, flatten(x)
    indices = minimum(floor((x - low) * bins / (high - low)), bins - 1)
    return reduce_sum(equal(indices, np.arange(bins)[:, None]) & (x <= high), -1)


def _translate_addmm(bias: Node, a: Node, b: Node, *, beta: float = 1, alpha: float = 1) -> Node:
    return (bias if beta == 1 else multiply_no_nan(beta, bias)) + _apply_factor(matmul(a, b), alpha)


def _are_equal(a: Node, b: Node) -> Node:
    return reductions.reduce_all(equal(a, b), axes=None) if a.shape == b.shape else as_node(False)


def _are_close(
    a: Node, b: Node, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Node:
    is_close = equal(a, b) | ((abs(a - b) <= atol + rtol * abs(b)) & (abs(a - b) < math.inf))
    return reductions.reduce_all(is_close | (isnan(a) & isnan(b) & equal_nan), axes=None)


OPERATOR_RULES: dict[str, OperatorRule] = {
    **ELEMENTWISE_RULES,
    **NN_RULES,
    **INDEXING_RULES,
    **LINALG_RULES,
    **SPECIAL_RULES,
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), lambda x, **_: x),
    **dict.fromkeys(("clamp", "clamp_min"), lambda x, min=None, max=None: clip(x, min, max)),
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _translate_addmm),
    **dict.fromkeys(("linalg_vector_norm", "norm"), _translate_vector_norm),
    **dict.fromkeys(
        ("all", "_is_all_true"),
        lambda x, dim=None, keepdim=False: reductions.reduce_all(x, axes=dim, keepdims=keepdim),
    ),
    **dict.fromkeys(
        ("any", "_is_any_true"),
        lambda x, dim=None, keepdim=False: reductions.reduce_any(x, axes=dim, keepdims=keepdim),
    ),
    "add": lambda a, b, alpha=1: as_node(a) + _apply_factor(b, alpha),
    "sub": lambda a, b, alpha=1: as_node(a) - _apply_factor(b, alpha),
    "rsub": lambda a, b, alpha=1: as_node(b) - _apply_factor(a, alpha),
    "div": _translate_divide,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "round": round_to_decimals,
    "clamp_max": lambda x, high: minimum(x, high),
    "logit": lambda x, eps=None: COMPOSITES["logit"](
        x if eps is None or eps < 0 else select(x < eps, eps, minimum(x, 1 - as_node(eps)))
    ),
    "polygamma": lambda order, x: apply("polygamma", order, x) if order else apply("digamma", x),
    "nan_to_num": _translate_nan_to_num,
    "equal": _are_equal,
    "allclose": _are_close,
    "where": lambda condition, a, b: select(cast(condition, "bool"), a, b),
    "masked_fill": lambda x, mask, value: select(mask, value, x),
    "copy": lambda x, source, non_blocking=False: broadcast(source, x.shape),
    "fill": lambda x, value: broadcast(as_node(value), x.shape),
    "zero": lambda x: make_full(x.shape, 0, x.dtype),
    "cat": _translate_concatenate,
    "stack": lambda parts, dim=0: stack(parts, dim),
    "sum": _define_reduction(reduce_sum),
    "mean": _define_reduction(reductions.mean),
    "prod": _define_reduction(reductions.reduce_prod),
    "amax": _define_reduction(reduce_max),
    "amin": _define_reduction(reduce_min),
    "logsumexp": _define_reduction(reductions.logsumexp),
    "argmax": _define_reduction(reductions.argmax),
    "argmin": _define_reduction(reductions.argmin),
    "max": _define_extremum(is_maximum=True),
    "min": _define_extremum(is_maximum=False),
    "var": _translate_variance,
    "std": lambda *args, **options: sqrt(_translate_variance(*args, **options)),
    "cumsum": lambda x, dim, *, dtype=None: cumsum(_cast_to_dtype(x, dtype), dim),
    "cumprod": lambda x, dim, *, dtype=None: reductions.cumprod(_cast_to_dtype(x, dtype), axis=dim),
    "logcumsumexp": lambda x, dim: reductions.logcumsumexp(x, axis=dim),
    "cummax": _define_running_extremum(reductions.cummax),
    "cummin": _define_running_extremum(reductions.cummin),
    "sort": _translate_sort,
    "topk": _translate_topk,
    "kthvalue": lambda x, k, dim=-1, keepdim=False: _select_rank(x, k - 1, dim, keepdim),
    "median": _define_median(ignores_nan=False),
    "nanmedian": _define_median(ignores_nan=True),
    "mode": _select_mode,
    "histc": _count_in_equal_bins,
    "searchsorted": _search_sorted,
    "bucketize": lambda x, boundaries, **options: _search_sorted(boundaries, x, **options),
    "addbmm": lambda bias, a, b, *, beta=1, alpha=1: (
        multiply_no_nan(beta, bias) + _apply_factor(reduce_sum(matmul(a, b), 0), alpha)
    ),
}
"""By the operator's name. A rule returns a node, a tuple of nodes, or None for a variant that it
does not know."""
