"""NumPy calls that need more than a rule: the methods of ufuncs, and functions that add guards."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from approx.graph.dtypes import RANKS
from approx.graph.indexing import compute_flat_indices, stack
from approx.graph.nodes import Node
from approx.graph.primitives import (
    argsort,
    cast,
    flatten,
    reduce_sum,
    reshape,
    scatter_add,
    select,
    slice_axis,
)
from approx.graph.reductions import REDUCTIONS, SCANS
from approx.tracing.elementwise_rules import ELEMENTWISE_RULES
from approx.tracing.numpy_array import TracedArray, strip_tracing
from approx.tracing.numpy_rules import CONTRACTIONS

if TYPE_CHECKING:
    from approx.tracing.numpy_tracer import NumpyTracer

UFUNC_RULES = ELEMENTWISE_RULES | CONTRACTIONS


def apply_ufunc_rule(
    tracer: NumpyTracer,
    name: str,
    method: str,
    inputs: Sequence[object],
    options: dict[str, Any],
    targets: list[object],
) -> Node | None:
    if name not in UFUNC_RULES or method == "reduceat" or "axes" in options:
        return None
    rule, first = UFUNC_RULES[name], tracer.get_node(inputs[0])
    if method == "at":
        indices = compute_flat_indices(first.shape, tracer.prepare_key(inputs[1]))
        return scatter_add(first, indices, tracer.get_node(inputs[2])) if name == "add" else None
    operands = [first, *map(tracer.get_node, inputs[1:])]
    if any(x.dtype not in RANKS for x in operands):
        return None
    if options.get("dtype") is not None:
        operands = [cast(x, np.dtype(options["dtype"]).name) for x in operands]
    mask = tracer.get_node(options["where"]) if options.get("where", True) is not True else None
    if method in ("reduce", "accumulate"):
        return _translate_reduction(tracer, name, method, operands[0], mask, options)
    if method == "outer":
        operands[0] = operands[0][..., *[None] * operands[1].ndim]
    if name == "vecdot" and "axis" in options:
        axis = int(options["axis"])
        return reduce_sum(operands[0] * operands[1], axis) if axis < 0 else None
    node = rule(*operands)
    if node is None or mask is None:
        return node
    return select(mask, node, tracer.get_node(targets[0]) if targets else math.nan)


def _translate_reduction(
    tracer: NumpyTracer,
    name: str,
    method: str,
    x: Node,
    mask: Node | None,
    options: dict[str, object],
) -> Node | None:
    """A ufunc that is in neither `REDUCTIONS` nor `SCANS` is applied element by element."""
    axis, rule = tracer.export_operands(options.get("axis", 0), "axis"), UFUNC_RULES[name]
    initial = options.get("initial")
    initial = None if initial is np._NoValue else initial
    if method == "accumulate" and name in SCANS:
        return SCANS[name](x, axis=axis)
    keepdims = bool(options.get("keepdims"))
    if method == "reduce" and name in REDUCTIONS:
        reduce, identity = REDUCTIONS[name]
        if not x.size and name in ("maximum", "minimum"):
            return None
        total = reduce(
            x if mask is None else select(mask, x, identity), axes=axis, keepdims=keepdims
        )
        return total if initial is None else rule(total, tracer.get_node(initial))
    if mask is not None or initial is not None or isinstance(axis, tuple):
        return None
    if axis is None:
        x, axis, shape = flatten(x), 0, (1,) * x.ndim * keepdims
    else:
        shape = slice_axis(x, axis, slice(1) if keepdims else 0).shape
    totals = [slice_axis(x, axis, 0)]
    for index in range(1, x.shape[axis]):
        if (combined := rule(totals[-1], slice_axis(x, axis, index))) is None:
            return None
        totals.append(combined)
    return stack(totals, axis) if method == "accumulate" else reshape(totals[-1], shape)


def _broadcast_arrays(_tracer: NumpyTracer, *arrays: object, subok: bool = False) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, strip_tracing(arrays)))
    converted = (np.asarray(x) if type(x) is not TracedArray else x for x in arrays)
    return tuple(x if x.shape == shape else np.broadcast_to(x, shape) for x in converted)


def _find_nonzero(tracer: NumpyTracer, a: TracedArray) -> Any:
    return np.nonzero(tracer.export_operands(a != 0, "nonzero"))


def _find_unique(tracer: NumpyTracer, array: TracedArray, *args: Any, **options: Any) -> object:
    """Only the order of the elements matters, so their ranks are the guard."""
    ordered = np.sort(array, axis=None)
    ranks = tracer.export_operands(np.searchsorted(ordered, array), "unique")
    result = np.unique(ranks, *args, **options)
    return (ordered[result[0]], *result[1:]) if type(result) is tuple else ordered[result]


def _compute_argpartition(
    tracer: NumpyTracer, a: TracedArray, kth: ArrayLike, axis: int | None = -1, **options: Any
) -> Any:
    """Only the order of the elements matters, so that is the guard."""
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    with tracer.record_operation("argpartition"):
        float_order = np.argsort(a.values, axis, kind="stable")
        order = tracer.recorder.concretize_node(argsort(a.node, axis), float_order)
        keys = a.values if order is float_order else np.argsort(order, axis)
        return np.argpartition(keys, tracer.export_operands(kth, "kth"), axis, **options)


EQUIVALENTS: dict[Callable[..., object], Callable[..., object]] = {
    np.nonzero: _find_nonzero,
    np.unique: _find_unique,
    np.broadcast_arrays: _broadcast_arrays,
    np.argpartition: _compute_argpartition,
}
"""Functions that are written in terms of others."""
