"""The primitives, for each of which an interpreter has a rule, and their builders.

Every value is a real number, an infinity or NaN. Booleans are 0 and 1, integers do not overflow,
and `cast` changes only the dtype. An attribute `axis` or `axes` counts from the end.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from approx.graph.dtypes import is_float_dtype, promote_dtypes
from approx.graph.nodes import BasicIndex, Node, Operand, Shape, apply, as_node, make_constant

type Axes = int | Sequence[int] | None

ELEMENTWISE_ARITIES = {
    **dict.fromkeys(("negative", "absolute", "floor", "sqrt", "cast", "stop_gradient"), 1),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "gamma", "gammaln", "digamma"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "arcsin", "arccos", "arctan"), 1),
    **dict.fromkeys(("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"), 1),
    **dict.fromkeys(("erf", "erfc", "erfinv", "erfcinv", "isnan", "logical_not"), 1),
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "power", "maximum", "minimum"), 2),
    **dict.fromkeys(("less", "less_equal", "equal", "logical_and", "logical_or"), 2),
    **dict.fromkeys(("polygamma", "zeta", "gammainc", "gammaincc", "iv", "kv", "jv", "yv"), 2),
    "multiply_no_nan": 2,  # 0 if the first operand is 0, whatever the second is.
    "with_gradient_of": 2,  # The value of the first operand, and the gradient of the second.
    "betainc": 3,
    "select": 3,
}
"""Special functions have SciPy's names and argument order."""
LAYOUT_OPS = ("reshape", "transpose", "broadcast", "index", "concatenate")
"""They rearrange elements in a way that the attributes alone determine."""
PRIMITIVES = frozenset(
    {
        *ELEMENTWISE_ARITIES,
        *LAYOUT_OPS,
        *("constant", "pi", "reduce_sum", "reduce_max", "reduce_min", "cumsum", "dot"),
        *("gather", "scatter", "scatter_add", "argsort"),
    }
)


def _bind_op(op: str) -> Callable[..., Node]:
    return partial(apply, op)


exp, expm1, log, log1p, sqrt, floor = map(
    _bind_op, ("exp", "expm1", "log", "log1p", "sqrt", "floor")
)
sin, cos, gamma, gammaln, erfc = map(_bind_op, ("sin", "cos", "gamma", "gammaln", "erfc"))
maximum, minimum, equal, isnan = map(_bind_op, ("maximum", "minimum", "equal", "isnan"))
select, multiply_no_nan, stop_gradient = map(
    _bind_op, ("select", "multiply_no_nan", "stop_gradient")
)
with_gradient_of = _bind_op("with_gradient_of")


def make_pi() -> Node:
    return Node("pi", (), {}, (), "float")


def make_full(shape: Shape, value: float | np.generic, dtype: str) -> Node:
    return broadcast(make_constant(value, dtype), shape)


def cast(x: Node, dtype: str) -> Node:
    """Convert as the libraries do: to bool by comparing with 0, and to an integer by truncating."""
    if dtype == "bool" != x.dtype:
        return ~equal(x, 0)
    if is_float_dtype(x.dtype) and not is_float_dtype(dtype):
        x = select(x < 0, -floor(-x), floor(x))
    return x if x.dtype == dtype else Node("cast", (x,), {}, x.shape, dtype)


def normalize_axes(x: Node, axes: Axes) -> tuple[int, ...]:
    """Negative axes in ascending order. None means all, and a scalar has none."""
    if axes is None or not x.ndim:
        return tuple(range(-x.ndim, 0))
    return tuple(sorted(axis - x.ndim for axis in normalize_axis_tuple(axes, x.ndim)))


def count_elements(x: Node, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in normalize_axes(x, axes))


def get_reduced_shape(x: Node, axes: Axes, keepdims: bool) -> Shape:
    reduced = normalize_axes(x, axes)
    return tuple(
        1 if axis in reduced else x.shape[axis]
        for axis in range(-x.ndim, 0)
        if keepdims or axis not in reduced
    )


def _build_reduction(op: str, x: Node, axes: Axes = None, keepdims: bool = False) -> Node:
    attributes = {"axes": normalize_axes(x, axes), "keepdims": bool(keepdims)}
    dtype = promote_dtypes(x.dtype, "int") if op == "reduce_sum" else x.dtype
    return Node(op, (x,), attributes, get_reduced_shape(x, axes, keepdims), dtype)


reduce_sum, reduce_max, reduce_min = (
    partial(_build_reduction, op) for op in ("reduce_sum", "reduce_max", "reduce_min")
)


def cumsum(x: Node, axis: int) -> Node:
    if not x.ndim:
        return x
    attributes = {"axis": normalize_axes(x, axis)[0]}
    return Node("cumsum", (x,), attributes, x.shape, promote_dtypes(x.dtype, "int"))


def argsort(x: Node, axis: int) -> Node:
    """Stable and ascending, with NaN last."""
    if not x.ndim:
        return make_constant(0, "int64")
    return Node("argsort", (x,), {"axis": normalize_axes(x, axis)[0]}, x.shape, "int64")


def dot(a: Node, b: Node) -> Node:
    """The matrix product over the last two axes. The other axes broadcast."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return Node("dot", (a, b), {}, shape, promote_dtypes(a.dtype, b.dtype, "int"))


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if -1 in shape:
        shape = np.broadcast_to(False, x.size).reshape(shape).shape
    if math.prod(shape) != x.size:
        raise ValueError(f"shape must have the {x.size} elements of {x!r}; got {shape}")
    return x if shape == x.shape else Node("reshape", (x,), {}, shape, x.dtype)


def flatten(x: Node) -> Node:
    return reshape(x, (x.size,))


def transpose(x: Node, permutation: Sequence[int]) -> Node:
    permutation = normalize_axis_tuple(tuple(permutation), x.ndim)
    if permutation == tuple(range(x.ndim)):
        return x
    shape = tuple(x.shape[axis] for axis in permutation)
    return Node("transpose", (x,), {"permutation": permutation}, shape, x.dtype)


def swap_axes(x: Node, first: int = -2, second: int = -1) -> Node:
    permutation = list(range(x.ndim))
    if permutation:
        permutation[first], permutation[second] = permutation[second], permutation[first]
    return transpose(x, permutation)


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"shape must be one to which {x!r} broadcasts; got {shape}")
    return Node("broadcast", (x,), {}, shape, x.dtype)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    (axis,), shape = normalize_axes(parts[0], axis), list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    dtype = promote_dtypes(*(part.dtype for part in parts))
    return Node("concatenate", tuple(parts), {"axis": axis}, tuple(shape), dtype)


def gather(x: Node, indices: Operand) -> Node:
    """`x.ravel()[indices]`, for non-negative indices."""
    indices = as_node(indices)
    return Node("gather", (x, indices), {}, indices.shape, x.dtype)


def _build_scatter(op: str, x: Node, indices: Operand, updates: Operand) -> Node:
    """A copy of `x`, with `updates` stored or added at the flat `indices`."""
    indices = as_node(indices)
    return Node(op, (x, indices, broadcast(as_node(updates), indices.shape)), {}, x.shape, x.dtype)


scatter, scatter_add = partial(_build_scatter, "scatter"), partial(_build_scatter, "scatter_add")


def slice_axis(x: Node, axis: int, key: BasicIndex) -> Node:
    """Index one axis with an integer, a slice or None."""
    if axis < 0:
        return x[..., key, *[slice(None)] * (-1 - axis)]
    return x[*[slice(None)] * axis, key]
