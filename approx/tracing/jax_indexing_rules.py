"""The JAX primitives that rearrange or index elements. Keywords are the primitives' parameters."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from jax import lax

from approx.graph.composites import clip
from approx.graph.indexing import make_coordinates, stack, take_along_axis
from approx.graph.nodes import Node, Shape, as_node, make_constant
from approx.graph.primitives import (
    broadcast,
    concatenate,
    flatten,
    gather,
    make_full,
    reshape,
    scatter,
    scatter_add,
    select,
    slice_axis,
    transpose,
)
from approx.graph.reductions import compute_sort_order, sort


def _broadcast_in_dim(x: Node, *, shape: Shape, broadcast_dimensions: Shape, **_: object) -> Node:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    if x.ndim:
        x = transpose(x, np.argsort(broadcast_dimensions).tolist())
        x = reshape(x, [lengths.get(axis, 1) for axis in range(len(shape))])
    return broadcast(x, shape)


def _translate_reshape(x: Node, *, new_sizes: Shape, dimensions: Shape | None, **_: object) -> Node:
    return reshape(x if dimensions is None else transpose(x, dimensions), new_sizes)


def _restore_slice(start: int, stop: int, step: int, length: int) -> slice:
    """A jaxpr has absolute bounds. Those at the end become relative, to hold for any length."""
    stride = None if step == 1 else step
    if start == length - 1 > 1 and stop == length:
        return slice(-1, None)
    if stop == length - 1 > start + 1:
        return slice(start or None, -1, stride)
    return slice(start or None, None if stop == length else stop, stride)


def _translate_slice(
    x: Node, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> Node:
    steps = strides or (1,) * x.ndim
    return x[*map(_restore_slice, start_indices, limit_indices, steps, x.shape, strict=True)]


def _translate_split(x: Node, *, sizes: Shape, axis: int) -> list[Node]:
    bounds = pairwise(accumulate(map(int, sizes), initial=0))
    return [slice_axis(x, axis, slice(start, stop)) for start, stop in bounds]


def _translate_reverse(x: Node, *, dimensions: Shape) -> Node:
    return x[*(slice(None, None, -1 if axis in dimensions else None) for axis in range(x.ndim))]


def _translate_tile(x: Node, *, reps: Shape) -> Node:
    for axis, count in enumerate(reps):
        x = concatenate([x] * count, axis) if count else slice_axis(x, axis, slice(0))
    return x


def _translate_pad(x: Node, fill: Node, *, padding_config: Sequence[tuple[int, int, int]]) -> Node:
    indices, is_inside = np.zeros((), np.int64), np.ones((), bool)
    for length, (low, high, interior) in zip(x.shape, padding_config, strict=True):
        padded_length = low + high + length + interior * max(length - 1, 0)
        index, offset = np.divmod(np.arange(padded_length) - low, interior + 1)
        indices = indices[..., None] * length + index
        is_inside = is_inside[..., None] & (offset == 0) & (index >= 0) & (index < length)
    return gather(concatenate([flatten(x), flatten(fill)], 0), np.where(is_inside, indices, x.size))


def _make_iota(*, dtype: np.dtype[np.generic], shape: Shape, dimension: int, **_: object) -> Node:
    return broadcast(make_constant(make_coordinates(shape, dimension), dtype.name), shape)


def _compute_window_indices(
    shape: Shape, starts: Node, numbers: lax.GatherDimensionNumbers, sizes: Sequence[int]
) -> tuple[Node, Node]:
    """The flat indices of XLA's gather with clamped starts, and whether no start was clamped."""
    dropped_axes = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window_axes = [axis for axis in range(len(shape)) if axis not in dropped_axes]
    rank = starts.ndim - 1 + len(window_axes)
    batch_positions = tuple(x for x in range(rank) if x not in numbers.offset_dims)
    lengths = dict(zip(batch_positions, starts.shape, strict=False))
    lengths |= dict(zip(numbers.offset_dims, (sizes[axis] for axis in window_axes), strict=True))
    result_shape = tuple(lengths[position] for position in range(rank))
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    positions = dict(zip(window_axes, numbers.offset_dims, strict=True)) | {
        axis: batch_positions[index]
        for axis, index in zip(
            numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
        )
    }
    offsets = np.zeros(result_shape, np.int64)
    for axis, position in positions.items():
        offsets += make_coordinates(result_shape, position) * strides[axis]
    indices, is_inside = as_node(offsets), as_node(np.True_)
    for index, axis in enumerate(numbers.start_index_map):
        start = _broadcast_in_dim(
            starts[..., index], shape=result_shape, broadcast_dimensions=batch_positions
        )
        last_start = shape[axis] - sizes[axis]
        indices += clip(start, 0, last_start) * strides[axis]
        is_inside &= (start >= 0) & (start <= last_start)
    return indices, is_inside


def _translate_gather(
    x: Node,
    starts: Node,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    **options: Any,
) -> Node:
    indices, is_inside = _compute_window_indices(x.shape, starts, dimension_numbers, slice_sizes)
    if mode is not lax.GatherScatterMode.FILL_OR_DROP:
        return gather(x, indices)
    return select(is_inside, gather(x, indices), make_constant(options["fill_value"], x.dtype))


def _translate_scatter(
    build: Callable[[Node, Node, Node], Node],
    x: Node,
    starts: Node,
    updates: Node,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: object,
) -> Node:
    numbers = lax.GatherDimensionNumbers._make(dimension_numbers)
    dropped_axes = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window = (updates.shape[position] for position in numbers.offset_dims)
    sizes = [1 if axis in dropped_axes else next(window) for axis in range(x.ndim)]
    indices, is_inside = _compute_window_indices(x.shape, starts, numbers, sizes)
    if mode is lax.GatherScatterMode.CLIP:
        return build(x, indices, updates)
    # An update outside the array goes to one extra element, which is then dropped.
    extended = concatenate([flatten(x), make_full((1,), 0, x.dtype)], 0)
    return reshape(build(extended, select(is_inside, indices, x.size), updates)[:-1], x.shape)


def _compute_slice_indices(shape: Shape, starts: Sequence[Node], sizes: Shape) -> Node:
    axes = tuple(range(len(shape)))
    numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return _compute_window_indices(shape, stack(starts, 0), numbers, sizes)[0]


def _translate_sort(
    *operands: Node, dimension: int, num_keys: int, **_: object
) -> list[Node] | None:
    axis = dimension - operands[0].ndim
    if len(operands) == 1:
        return [sort(operands[0], axis=axis)]
    if num_keys > 1:
        return None
    order = compute_sort_order(operands[0], axis)
    return [take_along_axis(x, order, axis=axis) for x in operands]


def _select_largest(x: Node, *, k: int, axis: int = -1, **_: object) -> list[Node]:
    order = slice_axis(compute_sort_order(x, axis, descending=True), axis, slice(k))
    return [take_along_axis(x, order, axis=axis), order]


INDEXING_RULES: dict[str, Callable[..., Node | list[Node] | None]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _translate_reshape,
    "squeeze": lambda x, dimensions: reshape(x, np.delete(x.shape, dimensions).tolist()),
    "transpose": transpose,
    "slice": _translate_slice,
    "split": _translate_split,
    "rev": _translate_reverse,
    "tile": _translate_tile,
    "pad": _translate_pad,
    "iota": _make_iota,
    "concatenate": lambda *parts, dimension: concatenate(parts, dimension),
    "stack": lambda *parts, axis: stack(parts, axis),
    "unstack": lambda x, axis: [slice_axis(x, axis, index) for index in range(x.shape[axis])],
    "gather": _translate_gather,
    "scatter": partial(_translate_scatter, scatter),
    "scatter-add": partial(_translate_scatter, scatter_add),
    "dynamic_slice": lambda x, *starts, slice_sizes: gather(
        x, _compute_slice_indices(x.shape, starts, slice_sizes)
    ),
    "dynamic_update_slice": lambda x, update, *starts: scatter(
        x, _compute_slice_indices(x.shape, starts, update.shape), update
    ),
    "sort": _translate_sort,
    "top_k": _select_largest,
}
