"""Indexing with arrays, as flat indices for `gather` and `scatter`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from approx.graph.composites import composite
from approx.graph.nodes import Node, Shape, as_node, make_constant
from approx.graph.primitives import concatenate, flatten, gather, make_full, select, slice_axis

type Indices = NDArray[np.int64]


def enumerate_elements(shape: Shape, start: int = 0) -> Indices:
    """The flat index of each element of an array of this shape."""
    return np.arange(start, start + math.prod(shape), dtype=np.int64).reshape(shape)


def make_coordinates(shape: Shape, axis: int) -> Indices:
    """The index along `axis`, in a shape that broadcasts to `shape`."""
    return np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def _wrap_negative(indices: Node, length: int) -> Node:
    return select(indices < 0, indices + length, indices)


def compute_flat_indices(shape: Shape, key: Sequence[Any]) -> Node:
    """The flat indices that NumPy's `array[key]` selects. Integer nodes may be among the key."""
    widths = [
        0 if item is None or item is ... else np.ndim(item) if _is_mask(item) else 1 for item in key
    ]
    static_key = [np.zeros(x.shape, np.int64) if isinstance(x, Node) else x for x in key]
    result, axis = as_node(np.asarray(enumerate_elements(shape)[*static_key])), 0
    for position, (item, width) in enumerate(zip(key, widths, strict=True)):
        if isinstance(item, Node):
            # The same key, on an array that numbers the item's elements, aligns them.
            numbered_shape = (*shape[:axis], item.size, *shape[axis + 1 :])
            numbered = np.broadcast_to(make_coordinates(numbered_shape, axis), numbered_shape)
            numbered_key = list(static_key)
            numbered_key[position] = enumerate_elements(item.shape)
            aligned = gather(item, np.asarray(numbered[*numbered_key]))
            result += _wrap_negative(aligned, shape[axis]) * math.prod(shape[axis + 1 :])
        axis += len(shape) - sum(widths) if item is ... else width
    return result


def _is_mask(item: object) -> bool:
    return not isinstance(item, Node | slice) and np.asarray(item).dtype == bool


def compute_indices_along_axis(shape: Shape, indices: Node, axis: int) -> Node:
    """The flat indices for `take_along_axis`; the other axes of `indices` may be shorter."""
    if not shape:
        return indices
    axis %= len(shape)
    if not indices.ndim:
        return _wrap_negative(indices, shape[axis])
    offsets = sum(
        (
            make_coordinates(indices.shape, other) * math.prod(shape[other + 1 :])
            for other in range(len(shape))
            if other != axis and shape[other] > 1
        ),
        np.int64(0),
    )
    return _wrap_negative(indices, shape[axis]) * math.prod(shape[axis + 1 :]) + offsets


@composite
def take_along_axis(x: Node, indices: Node, *, axis: int) -> Node:
    return gather(x, compute_indices_along_axis(x.shape, indices, axis))


def stack(parts: Sequence[Node], axis: int) -> Node:
    return concatenate([slice_axis(part, axis, None) for part in parts], axis)


def number_operands(parts: Sequence[Node]) -> tuple[list[Indices], Callable[[ArrayLike], Node]]:
    """Number the elements of `parts` from 1, and return a function that gathers by such numbers.

    A library function that only rearranges elements can then run on the numbers, and so needs no
    rule. Where it fills with zeros, the number 0 gathers a zero.
    """
    starts = np.cumsum([1, *(part.size for part in parts)]).tolist()

    def gather_numbered(numbers: ArrayLike) -> Node:
        numbers = np.asarray(numbers, np.int64)
        if len(parts) == 1 and numbers.all():
            return gather(parts[0], numbers - 1)
        zero = make_full((1,), 0, "bool")
        return gather(concatenate([zero, *map(flatten, parts)], 0), make_constant(numbers))

    numbered = [enumerate_elements(x.shape, start) for x, start in zip(parts, starts, strict=False)]
    return numbered, gather_numbered
