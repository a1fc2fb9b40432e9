"""torch's indexing operators, as gathers and scatters."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from approx.graph import reductions
from approx.graph.indexing import (
    compute_flat_indices,
    compute_indices_along_axis,
    enumerate_elements,
    take_along_axis,
)
from approx.graph.nodes import Node, Operand, RealArray, apply, as_node
from approx.graph.primitives import (
    broadcast,
    concatenate,
    cumsum,
    equal,
    flatten,
    floor,
    gather,
    make_full,
    maximum,
    reduce_max,
    reduce_sum,
    reshape,
    scatter,
    scatter_add,
    select,
    slice_axis,
)
from approx.tracing.elementwise_rules import TranslationRule

COMBINERS = {
    **dict.fromkeys(("prod", "multiply"), "multiply"),
    **dict.fromkeys(("amax", "max"), "maximum"),
    **dict.fromkeys(("amin", "min"), "minimum"),
}
"""The operation for each value of torch's argument `reduce`. The others add."""


def _compute_indices(x: Node, indices: Sequence[Node | RealArray | None]) -> Node:
    key = [slice(None) if index is None else index for index in indices]
    key = [
        item.astype(bool) if isinstance(item, np.ndarray) and item.dtype == np.uint8 else item
        for item in key
    ]
    return compute_flat_indices(x.shape, key)


def _index_put(
    x: Node,
    indices: Sequence[Node | RealArray | None],
    values: Node,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Node:
    flat_indices = _compute_indices(x, indices)
    values = reshape(values, values.shape[max(values.ndim - flat_indices.ndim, 0) :])
    return (scatter_add if accumulate else scatter)(x, flat_indices, values)


def _translate_put(x: Node, index: Node, source: Node, accumulate: bool = False) -> Node:
    return reshape(
        _index_put(flatten(x), [index], reshape(source, index.shape), accumulate), x.shape
    )


def _index_axis(x: Node, dim: int, index: Node) -> Node:
    """The flat indices that `index_select` takes."""
    if not x.ndim:
        return reshape(index, ())
    return compute_flat_indices(x.shape, [*[slice(None)] * (dim % x.ndim), flatten(index)])


def _scatter_reduce(
    x: Node, indices: Node, updates: Node, reduce: str | None, include_self: bool = True
) -> Node:
    if reduce is None:
        return scatter(x, indices, updates)
    reduction, identity = reductions.REDUCTIONS[COMBINERS.get(reduce, "add")]
    base = x if include_self else scatter(x, indices, identity)
    if reduce not in COMBINERS:
        total = scatter_add(base, indices, updates)
        if reduce != "mean":
            return total
        counts = scatter_add(make_full(x.shape, int(include_self), "int64"), indices, 1)
        average = total / maximum(counts, 1)
        return average if "float" in x.dtype else floor(average)
    is_target = equal(flatten(indices), enumerate_elements(x.shape)[..., None])
    terms = [base[..., None], select(is_target, flatten(updates), identity)]
    return reduction(concatenate(terms, -1), axes=-1)


def _translate_scatter(
    x: Node,
    dim: int,
    index: Node,
    source: Operand,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Node:
    if not index.size:
        return x
    source = as_node(source)
    if source.ndim:
        source = source[*map(slice, index.shape)] if index.ndim else source[0]
    indices = compute_indices_along_axis(x.shape, index, dim)
    return _scatter_reduce(x, indices, broadcast(source, index.shape), reduce, include_self)


def _index_reduce(
    x: Node, dim: int, index: Node, source: Node, reduce: str | None, *, include_self: bool = True
) -> Node:
    indices = _index_axis(x, dim, index)
    return _scatter_reduce(x, indices, reshape(source, indices.shape), reduce, include_self)


def _reduce_segments(
    x: Node, reduce: str, *, lengths: Any = None, offsets: Any = None, axis: int = 0,
    unsafe: bool = False, initial: float | None = None,
) -> Node:  # fmt: skip
    ends = cumsum(lengths, -1) if offsets is None else offsets[..., 1:]
    starts = ends - lengths if offsets is None else offsets[..., :-1]
    axis, positions = axis % x.ndim, np.arange(x.shape[axis])
    is_member = (starts[..., None] <= positions) & (ends[..., None] > positions)
    is_member = is_member[..., *[None] * (x.ndim - axis - 1)]
    reduction, identity = reductions.REDUCTIONS[op := COMBINERS.get(reduce, "add")]
    total = reduction(select(is_member, slice_axis(x, axis, None), identity), axes=axis + 1)
    total = apply(op, total, identity if initial is None else initial)
    count = reduce_sum(is_member, axis + 1)
    return total / (count if initial is None else maximum(count, 1)) if reduce == "mean" else total


def _take_rows(weight: Node, indices: Node, *_: object) -> Node:
    return gather(weight, compute_flat_indices(weight.shape, [indices]))


def _renormalize_rows(weight: Node, indices: Node, max_norm: float, order: float) -> Node:
    is_used = scatter(make_full((weight.shape[0], 1), False, "bool"), indices, True)
    norms = reductions.vector_norm(weight, axes=-1, keepdims=True, order=order)
    return select(is_used & (norms > max_norm), weight * max_norm / (norms + 1e-7), weight)


def _reduce_bags(
    weight: Node, indices: Node, offsets: Node, _scales_gradient: bool = False, mode: int = 0,
    _is_sparse: bool = False, factors: Node | None = None, has_last_offset: bool = False,
    padding: int = -1,
) -> Node:  # fmt: skip
    """`mode` is 0 for the sum, 1 for the mean and 2 for the maximum."""
    ends = [] if has_last_offset else [make_full((1,), indices.size, "int64")]
    bounds = concatenate([offsets, *ends], 0)
    positions = np.arange(indices.size)
    is_member = (bounds[:-1, None] <= positions) & (bounds[1:, None] > positions)
    is_member = (is_member & ~equal(indices, padding))[..., None]
    rows, count = _take_rows(weight, indices), reduce_sum(is_member, 1)
    if mode == 2:
        return select(count > 0, reduce_max(select(is_member, rows, -math.inf), 1), 0)
    total = reduce_sum(
        select(is_member, rows if factors is None else rows * factors[:, None], 0), 1
    )
    return total / maximum(count, 1) if mode else total


def _translate_pad(x: Node, padding: Sequence[int], value: float = 0) -> Node:
    for position in range(len(padding) // 2):
        axis, (before, after) = -1 - position, padding[2 * position : 2 * position + 2]
        leading, trailing = x.shape[:axis], x.shape[x.ndim + axis + 1 :]
        fills = [
            make_full((*leading, max(n, 0), *trailing), value, x.dtype) for n in (before, after)
        ]
        x = concatenate([fills[0], x, fills[1]], axis)
        x = slice_axis(x, axis, slice(max(-before, 0), x.shape[axis] - max(-after, 0)))
    return x


INDEXING_RULES: dict[str, TranslationRule] = {
    **dict.fromkeys(("index", "_unsafe_index"), lambda x, key: gather(x, _compute_indices(x, key))),
    **dict.fromkeys(("index_put", "_index_put_impl", "_unsafe_index_put"), _index_put),
    **dict.fromkeys(("scatter", "scatter_reduce"), _translate_scatter),
    "constant_pad_nd": _translate_pad,
    "gather": lambda x, dim, index, *, sparse_grad=False: take_along_axis(x, index, axis=dim),
    "take": lambda x, index: gather(x, select(index < 0, index + x.size, index)),
    "put": _translate_put,
    "embedding": _take_rows,
    "index_select": lambda x, dim, index: gather(x, _index_axis(x, dim, index)),
    "index_fill": lambda x, dim, index, value: scatter(x, _index_axis(x, dim, index), value),
    "index_copy": lambda x, dim, index, source: _index_reduce(x, dim, index, source, None),
    "index_add": lambda x, dim, index, source, *, alpha=1: _index_reduce(
        x, dim, index, source * alpha, "sum"
    ),
    "index_reduce": _index_reduce,
    "scatter_add": lambda x, dim, index, source: _translate_scatter(x, dim, index, source, "sum"),
    "segment_reduce": _reduce_segments,
    "embedding_renorm": _renormalize_rows,
    "_embedding_bag_forward_only": _reduce_bags,
    "_embedding_bag": _reduce_bags,
}
