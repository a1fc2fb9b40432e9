"""NumPy's functions other than the elementwise ufuncs, as nodes.

A function that is in no table here, and is written in Python, is traced through its own code.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import linalg

from approx.graph import linear_algebra, reductions
from approx.graph.composites import clip, nan_to_num, rint
from approx.graph.indexing import stack, take_along_axis
from approx.graph.linear_algebra import factorize_cholesky, matmul, solve_triangular_system
from approx.graph.nodes import Node, RealArray, Shape
from approx.graph.primitives import (
    Axes,
    broadcast,
    cast,
    concatenate,
    cumsum,
    flatten,
    gather,
    isnan,
    maximum,
    reduce_sum,
    reshape,
    select,
    sqrt,
    swap_axes,
    transpose,
)
from approx.tracing.elementwise_rules import TranslationRule

DATA_PARAMETERS = frozenset({"a", "b", "x", "q", "v", "arrays", "operands", "indices", "condition"})
"""A rule gets a node for each array that is passed under one of these names."""
DATA_PARAMETERS |= {"a_min", "a_max", "min", "max", "where"}

REARRANGEMENTS: dict[Callable[..., object], tuple[int | str, ...]] = {
    **dict.fromkeys(
        (
            *(np.flip, np.roll, np.tile, np.repeat, np.take, np.delete, np.resize, np.rot90),
            *(np.diag, np.diagonal, np.diagflat, np.tril, np.triu, np.reshape, np.ravel),
            np.lib.stride_tricks.sliding_window_view,
        ),
        (0, "a", "arr", "A", "m", "v", "x"),
    ),
    **dict.fromkeys((np.compress, np.extract), (1, "a", "arr")),
    **dict.fromkeys((np.insert, np.put_along_axis), (0, 2, "arr", "values")),
    np.choose: (1, "choices"),
    np.copyto: (0, 1, "src"),
    np.place: (0, 2, "vals"),
    np.putmask: (0, 2, "values"),
    np.put: (0, 2, "v"),
    np.fill_diagonal: (0, 1, "val"),
}
"""They only rearrange the arguments at these positions and names. See `number_operands`."""


def _reshape_to_result(a: Node, *_: object, result_shape: Shape, **options: object) -> Node:
    return reshape(a, result_shape)


def _translate_dot(a: Node, b: Node) -> Node:
    if not (a.ndim and b.ndim):
        return a * b
    return linear_algebra.contract_axes(a, b, ((a.ndim - 1,), (max(b.ndim - 2, 0),)))


def _translate_mean(
    a: Node, axis: Axes = None, dtype: DTypeLike | None = None, out: None = None,
    keepdims: bool = False, *, where: Node | None = None,
) -> Node:  # fmt: skip
    if where is None:
        return reductions.mean(_cast_to_dtype(a, dtype), axes=axis, keepdims=keepdims)
    count = reduce_sum(broadcast(where, a.shape), axis, keepdims)
    return reduce_sum(select(where, _cast_to_dtype(a, dtype), 0), axis, keepdims) / count


def _translate_convolve(a: Node, v: Node, mode: str = "full") -> Node:
    a, v = (a, v) if a.size >= v.size else (v, a)
    start, count = {
        "full": (0, a.size + v.size - 1),
        "same": ((v.size - 1) // 2, a.size),
        "valid": (v.size - 1, a.size - v.size + 1),
    }[mode]
    positions = np.arange(start, start + count)[:, None] - np.arange(v.size)
    is_inside = (positions >= 0) & (positions < a.size)
    return matmul(select(is_inside, gather(a, positions * is_inside), 0), flatten(v))


def _translate_variance(
    a: Node,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
    where: Node | None = None,
) -> Node:
    correction = ddof if correction is None else correction
    if where is not None:
        deviations = select(where, a - _translate_mean(a, axis, keepdims=True, where=where), 0)
        count = reduce_sum(broadcast(where, a.shape), axis, keepdims)
        return reduce_sum(deviations * deviations, axis, keepdims) / maximum(count - correction, 0)
    return reductions.variance(
        _cast_to_dtype(a, dtype), axes=axis, keepdims=keepdims, correction=correction
    )


def _translate_standard_deviation(
    a: Node, *args: Any, where: Node | None = None, **options: Any
) -> Node:
    return sqrt(_translate_variance(a, *args, where=where, **options))


def _roll_last_axis(x: Node) -> Node:
    return concatenate([x[..., 1:], x[..., :1]], -1)


def _cast_to_dtype(a: Node, dtype: DTypeLike | None) -> Node:
    return a if dtype is None else cast(a, np.dtype(dtype).name)


def _flatten_unless(a: Node, axis: int | None) -> tuple[Node, int]:
    return (flatten(a), 0) if axis is None else (a, axis)


def _define_scan(scan: Callable[..., Node]) -> TranslationRule:
    def translate_scan(
        a: Node, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
    ) -> Node:
        a, axis = _flatten_unless(_cast_to_dtype(a, dtype), axis)
        return scan(a, axis=axis)

    return translate_scan


def _define_sort(returns_indices: bool) -> TranslationRule:
    def translate_sort(
        a: Node,
        axis: int | None = -1,
        kind: str | None = None,
        *,
        stable: bool | None = None,
        descending: bool | None = None,
    ) -> Node:
        a, axis = _flatten_unless(a, axis)
        if descending:
            order = reductions.compute_sort_order(-a, axis)
            return order if returns_indices else take_along_axis(a, order, axis=axis)
        return (reductions.compute_sort_order if returns_indices else reductions.sort)(a, axis=axis)

    return translate_sort


def _translate_quantile(
    a: Node, q: Node, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Node | None:
    if method != "linear":
        return None
    levels = [flatten(q)[index] for index in range(q.size)]
    results = [reductions.quantile(a, level, axes=axis, keepdims=keepdims) for level in levels]
    return reshape(stack(results, 0), (*q.shape, *results[0].shape))


def _translate_nan_to_num(
    x: Node,
    copy: bool = True,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Node:
    largest = float(np.finfo(x.dtype).max) if x.dtype.startswith("float") else math.inf
    limits = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return nan_to_num(x, nan, *limits)


def round_to_decimals(a: Node, decimals: int = 0) -> Node:
    scale = 10 ** abs(decimals)
    if decimals:
        return rint(a * scale) / scale if decimals > 0 else rint(a / scale) * scale
    return rint(a)


def _search_sorted(a: Node, v: Node, side: str = "left", sorter: RealArray | None = None) -> Node:
    """NumPy sorts NaN after every number."""
    v = v[..., None]
    return reduce_sum(
        (a < v) | (isnan(v) & ~isnan(a)) if side == "left" else (a <= v) | isnan(v), -1
    )


def _translate_concatenate(
    arrays: Sequence[Node],
    axis: int | None = 0,
    out: None = None,
    *,
    dtype: DTypeLike | None = None,
    casting: str = "",
) -> Node:
    parts = [_flatten_unless(_cast_to_dtype(part, dtype), axis)[0] for part in arrays]
    return concatenate(parts, axis or 0)


def _translate_solve(a: Node, b: Node) -> Node:
    return linear_algebra.solve(a, b) if b.ndim > 1 else linear_algebra.solve(a, b[:, None])[..., 0]


def _solve_triangular(
    a: Node, b: Node, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False, *,
    check_finite: bool = True,
) -> Node:  # fmt: skip
    columns, transposes = b if b.ndim > 1 else b[:, None], trans not in (0, "N")
    solution = solve_triangular_system(a, columns, not lower, transposes, unit_diagonal)
    return solution if b.ndim > 1 else solution[..., 0]


def _translate_clip(
    a: Node,
    a_min: Node | None = None,
    a_max: Node | None = None,
    *,
    min: Node | None = None,
    max: Node | None = None,
) -> Node:
    return clip(clip(a, a_min, a_max), min, max)


def _take_along_axis(a: Node, indices: Node, axis: int | None = -1, *, result_shape: Shape) -> Node:
    a, axis = _flatten_unless(a, axis)
    return take_along_axis(a, broadcast(indices, result_shape), axis=axis)


FUNCTION_RULES: dict[Callable[..., object], Callable[..., Node | tuple[Node, ...] | None]] = {
    **dict.fromkeys((np.squeeze, np.expand_dims, np.copy, np.real), _reshape_to_result),
    **dict.fromkeys((np.round, np.around), round_to_decimals),
    np.broadcast_to: lambda a, shape, subok=False, *, result_shape: broadcast(a, result_shape),
    np.transpose: lambda a, axes=None: transpose(a, range(a.ndim)[::-1] if axes is None else axes),
    np.swapaxes: lambda a, axis1, axis2: swap_axes(a, axis1, axis2),
    np.concatenate: _translate_concatenate,
    np.stack: lambda arrays, axis=0, *, dtype=None, casting="": stack(
        [_cast_to_dtype(x, dtype) for x in arrays], axis
    ),
    np.where: lambda condition, a, b: select(cast(condition, "bool"), a, b),
    np.take_along_axis: _take_along_axis,
    np.mean: _translate_mean,
    np.nanvar: lambda a, *args, **options: _translate_variance(
        a, *args, **options, where=~isnan(a)
    ),
    np.nanstd: lambda a, *args, **options: sqrt(
        _translate_variance(a, *args, **options, where=~isnan(a))
    ),
    np.convolve: _translate_convolve,
    np.correlate: lambda a, v, mode="valid": (
        _translate_convolve(a, v[::-1], mode) if a.size >= v.size else None
    ),
    np.cross: lambda a, b: _roll_last_axis(_roll_last_axis(b) * a - _roll_last_axis(a) * b),
    np.var: _translate_variance,
    np.std: _translate_standard_deviation,
    np.cumsum: _define_scan(cumsum),
    np.cumprod: _define_scan(reductions.cumprod),
    np.clip: _translate_clip,
    np.nan_to_num: _translate_nan_to_num,
    np.sort: _define_sort(returns_indices=False),
    np.argsort: _define_sort(returns_indices=True),
    np.argmax: lambda a, axis=None, out=None, *, keepdims=False: reductions.argmax(
        a, axes=axis, keepdims=keepdims
    ),
    np.argmin: lambda a, axis=None, out=None, *, keepdims=False: reductions.argmin(
        a, axes=axis, keepdims=keepdims
    ),
    np.searchsorted: _search_sorted,
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: reduce_sum(
        cast(a, "bool"), axis, keepdims
    ),
    np.median: lambda a, axis=None, *, keepdims=False: reductions.quantile(
        a, 0.5, axes=axis, keepdims=keepdims
    ),
    np.quantile: _translate_quantile,
    np.percentile: lambda a, q, *args, **options: _translate_quantile(a, q / 100, *args, **options),
    np.dot: _translate_dot,
    np.inner: lambda a, b: _translate_dot(a, swap_axes(b) if b.ndim > 1 else b),
    np.vdot: lambda a, b: matmul(flatten(a), flatten(b)),
    np.einsum: lambda subscripts, *operands, optimize=False, dtype=None: linear_algebra.einsum(
        *(_cast_to_dtype(x, dtype) for x in operands), subscripts=subscripts
    ),
    np.linalg.cholesky: lambda a, *, upper=False: factorize_cholesky(a, upper),
    np.linalg.solve: _translate_solve,
    np.linalg.inv: lambda a: linear_algebra.invert(a),
    np.linalg.det: lambda a: linear_algebra.determinant(a),
    np.linalg.slogdet: lambda a: linear_algebra.compute_slogdet(a),
}
"""A rule has the signature of its function, less the options that it does not know. A parameter
`result_shape` gets the shape of the library's result."""

SCIPY_RULES: dict[Callable[..., object], Callable[..., Node | tuple[Node, ...] | None]] = {
    linalg.cholesky: lambda a, lower=False, *, check_finite=True: factorize_cholesky(a, not lower),
    linalg.solve_triangular: _solve_triangular,
    linalg.solve: lambda a, b, *, check_finite=True: _translate_solve(a, b),
    linalg.inv: lambda a, *, check_finite=True: linear_algebra.invert(a),
    linalg.det: lambda a, *, check_finite=True: linear_algebra.determinant(a),
}
"""These functions do not dispatch, so `numpy_patches` replaces them by name."""
FUNCTION_RULES |= SCIPY_RULES

CONTRACTIONS: dict[str, TranslationRule] = {
    "matmul": matmul,
    "vecdot": lambda a, b: reduce_sum(a * b, -1),
    "matvec": lambda a, b: matmul(a, b[..., None])[..., 0],
    "vecmat": lambda a, b: matmul(a[..., None, :], b)[..., 0, :],
}
