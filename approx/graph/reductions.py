"""Composites that act along axes: statistics, softmax, scans and order statistics."""

import math
from collections.abc import Callable

from approx.graph.composites import composite, logaddexp
from approx.graph.indexing import make_coordinates, take_along_axis
from approx.graph.nodes import Node, as_node
from approx.graph.primitives import (
    Axes,
    argsort,
    cast,
    concatenate,
    count_elements,
    cumsum,
    equal,
    exp,
    floor,
    get_reduced_shape,
    isnan,
    log,
    make_full,
    maximum,
    minimum,
    normalize_axes,
    reduce_max,
    reduce_min,
    reduce_sum,
    reshape,
    select,
    slice_axis,
    sqrt,
    transpose,
)


def merge_axes(x: Node, axes: Axes) -> Node:
    """Move `axes` to the end, as one axis."""
    merged = normalize_axes(x, axes)
    kept = [axis for axis in range(-x.ndim, 0) if axis not in merged]
    shape = (*(x.shape[axis] for axis in kept), count_elements(x, axes))
    return reshape(transpose(x, [*kept, *merged]), shape)


@composite
def mean(x: Node, *, axes: Axes, keepdims: bool = False) -> Node:
    return reduce_sum(x, axes, keepdims) / count_elements(x, axes)


@composite
def variance(x: Node, *, axes: Axes, keepdims: bool = False, correction: float = 0) -> Node:
    deviations = x - mean(x, axes=axes, keepdims=True)
    degrees_of_freedom = max(count_elements(x, axes) - correction, 0)
    return reduce_sum(deviations * deviations, axes, keepdims) / degrees_of_freedom


@composite
def logsumexp(x: Node, *, axes: Axes, keepdims: bool = False) -> Node:
    return log(reduce_sum(exp(x), axes, keepdims))


@composite
def softmax(x: Node, *, axes: Axes) -> Node:
    return (weights := exp(x)) / reduce_sum(weights, axes, True)


@composite
def log_softmax(x: Node, *, axes: Axes) -> Node:
    return x - logsumexp(x, axes=axes, keepdims=True)


@composite
def vector_norm(x: Node, *, axes: Axes, keepdims: bool = False, order: float = 2) -> Node:
    if math.isinf(order):
        return (reduce_max if order > 0 else reduce_min)(abs(x), axes, keepdims)
    if order == 2:
        return sqrt(reduce_sum(x * x, axes, keepdims))
    if order in (0, 1):
        return reduce_sum(abs(x) if order else ~equal(x, 0), axes, keepdims)
    return reduce_sum(abs(x) ** order, axes, keepdims) ** (as_node(1) / order)


@composite
def reduce_prod(x: Node, *, axes: Axes, keepdims: bool = False) -> Node:
    factors, shape = merge_axes(x, axes), get_reduced_shape(x, axes, keepdims)
    if not factors.shape[-1]:
        return make_full(shape, 1, x.dtype)
    while half := factors.shape[-1] // 2:
        products = factors[..., :half] * factors[..., half : 2 * half]
        factors = concatenate([products, factors[..., 2 * half :]], -1)
    return reshape(factors, shape)


@composite
def reduce_any(x: Node, *, axes: Axes, keepdims: bool = False) -> Node:
    if not x.size:
        return make_full(get_reduced_shape(x, axes, keepdims), False, "bool")
    return reduce_max(cast(x, "bool"), axes, keepdims)


@composite
def reduce_all(x: Node, *, axes: Axes, keepdims: bool = False) -> Node:
    if not x.size:
        return make_full(get_reduced_shape(x, axes, keepdims), True, "bool")
    return reduce_min(cast(x, "bool"), axes, keepdims)


@composite
def argmax(x: Node, *, axes: Axes, keepdims: bool = False) -> Node:
    """The first index of the maximum, or of a NaN."""
    rows = merge_axes(x, axes)
    is_maximum = equal(rows, reduce_max(rows, -1, True)) | isnan(rows)
    candidates = select(is_maximum, make_coordinates(rows.shape, -1), rows.shape[-1])
    return reshape(reduce_min(candidates, -1), get_reduced_shape(x, axes, keepdims))


def argmin(x: Node, *, axes: Axes, keepdims: bool = False) -> Node:
    return argmax(-x, axes=axes, keepdims=keepdims)


def _define_scan(combine: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    def compute_scan(x: Node, *, axis: int) -> Node:
        stride = 1
        while x.ndim and stride < x.shape[axis]:
            head, earlier, later = (
                slice_axis(x, axis, key)
                for key in (slice(stride), slice(-stride), slice(stride, None))
            )
            x, stride = concatenate([head, combine(earlier, later)], axis), 2 * stride
        return x

    return compute_scan


cumprod = composite(_define_scan(Node.__mul__), "cumprod")
cummax = composite(_define_scan(maximum), "cummax")
cummin = composite(_define_scan(minimum), "cummin")
logcumsumexp = composite(_define_scan(logaddexp), "logcumsumexp")

REDUCTIONS: dict[str, tuple[Callable[..., Node], float]] = {
    "add": (reduce_sum, 0),
    "multiply": (reduce_prod, 1),
    "maximum": (reduce_max, -math.inf),
    "minimum": (reduce_min, math.inf),
    "logaddexp": (logsumexp, -math.inf),
    "logical_and": (reduce_all, True),
    "logical_or": (reduce_any, False),
}
"""For each associative operation, its reduction and its identity element."""
SCANS: dict[str, Callable[..., Node]] = {
    "add": cumsum,
    "multiply": cumprod,
    "maximum": cummax,
    "minimum": cummin,
    "logaddexp": logcumsumexp,
}


def compute_sort_order(x: Node, axis: int, descending: bool = False) -> Node:
    """Stable, with NaN as the largest value."""
    return argsort(select(isnan(x), -math.inf, -x) if descending else x, axis)


@composite
def sort(x: Node, *, axis: int, descending: bool = False) -> Node:
    return take_along_axis(x, compute_sort_order(x, axis, descending), axis=axis)


@composite
def quantile(x: Node, level: Node, *, axes: Axes, keepdims: bool = False) -> Node:
    """With linear interpolation, for a scalar `level`."""
    rows = sort(merge_axes(x, axes), axis=-1)
    position = level * (last := rows.shape[-1] - 1)
    lower = make_full((*rows.shape[:-1], 1), 0, "int64") + floor(position)
    below, above = (take_along_axis(rows, minimum(lower + step, last), axis=-1) for step in (0, 1))
    fraction = position - floor(position)
    result = select(equal(fraction, 0), below, below * (1 - fraction) + above * fraction)
    result = select(isnan(rows[..., -1:]), math.nan, result)
    return reshape(result, get_reduced_shape(x, axes, keepdims))
